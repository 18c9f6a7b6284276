// The grouped GEMM on FP8 tensor cores, and the rounding of its operands.
//
// Like TF32, FP8 cannot be transposed, so each operand is stored with its inner axis last and in
// whole steps of 128. A row has one scale for each step. In a weight, 128 rows have the same one.
#pragma once

#include "ops/experts/grouped_gemm/schedule.h"

namespace jaxkern::experts {

using E4m3 = uint8_t;
constexpr int kFp8Step = kTileColumns<E4m3>;

// Rounds an array of [rows, columns], in tiles of up to 128 rows and of 128 columns. With a
// cotangent `u`, that array is the gradient of an activation at x. A gated one's arguments are x's
// halves.
template <class T>
struct RoundToFp8 {
  GroupBounds tiles;  // Each tile's rows. Rows that are in no tile are not written.
  Items<const T> x, u;
  Items<const int32_t> sources;  // Optional: the row of x for each row. One out of range is zeros.
  int x_rows, columns, column_tiles;
  Items<E4m3> codes;               // Optional: [rows, column_tiles * 128].
  Items<float> scales;             // [column_tiles, rows]
  Items<E4m3> transposed_codes;    // Optional: [columns, tiles * 128]. Padding is zeros.
  Items<float> transposed_scales;  // [tiles, columns]
};

// The last form has one item for each set of weights. T is the result's type.
template <class T>
struct Fp8Gemm {
  GroupedGemm<E4m3, T> gemm;
  Items<const float> a_scales;  // [set, step, item and row]
  Items<const float> b_scales;  // [set, group, step, column], but the last form has no groups.
  int a_scale_stride;           // Between steps.
};

}  // namespace jaxkern::experts
