// Replaces ffi/cuda/mma/encode_tensor_map.cuh in the emulator, which has no TMA.
#pragma once

#include "cuda/mma/tile_array.cuh"

namespace jaxkern {

template <class T>
void encode_tensor_map(TileArray<T>&, Batch) {}

}  // namespace jaxkern
