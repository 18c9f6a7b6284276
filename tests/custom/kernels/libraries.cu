#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_reduce.cuh>

__global__ void block_sum(const float* x, float* total, int n) {
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ typename Reduce::TempStorage storage;
  float sum = Reduce(storage).Sum(threadIdx.x < n ? x[threadIdx.x] : 0.f);
  if (threadIdx.x == 0) *total = sum;
}

template <class T>
__global__ void multiply_add(const T* x, T scale, T* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = T(float(x[i] * scale) + 1.f);
}

__global__ void to_16_bits(const float* x, half* a, __nv_bfloat16* b, float* back, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  a[i] = __float2half(x[i]), b[i] = __float2bfloat16(x[i]);
  back[2 * i] = __half2float(a[i]), back[2 * i + 1] = __bfloat162float(b[i]);
}

__global__ void lane_ids(int* y) { asm("mov.u32 %0, %%laneid;" : "=r"(y[threadIdx.x])); }
