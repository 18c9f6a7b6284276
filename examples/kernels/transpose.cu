// A tile passes through shared memory, so that both the reads and the writes follow rows.
// The block is TILE by ROWS threads.
template <class T, int TILE, int ROWS>
__global__ void transpose(const T* x, T* y, int m, int n) {
  __shared__ T tile[TILE][TILE + 1];  // With an odd pitch, a column touches every bank once.
  const int top = blockIdx.y * TILE, left = blockIdx.x * TILE, lane = threadIdx.x;
  x += size_t(top) * n + left + lane;
  y += size_t(left) * m + top + lane;

#pragma unroll
  for (int step = 0; step < TILE; step += ROWS) {
    const int row = step + threadIdx.y;
    if (top + row < m && left + lane < n) tile[row][lane] = x[size_t(row) * n];
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < TILE; step += ROWS) {
    const int row = step + threadIdx.y;
    if (left + row < n && top + lane < m) y[size_t(row) * m] = tile[lane][row];
  }
}
