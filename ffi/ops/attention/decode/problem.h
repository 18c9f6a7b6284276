// Attention's value for a few queries, as in a step of decoding.
//
// The keys are split across blocks, as in Flash-Decoding. Each split gives its online softmax and
// its weighted sum of values, and a second kernel merges those.
#pragma once

#include "ops/attention/problem.h"

namespace jaxkern::attention {

// A row is a query of one head. A block has this many of one key head: the columns of an mma.sync.
constexpr int kDecodeRows = 8;
constexpr int kMaxSplitKeys = 2048;
// With a mask, the splits take stripes of keys in turn. A part that it shows is then spread evenly.
constexpr int kStripeKeys = 128;

struct KeyRange {
  int begin, end;
};

template <class T>
struct AttentionDecode : Attention<T, T> {
  int split_keys, splits;
  float* split_outs;   // [batch, queries, heads, splits, width], unless there is one split
  float* split_stats;  // [batch, queries, heads, splits, 2]

  JAXKERN_INLINE int row_blocks() const {
    return ceil_div(this->queries() * this->group_size(), kDecodeRows);
  }

  // Where the keys of the splits begin. The splits that begin past the last key write nothing.
  JAXKERN_INLINE int split_stride(bool is_striped) const {
    return is_striped ? kStripeKeys : split_keys;
  }

  // The keys in the window of any query.
  JAXKERN_INLINE static KeyRange keys_in(RowWindow window) {
    const KeyRange range = {window.begin(0), window.rows ? window.end(window.rows - 1) : 0};
    return range.begin < range.end ? range : KeyRange{};
  }
};

}  // namespace jaxkern::attention
