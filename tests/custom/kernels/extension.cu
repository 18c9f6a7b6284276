// Laid out as a PyTorch extension is: kernels, launchers, bindings and a main, in one file.
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

#include <iostream>
#include <vector>

#include "not_here/helper.h"

#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda(), #x " must be on a GPU")

namespace {

constexpr int kThreads = 64;
std::vector<int> weight;  // A host variable with the name of a parameter.

template <typename scalar_t>
__global__ void pool_kernel(const scalar_t* input, const scalar_t* weight, const int64_t* bins,
                            scalar_t* output, int n) {
  using acc_t = at::acc_type<scalar_t, true>;
  static_assert(std::is_floating_point<acc_t>::value);
  CUDA_KERNEL_LOOP(i, n) {
    const acc_t term = weight ? input[i] * weight[i] * 0.5f : acc_t(input[i]);
    gpuAtomicAdd(output + bins[i], term);
  }
}

template <typename scalar_t>
__global__ void transpose_kernel(
    const torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> from,
    torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> to) {
  if (threadIdx.x < from.size(1)) to[threadIdx.x][blockIdx.x] = from[blockIdx.x][threadIdx.x];
}

__global__ void needs_a_gpu(int* lane) { asm("mov.u32 %0, %%laneid;" : "=r"(*lane)); }

}  // namespace

void launch_pool(const float* input, const int64_t* bins, float* output, int n) {
  TORCH_CHECK(n > 1, "too few values");
  pool_kernel<float><<<at::ceil_div(n, kThreads), kThreads, 0, at::cuda::getCurrentCUDAStream()>>>(
      input, NULL, bins, output, n);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

torch::Tensor pool(torch::Tensor input, torch::Tensor bins, int64_t count) {
  CHECK_INPUT(input);
  auto output = torch::zeros({count}, input.options());
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(input.scalar_type(), "pool", [&] {
    pool_kernel<scalar_t><<<8, kThreads>>>(input.data_ptr<scalar_t>(), nullptr,
                                           bins.data_ptr<int64_t>(), output.data_ptr<scalar_t>(),
                                           input.numel());
  });
  return output;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("pool", &pool, "Sums values into bins"); }

int main() { std::cout << helper_version() << std::endl; }
