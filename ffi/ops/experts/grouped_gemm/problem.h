// A grouped GEMM. Group g owns the rows from bounds[g][0] up to bounds[g][1], and for those
//
//   out = lhs rhs[g],     lhs = out rhs[g]^T,     rhs[g] = lhs^T out.
//
// Each form computes one of the three arrays from the other two, and is the others' transpose. The
// last one also sums over the items that share their weights. In every form the result is a b: `a`
// has the rows, and `b` is the weights, or in the last form the other array of rows.
//
// Tensor cores cannot transpose TF32, so float32 operands must have their inner axis last. There is
// then no first form, and the last takes lhs^T and out^T, with bounds that are whole tiles.
#pragma once

#include "cuda/mma/tile_array.h"

namespace jaxkern::experts {

enum class Form { kOut, kLhs, kRhs };

template <class T>
constexpr bool kHasInnerAxisLast = sizeof(T) != 2;

// A consumer multiplies 64 x 256, the largest wgmma, as two halves of two square tiles each.
constexpr int kColumnTiles = 4;
constexpr int kBlockColumns = kColumnTiles * kTileSize, kHalfColumns = kBlockColumns / 2;

// Rows of one item.
struct RowSpan {
  int start, size;
};

// The bounds of every item's groups. Those that are out of order or out of range are clipped.
struct GroupBounds {
  Items<const int32_t> bounds;
  Batch batch;
  int groups, rows;

  // The items that share one set of weights are what Batch calls a group.
  JAXKERN_INLINE int64_t weight_sets() const { return batch.groups; }

  JAXKERN_INLINE RowSpan of(Position at, int group) const {
    const int32_t* const pair = bounds[at] + 2 * group;
    const int start = clamped(pair[0], 0, rows);
    return {start, clamped(pair[1], start, rows) - start};
  }
};

// Weights may be two arrays of one shape, which are read as if they were joined along this axis.
enum class Joined { kNo, kAlongColumns, kAlongInner };
// Likewise their gradient, the result of the last form. The axis is one of the stored matrix.
enum class Parted { kNo, kAlongRows, kAlongColumns };

// Where the results go. Each array is contiguous, with `rows` x `columns` in a matrix. A result
// that is transposed has these sizes before the transposition.
template <class T>
struct GemmOutput {
  void *result, *second_part;         // Their elements are Config::Result.
  T* activated;                       // The activation of the rounded result.
  Items<const T> bias;                // Optional: [set of weights, group, column].
  Items<const int32_t> destinations;  // Optional: the row of the result that each row goes to.
  int rows, columns;
};

// out[item, column, place] = rows[item, sources[item, place], column], or 0 for a source that is
// out of range. This lays out a float32 operand of the last form.
struct TransposeRows {
  static constexpr int kPlaces = kTileColumns<float>, kColumns = 128;  // For each block.

  Batch batch;
  Items<const float> rows;
  Items<const int32_t> sources;
  Items<float> out;
  int row_count, columns, places;
};

}  // namespace jaxkern::experts
