// Corrects cuDNN's attention in place, in the rows where it is known to go wrong.
//
// cuDNN hides a key by giving it a probability of 0, so a NaN in that key still reaches the row. It
// masks by adding a large negative number, so a row that sees nothing gets the mean of the values.
// Its gradient also overflows for some very negative scores. Each of these shows in the result, as
// a value that is not finite or as an extreme logsumexp. Such rows are computed again from the
// visible pairs (t, s) alone:
//
//   P = softmax(scale * Q K^T + bias),   O = P V,
//   dS = P * (dO V^T - rowsum(dO * O)),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO.
//
// cuDNN's gradient is given +inf for a logsumexp past kMaxLogsumexp, so that the row adds nothing.
#pragma once

#include "common/batch.h"
#include "ops/attention/limits.h"

namespace jaxkern::attention {

// The strides of an array that broadcasts to [heads, queries, keys].
struct ScoreStrides {
  int64_t head, query, key;

  JAXKERN_INLINE int64_t operator()(int h, int t, int s) const {
    return h * head + t * query + s * key;
  }
};

struct RowStats {
  float row_max, row_sum;
};

// What the repair of dQ found, for the kernels that follow it.
struct RepairFlags {
  int32_t has_nan, has_extreme_row;
};

// Each group is one sequence. Arrays are [positions, heads, width], and `logsumexp` and `stats`
// are [heads, queries]. Query t sees the keys from t - left to t + right.
template <class T>
struct AttentionRepair {
  int64_t sequences;
  int queries, keys, heads, key_heads, width, left, right;
  float scale;
  Items<const T> query, key, value, d_out;
  Parameter<T> bias;
  Items<const bool> mask;
  ScoreStrides bias_strides, mask_strides;
  Items<const int32_t> query_length, key_length;
  Items<T> out;            // Only read by the gradient.
  Items<float> logsumexp;  // Likewise. The value needs none if there is no bias and no mask.
  Items<T> d_query, d_key, d_value;
  Items<T> d_bias;  // [bias_heads, queries, keys]. A group stride of 0 sums over the sequences.
  int bias_heads;
  RowStats* stats;     // Written only for the extreme rows.
  RepairFlags* flags;  // One for each key head of each sequence, and a last one for all of them.
};

}  // namespace jaxkern::attention
