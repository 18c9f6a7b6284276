// A grouped GEMM. Group g owns the rows from bounds[g][0] up to bounds[g][1], and for those
//
//   out = lhs rhs[g],     lhs = out rhs[g]^T,     rhs[g] = lhs^T out.
//
// Each form computes one of the three arrays from the other two, and is the others' transpose. The
// last one sums over a batch group's items. In every form the result is a b: `a` has the rows, and
// `b` is the weights, or in the last form the other array of rows.
#pragma once

#include "cuda/mma/tile_array.cuh"
#include "ops/experts/activation.h"

namespace jaxkern {

enum class GemmForm { kOut, kLhs, kRhs };

// A consumer multiplies 64 x 256, the largest wgmma, as two halves of two square tiles each.
constexpr int kColumnTiles = 4;
constexpr int kBlockColumns = kColumnTiles * kTileSize, kHalfColumns = kBlockColumns / 2;

// Rows of one item.
struct RowSpan {
  int start, size;
};

// The groups of every item. Bounds that are out of order or out of range are clipped.
struct GroupBounds {
  Items<const int32_t> bounds;
  Batch batch;
  int groups, rows;

  __device__ RowSpan of(Position at, int group) const {
    const int32_t* const pair = bounds[at] + 2 * group;
    const int start = min(max(pair[0], 0), rows);
    return {start, min(max(pair[1], start), rows) - start};
  }
};

// Where the results go. Each array is contiguous, with `rows` x `columns` in a matrix.
template <class T>
struct GemmOutput {
  T* narrow;
  float* wide;                        // In place of `narrow`, for kOut.
  T* activated;                       // The activation of the rounded result, for kOut.
  Items<const int32_t> destinations;  // Optional: the row of `narrow` that each row goes to.
  Activation activation;
  bool is_transposed;  // For kRhs. `rows` and `columns` are those before transposing.
  int rows, columns;

  // A gated activation needs both of its factors in one block, so its halves are far apart.
  JAXKERN_INLINE int half_stride() const {
    return is_gated(activation) ? columns / 2 : kHalfColumns;
  }
  JAXKERN_INLINE int column_step() const {
    return is_gated(activation) ? kHalfColumns : kBlockColumns;
  }
};

}  // namespace jaxkern
