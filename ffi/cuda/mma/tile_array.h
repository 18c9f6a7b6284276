// An array in global memory that is copied in square tiles. Each item has a matrix for each head.
#pragma once

#include "common/batch.h"
#include "cuda/sizes.h"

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
};

}  // namespace jaxkern
