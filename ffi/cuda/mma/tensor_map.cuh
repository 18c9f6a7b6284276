// Describes a handler's arrays for tiled copies, on the host.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/mma/encode_tensor_map.cuh"
#include "cuda/mma/tile_array.cuh"

namespace jaxkern {

template <class T>
auto tile_array(Items<T> x, Batch batch, int heads, int rows, int columns, int64_t head_stride,
                int64_t row_stride) {
  using Element = std::remove_const_t<T>;
  if (!are_pack_aligned(x.data) || columns % kPackSize<T>) {
    throw std::invalid_argument("an array's rows are not aligned to 16 bytes");
  }
  TileArray<Element> array = {
      .items = {const_cast<Element*>(x.data), x.group_stride, x.item_stride},
      .head_stride = head_stride,
      .row_stride = row_stride,
      .heads = heads,
      .rows = rows,
      .columns = columns};
  if (x) encode_tensor_map(array, batch);
  return array;
}

// Items of [rows, heads, columns].
template <class T>
auto rows_first(Items<T> x, Batch batch, int rows, int heads, int columns) {
  return tile_array(x, batch, heads, rows, columns, columns, int64_t{heads} * columns);
}

// Items of [heads, rows, columns].
template <class T>
auto heads_first(Items<T> x, Batch batch, int heads, int rows, int columns) {
  return tile_array(x, batch, heads, rows, columns, int64_t{rows} * columns, columns);
}

// Items of [rows, columns], where head h is the rows from h on. A tile that starts at a negative
// row then has zeros in place of the rows before h, which cuts a run of rows out of the array.
// The caller must keep a tile's last row inside the array.
template <class T>
auto row_windows(Items<T> x, Batch batch, int rows, int columns) {
  return tile_array(x, batch, rows, rows, columns, columns, columns);
}

}  // namespace jaxkern
