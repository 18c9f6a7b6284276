// An array in global memory that is copied in square tiles. Each item has a matrix for each head.
#pragma once

#include "cuda/mma/tiles.cuh"

namespace jaxkern {

// Where a tile starts. What lies outside its matrix is read as zeros, and is not written.
struct TileIndex {
  Position at;
  int head, row, column;
};

template <class T>
struct TileArray {
  alignas(64) char tensor_map[128];  // A CUtensorMap, filled in only on Hopper.
  Items<T> items;
  int64_t head_stride, row_stride;
  int heads, rows, columns;

  JAXKERN_INLINE explicit operator bool() const { return bool(items); }

  // Calls visit(pack, address, is_inside) for this thread's part of a warpgroup's copy.
  template <class Tile, class Visit>
  __device__ void for_thread_packs(Tile& tile, TileIndex index, Visit visit) const {
    constexpr int kRowStep = kWarpgroupSize / kPacksPerTileRow;
    const int pack = thread_in_warpgroup() % kPacksPerTileRow;
    const int column = index.column + pack * kPackSize<T>;
    T* const first = items[index.at] + index.head * head_stride + column;
#pragma unroll
    for (int i = 0; i < kTileSize; i += kRowStep) {
      const int row = i + thread_in_warpgroup() / kPacksPerTileRow;
      const bool is_inside =
          unsigned(index.row + row) < rows && index.head < heads && column < columns;
      visit(tile.at(row, pack), first + (index.row + row) * row_stride, is_inside);
    }
  }
};

}  // namespace jaxkern
