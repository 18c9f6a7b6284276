// Attention and both of its derivatives, with FlashAttention's tiling. Over the visible pairs,
//
//   S = scale Q K^T,  Z = softcap tanh(S / softcap),  P = exp(Z - logsumexp),  O = P V,
//
// where the logsumexp includes the head's sink. With C = dZ/dS, which is 1 without a cap,
//
//   gradient  dS = C P (dO V^T - rowsum(dO O)),  dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T dO
//   tangent   dZ = C scale (dQ K^T + Q dK^T),    dO = (P dZ) V + P dV - (rowsum(P dZ) + p d_sink) O
//
// and p is the sink's probability. Every pass keeps a tile of *rows* on chip and streams *columns*
// past it. Rows are queries, except for the gradients of keys and values, which are computed
// transposed. So each result is summed in one block, in a fixed order, with no atomics.
//
// Tensor cores hide a pair by a probability of 0, which does not stop a NaN. A kernel therefore
// flags the rows whose results are not finite, and repair.cuh computes those again.
#pragma once

#include "cuda/mma/tile_array.h"
#include "ops/attention/limits.h"

namespace jaxkern::attention {

enum class Pass {
  kValue,
  kTangent,
  kQueryGradient,
  kKeyValueGradient,
  kKeyGradient,  // Wide heads have no registers for both at once.
  kValueGradient
};

JAXKERN_INLINE constexpr bool rows_are_keys(Pass pass) { return pass >= Pass::kKeyValueGradient; }

// What one item's rows see, apart from ids: the columns from row - left to row + right.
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

struct Visibility {
  Positions rows, columns;
  int64_t left, right;
  Items<const int32_t> offset;  // Optional: of the queries' positions.
  bool is_transposed;

  Visibility transposed() const { return {columns, rows, right, left, offset, !is_transposed}; }

  JAXKERN_INLINE RowWindow window(Position at) const {
    const int64_t shift = !offset ? 0 : is_transposed ? -int64_t{*offset[at]} : *offset[at];
    const auto limited = [](int64_t side) {
      return int(clamped<int64_t>(side, -kMaxSequenceLength, kMaxSequenceLength));
    };
    return {rows.length_of(at), columns.length_of(at), limited(left - shift),
            limited(right + shift)};
  }
};

// What the gradient needs of 64 queries of one head.
struct alignas(16) QueryStats {
  float shift[kTileSize];  // The logsumexp in base 2, as shift_for gives it.
  float delta[kTileSize];  // rowsum(dO O)
};

// A probability is exp(Z - row_max) / row_sum.
struct ExactStats {
  float row_max, row_sum;
};

// Whether probabilities cannot be recovered from this logsumexp.
JAXKERN_INLINE bool needs_exact_stats(float logsumexp) {
  return !(fabsf(logsumexp) < kMaxLogsumexp) && logsumexp != -INFINITY;
}

// NaN sends a row to the repair, and infinity gives a row that sees nothing no probabilities.
JAXKERN_INLINE float shift_for(float logsumexp) {
  return needs_exact_stats(logsumexp) ? NAN
         : logsumexp == -INFINITY     ? INFINITY
                                      : logsumexp * kLog2E;
}

constexpr int kRowsPerFlag = 16;  // One flag marks all rows of a warp for repair.

JAXKERN_INLINE int64_t padded_length(int64_t length) {
  return ceil_div(length, kMaxTileRows) * kMaxTileRows;
}

// All of a call. Arrays are [positions, heads, width], and the logsumexp is [heads, queries].
template <class T>
struct Attention {
  Batch batch;
  Visibility visibility;  // With queries as the rows.
  int heads, key_heads, key_width, value_width;
  // A group's query heads are divided into parts, each with its own d_key and d_value.
  int parts;
  float scale, softcap;  // A softcap of 0 is none.
  Items<const T> query, key, value;
  Items<const float> sinks, d_sinks;             // Optional
  Items<T> out, d_query, d_key, d_value, d_out;  // Each is a result of one pass.
  Items<float> logsumexp;
  QueryStats* stats;        // [batch, heads, padded queries / 64]
  ExactStats* exact_stats;  // [batch, heads, queries], written only for the extreme rows.
  int32_t* flags;           // [batch, the result's heads, padded rows / kRowsPerFlag]

  JAXKERN_INLINE int queries() const { return visibility.rows.count; }
  JAXKERN_INLINE int keys() const { return visibility.columns.count; }
  JAXKERN_INLINE int group_size() const { return heads / key_heads; }
};

}  // namespace jaxkern::attention
