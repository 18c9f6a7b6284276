// The part of CUDA's runtime that needs no memory: its types, errors and questions about the card.
#pragma once

#include <math.h>

#include <algorithm>
#include <cfloat>
#include <climits>

// Helpers test for these before they define their error checks.
#define __CUDA_RUNTIME_H__
#define __DRIVER_TYPES_H__

#include <jaxkern/emulator/cuda.h>

#define __launch_bounds__(...)
#define __grid_constant__

// clang-format off
enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorInvalidConfiguration = 9 };
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerBlock, cudaDevAttrMaxSharedMemoryPerBlock, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                      cudaDevAttrMaxThreadsPerMultiProcessor, cudaDevAttrWarpSize, cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1, cudaFuncCachePreferEqual };
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;

struct cudaDeviceProp {
  char name[256] = "the emulator";
  int major = 8, minor = 0, multiProcessorCount = 4, warpSize = 32;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT_MAX, 65535, 65535};
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 163 << 10;
};

namespace jaxkern {
static thread_local cudaError last_error;
inline cudaDeviceProp card();  // Whoever includes this defines it.
}

inline cudaError cudaPeekAtLastError() { return jaxkern::last_error; }
inline cudaError cudaGetLastError() { const cudaError last = jaxkern::last_error; jaxkern::last_error = cudaSuccess; return last; }
inline const char* cudaGetErrorString(cudaError status) {
  constexpr const char* kTexts[] = {"no error", "invalid argument", "out of memory", "invalid configuration argument"};
  return kTexts[std::min(int{status}, 3)];
}
inline const char* cudaGetErrorName(cudaError status) { return cudaGetErrorString(status); }
inline cudaError cudaDeviceReset() { return cudaSuccess; }
inline cudaError cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
inline cudaError cudaSetDevice(int) { return cudaSuccess; }
inline cudaError cudaGetDeviceProperties(cudaDeviceProp* properties, int) { *properties = jaxkern::card(); return cudaSuccess; }
inline cudaError cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp card = jaxkern::card();
  const int values[] = {card.multiProcessorCount, card.maxThreadsPerBlock, int(card.sharedMemPerBlock), int(card.sharedMemPerBlockOptin),
                        card.maxThreadsPerMultiProcessor, card.warpSize, card.major, card.minor};
  *value = values[attribute];
  return cudaSuccess;
}
template <class Kernel> cudaError cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) { return cudaSuccess; }

template <class Kernel> cudaError cudaFuncSetCacheConfig(Kernel, cudaFuncCache) { return cudaSuccess; }
// By threads alone, since a kernel's registers are not known yet.
template <class Kernel> cudaError cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads, size_t) {
  *blocks = std::clamp(jaxkern::card().maxThreadsPerMultiProcessor / std::max(threads, 1), 1, 32);
  return cudaSuccess;
}
// clang-format on
