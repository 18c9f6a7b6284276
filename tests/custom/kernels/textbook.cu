// Kernels as a first course writes them. None knows of jaxkern.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_runtime.h>
#include <device_launch_parameters.h>
#include <float.h>
#include <math.h>
#include <stdio.h>

#include <cstdint>
#include <limits>

namespace cg = cooperative_groups;

#define BLOCK 64

extern "C" __global__ void saxpy(int n, float a, float* x, float* y) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    y[i] = a * x[i] + y[i];
  }
}

__global__ void __launch_bounds__(BLOCK, 2) sum(float* d_out, const float* d_in, unsigned int n) {
  extern __shared__ float sdata[];
  unsigned int tid = threadIdx.x, i = blockIdx.x * blockDim.x + threadIdx.x;
  sdata[tid] = i < n ? d_in[i] : 0;
  __syncthreads();
  for (unsigned int s = blockDim.x / 2; s > 0; s >>= 1) {
    if (tid < s) sdata[tid] += sdata[tid + s];
    __syncthreads();
  }
  if (tid == 0) atomicAdd(d_out, sdata[0]);
}

__device__ float warp_max(float v) {
  for (int offset = warpSize / 2; offset > 0; offset /= 2) {
    v = fmaxf(v, __shfl_down_sync(0xffffffff, v, offset));
  }
  return __shfl_sync(0xffffffff, v, 0);
}

__global__ void softmax(const float* __restrict__ x, float* __restrict__ y, int rows, int n) {
  int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  float row_max = -FLT_MAX, total = 0;
  for (int i = threadIdx.x; i < n; i += 32) row_max = max(row_max, x[row * n + i]);
  row_max = warp_max(row_max);
  for (int i = threadIdx.x; i < n; i += 32) total += __expf(x[row * n + i] - row_max);
  for (int mask = 16; mask > 0; mask >>= 1) total += __shfl_xor_sync(~0u, total, mask);
  for (int i = threadIdx.x; i < n; i += 32)
    y[row * n + i] = std::exp(x[row * n + i] - row_max) / total;
}

__global__ void histogram(const int* values, int* counts, size_t n, int bins) {
  __shared__ int local[BLOCK];
  local[threadIdx.x] = 0;
  __syncthreads();
  size_t i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) atomicAdd(&local[values[i] % bins], 1);
  __syncthreads();
  if (threadIdx.x < bins) atomicAdd(&counts[threadIdx.x], local[threadIdx.x]);
}

namespace volumes {

__device__ __noinline__ int depth() { return blockIdx.z * blockDim.z + threadIdx.z; }

__global__ void permute(const float* in, float* out, int d, int h, int w) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  int z = depth();
  dim3 blocks = gridDim;
  if (x < w && y < h && z < d) {
    out[(x * h + y) * d + z] = in[(z * h + y) * w + x] + 100 * blocks.z + 10 * blocks.y + blocks.x;
  }
}

}  // namespace volumes

// The ones before each element, the ones in all, and whether any or all are ones.
__global__ void votes(const uint8_t* x, int32_t* before, int32_t* summary) {
  const unsigned ones = __ballot_sync(~0u, x[threadIdx.x]);
  int running = x[threadIdx.x];
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(~0u, running, step);
    if (threadIdx.x >= step) running += earlier;
  }
  before[threadIdx.x] = running - x[threadIdx.x];
  const int found[] = {__popc(ones),
                       __syncthreads_count(x[threadIdx.x]),
                       __reduce_add_sync(~0u, int(x[threadIdx.x])),
                       __popc(__match_any_sync(~0u, threadIdx.x % 8)),
                       __any_sync(~0u, x[threadIdx.x]),
                       __all_sync(~0u, x[threadIdx.x])};
  if (threadIdx.x < 6) summary[threadIdx.x] = found[threadIdx.x];
}

// Right alone at any length, but only if its arrays start on a multiple of 16 bytes.
__global__ void negate4(const float* x, float* y, int n) {
  assert((uintptr_t(x) | uintptr_t(y)) % 16 == 0);
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n / 4) {
    float4 v = reinterpret_cast<const float4*>(x)[i];
    reinterpret_cast<float4*>(y)[i] = make_float4(-v.x, -v.y, -v.z, -v.w);
  }
  if (i < n % 4) y[n - 1 - i] = -x[n - 1 - i];
}

template <typename T>
__global__ void tile_maxima(const T* x, T* y, int n) {
  cg::thread_block block = cg::this_thread_block();
  auto tile = cg::tiled_partition<8>(block);
  const int i = cg::this_grid().thread_rank();
  T most = cg::reduce(tile, i < n ? x[i] : std::numeric_limits<T>::lowest(), cg::greater<T>());
  block.sync();
  if (tile.thread_rank() == 0 && i < n)
    y[block.group_index().x * 4 + tile.meta_group_rank()] = most;
}

__global__ void reverse(const float* x, float* y, int n) {
  extern __shared__ __align__(16) unsigned char raw[];
  float* all = (float*)raw;
  for (int i = threadIdx.x; i < n; i += blockDim.x) all[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = all[n - 1 - i];
}

__global__ void iota(int* y, int n, int start, float step) {
  if (threadIdx.x < n) y[threadIdx.x] = start + int(step * threadIdx.x);
}
