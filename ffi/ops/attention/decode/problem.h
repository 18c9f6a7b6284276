// Attention for one query, as in a step of decoding: O = softmax(scale * q K^T) V.
//
// The keys are split across blocks, as in Flash-Decoding. Split i gives its maximum score m_i, and
// l_i = sum(exp(S - m_i)) and O_i = exp(S - m_i) V. With w_i = exp(m_i - max(m)),
//
//   O = sum(w_i O_i) / sum(w_i l_i).
#pragma once

#include "common/batch.h"

namespace jaxkern {

constexpr int kMaxDecodeGroup = 8;  // Query heads for each key head: the columns of one mma.sync.

struct alignas(8) SoftmaxStats {
  float row_max, row_sum;  // The maximum is of base-2 scores.
};

// The query and the output are [heads, width], and keys and values [keys, key_heads, width].
template <class T>
struct AttentionDecode {
  Batch batch;
  int keys, heads, key_heads, width;
  int first_key, end_key;  // The window.
  float scale;
  Items<const T> query, key, value;
  Items<const int32_t> query_length, key_length;
  Items<T> out;
  int split_keys, splits;
  float* split_outs;          // [items, heads, splits, width], unless there is one split
  SoftmaxStats* split_stats;  // [items, heads, splits]

  // The end of the keys that an item sees. Splits from there on write nothing.
  JAXKERN_INLINE int visible_end(Position at) const {
    if (query_length && *query_length[at] <= 0) return 0;
    return key_length && *key_length[at] < end_key ? *key_length[at] : end_key;
  }
};

}  // namespace jaxkern
