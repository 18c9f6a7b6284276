#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/scan.h>

#include <algorithm>
#include <cassert>
#include <cub/cub.cuh>
#include <stdexcept>
#include <vector>

#define LAUNCH(kernel, n, ...) kernel<<<((n) + 31) / 32, 32, 0, stream>>>(__VA_ARGS__, n)

__constant__ float offset;

__global__ void sum(const float* x, float* total, int n) {
  __shared__ float parts[32];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  parts[threadIdx.x] = i < n ? x[i] : 0;
  __syncthreads();
  for (int j = 0; j < 32 && threadIdx.x == 0; ++j) atomicAdd(total, parts[j]);
}

template <class T>
__global__ void divide(const T* x, const T* total, T gain, T* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = gain * x[i] / *total;
}

__global__ void add_offset(float* x) { x[threadIdx.x] += offset; }

void normalize(const float* x, float gain, float* y, float* total, int n, cudaStream_t stream) {
  cudaMemsetAsync(total, 0, sizeof(float), stream);
  LAUNCH(sum, n, x, total);
  LAUNCH(divide<float>, n, x, total, gain, y);
}

// It takes no stream, and overwrites its input.
void shift(float* x, float by, float* y, int n) {
  cudaMemcpyToSymbol(offset, &by, sizeof(by));
  add_offset<<<1, n>>>(x);
  cudaMemcpy(y, x, n * sizeof(float), cudaMemcpyDeviceToDevice);
}

void forgets_the_offset(float* y, int n) { add_offset<<<1, n>>>(y); }

cudaError_t fail(int how, float* y) {
  if (how == 1) throw std::out_of_range("thrown on purpose");
  if (how == 2) divide<<<1, 4096>>>(y, y, 1.0f, y, 0);
  if (how == 3) exit(7);
  assert(how != 4);
  cudaMemset(y, 0, sizeof(float));
  return how == 5 ? cudaErrorInvalidValue : cudaSuccess;
}

void sort(const float* x, void* temp, size_t bytes, float* y, int n, cudaStream_t stream) {
  cub::DeviceRadixSort::SortKeys(temp, bytes, x, y, n, 0, 32, stream);
}

void cumulative_sum(const float* x, float* y, int n, cudaStream_t stream) {
  thrust::inclusive_scan(thrust::cuda::par.on(stream), x, x + n, y);
}

void dot(const float* x, float* y, int n, cudaStream_t stream) {
  cublasHandle_t handle;
  cublasCreate(&handle);
  cublasSetStream(handle, stream);
  cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE);
  cublasSdot(handle, n, x, 1, x, 1, y);
  cublasDestroy(handle);
}

void median(const float* x, float* y, int n) {
  std::vector<float> copy(x, x + n);
  std::nth_element(copy.begin(), copy.begin() + n / 2, copy.end());
  *y = copy.at(n / 2);
}
