// The one call of the driver's API that TMA needs. The tests replace this file in the emulator.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"
#include "cuda/mma/tile_array.cuh"

namespace jaxkern {

// Looked up at run time, so that the module imports without a driver.
inline auto tensor_map_encoder() {
  static const auto encoder = [] {
    constexpr char kName[] = "cuTensorMapEncodeTiled";
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault));
#else
    check_cuda(cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault));
#endif
    if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encoder;
}

// The axes are column, row, head, item and group. A group that is broadcast has size 1.
template <class T>
void encode_tensor_map(TileArray<T>& array, Batch batch) {
  static_assert(sizeof(T) == 2 && sizeof(array.tensor_map) == sizeof(CUtensorMap));
  if (device_attribute(cudaDevAttrComputeCapabilityMajor) != 9) return;
  const auto bytes = [](int64_t elements) { return cuuint64_t(elements * sizeof(T)); };
  const cuuint64_t sizes[] = {cuuint64_t(array.columns), cuuint64_t(array.rows),
                              cuuint64_t(array.heads), cuuint64_t(batch.items),
                              cuuint64_t(array.items.group_stride ? batch.groups : 1)};
  const cuuint64_t strides[] = {bytes(array.row_stride), bytes(array.head_stride),
                                bytes(array.items.item_stride),
                                bytes(array.items.item_stride * batch.items)};
  const cuuint32_t box[] = {kTileSize, kTileSize, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const CUresult status =
      tensor_map_encoder()(reinterpret_cast<CUtensorMap*>(array.tensor_map),
                           CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, array.items.data, sizes, strides, box,
                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
}

}  // namespace jaxkern
