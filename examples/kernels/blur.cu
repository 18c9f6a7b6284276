// A separable filter in one pass over an image [h, w, C], with zeros around it.
//
// A block filters 32 rows down into shared memory, and then across. Either way a thread makes a run
// of neighbouring results, so that it reads each input once for all of the taps.
template <int TAPS, int C, int THREADS>
__global__ void blur(const float* image, const float* taps, float* blurred, int h, int w) {
  constexpr int ROWS = 32, HALO = TAPS / 2 * C, WARPS = THREADS / 32;
  constexpr int RUN = (THREADS - 2 * HALO) / WARPS, WIDTH = RUN * WARPS;
  __shared__ float tile[ROWS][THREADS + 1];
  const int pitch = w * C, top = blockIdx.y * ROWS, left = blockIdx.x * WIDTH;

  // Down: a thread for each column.
  const int x = left - HALO + threadIdx.x;
  const unsigned height = x >= 0 && x < pitch ? h : 0;
  const float* from = image + ptrdiff_t(top - TAPS / 2) * pitch + x;
  float column[ROWS + TAPS - 1];
#pragma unroll
  for (int i = 0; i < ROWS + TAPS - 1; ++i) {
    column[i] = unsigned(top - TAPS / 2 + i) < height ? from[i * pitch] : 0;
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sum += taps[tap] * column[row + tap];
    tile[row][threadIdx.x] = sum;
  }
  __syncthreads();

  // Across: a lane for each row, and a warp for each run.
  float* run = &tile[threadIdx.x % 32][threadIdx.x / 32 * RUN];
  float sums[RUN] = {};
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sums[i] += taps[tap] * run[i + tap * C];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < RUN; ++i) run[i] = sums[i];
  __syncthreads();

  if (threadIdx.x >= WIDTH || left + threadIdx.x >= pitch) return;
  float* to = blurred + ptrdiff_t(top) * pitch + left + threadIdx.x;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (top + row < h) to[row * pitch] = tile[row][threadIdx.x];
  }
}
