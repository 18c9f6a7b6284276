// Describes a handler's arrays for tiled copies, on the host.
#pragma once

#include "cuda/mma/tile_array.h"
#include "runtime/instances.h"

namespace jaxkern {

// Makes the tile arrays of one batch.
class Tiler {
 public:
  Tiler(const Instances& instances, Batch batch) : instances_(instances), batch_(batch) {}

  // Items of [rows, heads, columns].
  template <class T>
  auto rows_first(Items<T> x, int rows, int heads, int columns) const {
    return describe(x, heads, rows, columns, columns, int64_t{heads} * columns);
  }

  // Items of [heads, rows, columns].
  template <class T>
  auto heads_first(Items<T> x, int heads, int rows, int columns) const {
    return describe(x, heads, rows, columns, int64_t{rows} * columns, columns);
  }

  // Items of [rows, columns], where head h is the rows from h on. A tile that starts at a negative
  // row then has zeros in place of the rows before h, which cuts a run of rows out of the array.
  // The caller must keep a tile's last row inside the array.
  template <class T>
  auto row_windows(Items<T> x, int rows, int columns) const {
    return describe(x, rows, rows, columns, columns, columns);
  }

 private:
  template <class T>
  auto describe(Items<T> x, int heads, int rows, int columns, int64_t head_stride,
                int64_t row_stride) const {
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
    if (!x || !instances_.uses_tma) return array;
    const auto bytes = [](int64_t elements) { return uint64_t(elements * sizeof(T)); };
    // A group that is broadcast has size 1.
    instances_.device.encode_tensor_map(
        array.tensor_map,
        {.data = x.data,
         .element_bytes = sizeof(T),
         .sizes = {uint64_t(columns), uint64_t(rows), uint64_t(heads), uint64_t(batch_.items),
                   uint64_t(x.group_stride ? batch_.groups : 1)},
         .byte_strides = {bytes(row_stride), bytes(head_stride), bytes(x.item_stride),
                          bytes(x.item_stride * batch_.items)},
         .tile_columns = kTileColumns<T>,
         .tile_rows = kTileSize});
    return array;
  }

  const Instances& instances_;
  const Batch batch_;
};

}  // namespace jaxkern
