// The sizes of a GPU's units of work and of memory, which handlers and kernels both need.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

constexpr int kWarpSize = 32;
constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kWarpgroupRows = 64;  // A warpgroup multiplies this many, of which each warp has 16.

constexpr int kPackBytes = 16;  // The most that one instruction loads.
template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

constexpr int kPacksPerTileRow = 8;
constexpr int kTileSize = kWarpgroupRows;  // The rows of a tile, and its columns in 16 bits.
template <class T>
constexpr int kTileColumns = kPacksPerTileRow * kPackSize<T>;

JAXKERN_INLINE constexpr int tiles_for(int width) { return (width + kTileSize - 1) / kTileSize; }

template <class... Pointers>
bool are_pack_aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes == 0;
}

}  // namespace jaxkern
