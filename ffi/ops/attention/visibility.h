// Which pairs of a query and a key count. A pair must be inside the lengths and the window, have
// equal segment ids, and pass the mask. pairs.cuh applies that rule to a single pair.
#pragma once

#include "common/batch.h"
#include "ops/attention/limits.h"

namespace jaxkern::attention {

// An item counts through the whole batch, and a head through the query heads.
struct Pair {
  int item, head, query, key;
};

// An array with a slice for each item. Items may share slices in any pattern, so an array that
// broadcasts along some batch axes is never copied.
struct Slices {
  void* data;
  const int32_t* index;  // Each item's slice. If it is null, item i has slice i.
  int64_t slice_bytes;   // 0 if there is only one slice.

  JAXKERN_INLINE explicit operator bool() const { return data != nullptr; }

  JAXKERN_INLINE int index_of(int item) const {
    return index ? index[item] : slice_bytes ? item : 0;
  }

  template <class T>
  JAXKERN_INLINE T* of(int item) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) +
                                (index ? index[item] : item) * slice_bytes);
  }
};

// An array that broadcasts to [heads, queries, keys], by strides of 0.
struct PairArray {
  Slices slices;
  int64_t head_stride, query_stride, key_stride;

  JAXKERN_INLINE explicit operator bool() const { return bool(slices); }

  JAXKERN_INLINE int64_t offset_in_slice(Pair pair) const {
    return pair.head * head_stride + pair.query * query_stride + pair.key * key_stride;
  }
  template <class T>
  JAXKERN_INLINE const T* at(Pair pair) const {
    return slices.of<T>(pair.item) + offset_in_slice(pair);
  }
};

// The arrays that a user's function reads.
struct Captured {
  Slices arrays[kMaxCaptured];
};

// Bools, a function, or both. The function itself is part of a kernel's Config.
struct Mask {
  PairArray array;
  Captured captured;
};

// What one item's rows see, apart from ids and masks: the columns from row - left to row + right.
struct RowWindow {
  int rows, columns, left, right;

  JAXKERN_INLINE int begin(int row) const { return row > left ? row - left : 0; }
  JAXKERN_INLINE int end(int row) const {
    return row >= rows ? 0 : row + right < columns ? row + right + 1 : columns;
  }
};

// The rows or the columns. Both arrays are optional.
struct Positions {
  int count;
  Items<const int32_t> length, ids;

  JAXKERN_INLINE int length_of(Position at) const {
    return length ? clamped(*length[at], 0, count) : count;
  }
};

// How far a row sees to one side: the smaller of a constant and an optional array.
struct Reach {
  int64_t constant;
  Items<const int32_t> traced;

  JAXKERN_INLINE int64_t of(Position at) const {
    return traced && *traced[at] < constant ? *traced[at] : constant;
  }
};

// Rows are queries, unless it is transposed.
struct Visibility {
  Positions rows, columns;
  Reach left, right;
  Items<const int32_t> offset;  // Optional: of the queries' positions.
  bool is_transposed;

  Visibility transposed() const { return {columns, rows, right, left, offset, !is_transposed}; }

  JAXKERN_INLINE RowWindow window(Position at) const {
    const int64_t shift = !offset ? 0 : is_transposed ? -int64_t{*offset[at]} : *offset[at];
    const auto limited = [](int64_t side) {
      return int(clamped<int64_t>(side, -kMaxSequenceLength, kMaxSequenceLength));
    };
    return {rows.length_of(at), columns.length_of(at), limited(left.of(at) - shift),
            limited(right.of(at) + shift)};
  }

  JAXKERN_INLINE bool have_same_id(Position at, int row, int column) const {
    return !rows.ids || rows.ids[at][row] == columns.ids[at][column];
  }
};

}  // namespace jaxkern::attention
