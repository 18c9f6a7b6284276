// Launching kernels from a handler: errors become exceptions, and nothing synchronises.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>

namespace jaxkern {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, or the next call would report it again.
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += "; reinstall jaxkern with this card in JAXKERN_CUDA_ARCHITECTURES";
  }
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    const auto dotted = [](int n) {
      return std::to_string(n / 1000) + "." + std::to_string(n % 1000 / 10);
    };
    int driver = 0;
    cudaDriverGetVersion(&driver);
    message += "; jaxkern was built with CUDA " + dotted(CUDART_VERSION) + " and the driver has " +
               dotted(driver) + ": upgrade the driver, or reinstall jaxkern with an older toolkit";
  }
  throw std::runtime_error(message);
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

inline int max_shared_bytes() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

// The architecture that the driver's choice among a kernel's builds was compiled for, such as 90.
template <class Kernel>
int ptx_version(Kernel kernel) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

// A kernel must opt in to over 48 KiB. It always asks for the maximum, so that host threads which
// launch it with different sizes do not undo each other's request.
template <class Kernel>
void allow_shared_memory(Kernel kernel, size_t dynamic_bytes) {
  if (dynamic_bytes <= 16 * 1024) return;  // Our kernels have at most 32 KiB besides.
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  const int maximum = max_shared_bytes() - attributes.sharedSizeBytes;
  if (attributes.maxDynamicSharedSizeBytes == maximum) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, maximum));
}

struct LaunchConfig {
  int64_t blocks;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // Blocks that run together and see each other's shared memory.
};

// Whether `kernel` was compiled with clusters, and this device has room for one of this size. A
// MIG slice may not.
template <class Kernel>
bool cluster_fits(Kernel kernel, dim3 block, unsigned size) {
  if (ptx_version(kernel) < 90 || !device_attribute(cudaDevAttrClusterLaunch)) return false;
  const cudaLaunchConfig_t config = {dim3(size), block};
  int largest = 0;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, &config));
  return int(size) <= largest;
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), LaunchConfig shape, cudaStream_t stream,
            std::type_identity_t<Parameters>... arguments) {
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the batch needs more than 2^31 blocks; split it");
  }
  allow_shared_memory(kernel, shape.shared_bytes);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(shape.blocks), shape.block, shape.shared_bytes, stream, &cluster, shape.cluster > 1};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// How many clusters of `size` blocks the card runs at once. It is 0 where there are no clusters.
template <class Kernel>
int resident_clusters(Kernel kernel, dim3 block, size_t shared_bytes, unsigned size) {
  if (!cluster_fits(kernel, block, size)) return 0;
  allow_shared_memory(kernel, shared_bytes);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {size, 1, 1};
  const cudaLaunchConfig_t config = {dim3(size), block, shared_bytes, nullptr, &cluster, 1};
  int clusters = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config));
  return clusters;
}

// How many blocks of `kernel` the card runs at once.
template <class Kernel>
int64_t resident_blocks(Kernel kernel, dim3 block, size_t shared_bytes = 0) {
  allow_shared_memory(kernel, shared_bytes);
  int per_multiprocessor;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel,
                                                           block.x * block.y, shared_bytes));
  return int64_t{per_multiprocessor} * multiprocessor_count();
}

}  // namespace jaxkern
