// Launching kernels from a handler: errors become exceptions, and nothing synchronises.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>

namespace jaxkern {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall jaxkern with this card in JAXKERN_CUDA_ARCHITECTURES";
  }
  throw std::runtime_error(message);
}

struct Grid {
  int64_t blocks;
  dim3 block;
  size_t shared_bytes = 0;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the batch needs more than 2^31 blocks; split it");
  }
  void* pointers[] = {&arguments...};
  check_cuda(cudaLaunchKernel(kernel, dim3(grid.blocks), grid.block, pointers, grid.shared_bytes,
                              stream));
}

inline int multiprocessors() {
  int device, count;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// How many blocks of `kernel` the card runs at once.
template <class Kernel>
int64_t resident_blocks(Kernel kernel, dim3 block) {
  int each;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.x * block.y, 0));
  return int64_t{each} * multiprocessors();
}

}  // namespace jaxkern
