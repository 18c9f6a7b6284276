// The prelude's part for a GPU.
#pragma once

#define JAXKERN_ENTRY(...) extern "C" __attribute__((global, launch_bounds(__VA_ARGS__))) void
#define CUDA_VERSION CUDART_VERSION  // <cuda.h> is left out.
#undef __global__
#define __global__ __attribute__((device, always_inline))

namespace jaxkern {

using Int64 = long long;
using UInt64 = unsigned long long;

#ifdef JAXKERN_GRID
// The launch has one axis, which holds each item's grid after another's.
__device__ constexpr dim3 kGrid{JAXKERN_GRID};

__forceinline__ unsigned item_index() { return blockIdx.x / (kGrid.x * kGrid.y * kGrid.z); }

__forceinline__ uint3 block_index() {
  const unsigned row = blockIdx.x / kGrid.x;
  return {blockIdx.x % kGrid.x, row % kGrid.y, row / kGrid.y % kGrid.z};
}
#else
__forceinline__ unsigned item_index() { return 0; }
#endif

}  // namespace jaxkern

#ifdef JAXKERN_GRID
// CUDA's headers have members of this name, so it must stay an identifier.
__device__ constexpr dim3 jaxkern_gridDim = jaxkern::kGrid;
#define gridDim jaxkern_gridDim
#define blockIdx (::jaxkern::block_index())
#endif
