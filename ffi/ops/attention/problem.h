// Attention and both of its derivatives. Over the visible pairs,
//
//   X = scale Q K^T,  Z = f(X),  P = exp(Z - logsumexp),  O = (D P) V,
//
// where the logsumexp includes the head's sink, and D is dropout's factor. f is the identity, a
// softcap, or a function that Python generates from the softcap, the bias and a user's score_mod.
// With C = dZ/dX and delta = rowsum(dO O) - d_logsumexp,
//
//   gradient  dZ = P (D dO V^T - delta),  dQ = scale (C dZ) K,  dK = scale (C dZ)^T Q,
//             dV = (D P)^T dO
//   tangent   dZ = C scale (dQ K^T + Q dK^T),  d_logsumexp = rowsum(P dZ) + p d_sink,
//             dO = (D P dZ) V + (D P) dV - d_logsumexp O
//
// and p is the sink's probability.
//
// An error in delta adds a multiple of the mean key to dQ, which can be far larger than dQ. So for
// the gradient the value saves `out_low`, the part of O that rounding to 16 bits loses.
//
// Tensor cores hide a pair by a probability of 0, which does not stop a NaN. So the rows whose
// results are not finite are flagged, and repair/kernels.cuh computes those again.
#pragma once

#include "cuda/sizes.h"
#include "ops/attention/visibility.h"

namespace jaxkern::attention {

enum class Pass {
  kValue,
  kTangent,
  kQueryGradient,
  kBiasGradient,
  kKeyValueGradient,
  kKeyGradient,  // Wide heads have no registers for both at once.
  kValueGradient
};

JAXKERN_INLINE constexpr bool rows_are_keys(Pass pass) { return pass >= Pass::kKeyValueGradient; }

// The factors of one key head of one item. They apply a traced scale, and undo the powers of two
// by which float32 operands were brought into float16's range.
struct HeadScales {
  float scores;               // X = scores Q K^T
  float d_products, d_scale;  // dX / weights = d_products (dQ K^T + Q dK^T) + d_scale Q K^T
  float weights;              // The kernels hold dZ / weights.
  float out, d_query, d_key, d_value;  // Each multiplies the sums of its result.
};

// A pair is kept if the product of its two words, which are odd, reaches the threshold.
struct Dropout {
  const uint32_t *query_words, *key_words;  // [batch, heads, padded positions]
  uint32_t threshold;
  float factor;  // For the pairs that are kept.

  JAXKERN_INLINE bool keeps(uint32_t a, uint32_t b) const { return a * b >= threshold; }
};

// Two floats hold a logsumexp even if a bias such as -1e9 is common to all of a row's scores.
struct Logsumexp {
  float high, low;
};

// Whether probabilities cannot be recovered from the high part alone.
JAXKERN_INLINE bool is_extreme(float logsumexp) {
  return !(fabsf(logsumexp) < kMaxLogsumexp) && logsumexp != -INFINITY;
}

// Each half of a flag has a bit for each of these rows, which one warp holds.
constexpr int kRowsPerFlag = 16;

JAXKERN_INLINE int64_t padded_length(int64_t length) {
  return ceil_div(length, kMaxTileRows) * kMaxTileRows;
}

// All of a call, with operands of type T and results of type R. Arrays are
// [positions, heads, width], and a logsumexp is [heads, queries].
template <class T, class R>
struct Attention {
  Batch batch;
  Visibility visibility;  // With queries as the rows.
  int heads, key_heads, key_width, value_width;
  // A group's query heads are divided into parts, each with its own d_key and d_value.
  int parts;
  float scale, softcap;  // A softcap of 0 is none.
  Items<const T> query, key, value;

  // Each of these is optional.
  Items<const float> sinks;
  const HeadScales* scales;  // [batch, key heads]. They replace `scale`.
  Dropout dropout;
  Mask mask;
  PairArray bias;
  Captured captured;  // By the score function.

  // The value's results, which the derivatives read.
  Items<R> out;
  Items<T> out_low;
  Items<float> logsumexp, logsumexp_low;

  struct {
    Items<const T> query, key, value;
    Items<const float> sinks;
    PairArray bias;
    Items<R> out;
  } tangents;
  Items<const T> d_out;
  Items<R> d_query, d_key, d_value;
  // The tangent writes the first and reads the second, and the gradient does the opposite.
  Items<float> d_logsumexp;
  Captured d_captured;

  Logsumexp* exact_logsumexp;  // [batch, heads, queries], written only for the extreme rows.
  int32_t* flags;              // [batch, the result's heads, padded rows / kRowsPerFlag]

  JAXKERN_INLINE int queries() const { return visibility.rows.count; }
  JAXKERN_INLINE int keys() const { return visibility.columns.count; }
  JAXKERN_INLINE int group_size() const { return heads / key_heads; }
  JAXKERN_INLINE int64_t query_index(int head, int query) const {
    return int64_t{head} * queries() + query;
  }
};

template <class Config>
using AttentionOf = Attention<typename Config::T, typename Config::Result>;

}  // namespace jaxkern::attention
