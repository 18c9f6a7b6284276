// Attention for one query, as in a step of decoding: O = softmax(scale * q K^T) V.
//
// The keys are split across blocks, as in Flash-Decoding. Split i gives its maximum score m_i, and
// l_i = sum(exp(S - m_i)) and O_i = exp(S - m_i) V. With w_i = exp(m_i - max(m)),
//
//   O = sum(w_i O_i) / sum(w_i l_i).
#pragma once

#include "common/batch.h"

namespace jaxkern::attention {

constexpr int kMaxDecodeGroup = 8;  // Query heads for each key head: the columns of one mma.sync.

constexpr int kMaxDecodeHeadSize = 128;  // A lane holds its part of 16 keys and values.

struct alignas(8) SplitStats {
  float row_max, row_sum;  // The maximum is of base-2 scores.
};

// The query and the output are [heads, width], and keys and values [keys, key_heads, width].
template <class T>
struct AttentionDecode {
  Batch batch;
  int keys, heads, key_heads, width;
  int64_t left, right;   // The query sees the keys from offset - left to offset + right.
  float scale, softcap;  // A softcap of 0 is none.
  Items<const T> query, key, value;
  Items<const int32_t> query_length, key_length, offset;  // Optional, as the sinks are.
  Items<const float> sinks;
  Items<T> out;
  int split_keys, splits;
  float* split_outs;        // [items, heads, splits, width], unless there is one split
  SplitStats* split_stats;  // [items, heads, splits]

  struct Range {
    int begin, end;
  };

  // The keys that an item sees. Splits outside of them write nothing.
  JAXKERN_INLINE Range visible(Position at) const {
    const auto up_to = [](int64_t x, int high) { return int(clamped<int64_t>(x, 0, high)); };
    const int64_t position = offset ? *offset[at] : 0;
    const int length = query_length && *query_length[at] <= 0 ? 0
                       : key_length                           ? up_to(*key_length[at], keys)
                                                              : keys;
    const Range range = {up_to(position - left, length), up_to(position + right + 1, length)};
    return range.begin < range.end ? range : Range{};
  }
};

}  // namespace jaxkern::attention
