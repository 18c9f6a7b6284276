// The losses' work on a linear layer's logits, which is done in the epilogue of their GEMM. So the
// logits stay in float32, and only a teacher's reach memory.
//
// Let z = cap(hidden weight + bias) / temperature, and z' the same of a teacher. With shifts m and
// m', let s = z - m, e = exp(s), s' = z' - m' and e' = exp(s'). Without a teacher, s' is 0. The
// kernel has four tasks:
//
//   kTeacher       It stores z as float32, for another launch to read as z'. The layout is that of
//                  the threads' registers, in which a warp moves whole lines.
//   kStatistics    For each row of each tile of 256 classes, the shifts are the maxima. It finds
//                  them and the sums in `Statistics`, which the caller combines.
//   kGradient      Given the shifts and the `Coefficients` of each row, it stores
//                  cap' (e (scale + tilt (s - s')) + offset e' + on_label [the class is the
//                  label]).
//   kExponentials  As kStatistics, and it stores cap' exp(z - base), with a base for each row of
//                  each tile. Up to a factor for the row, that is the cross-entropy's gradient,
//                  wherever the tile has the row's base. Most do, and Rescale mends the others.
#pragma once

#include "ops/experts/grouped_gemm/schedule.h"

namespace jaxkern::loss {

enum class Task { kTeacher, kStatistics, kGradient, kExponentials };

// Each is [tiles, tokens], and optional. The first four follow the teacher if the divergence
// averages over its distribution, and then the next two follow the student.
struct Statistics {
  Items<float> row_max, row_sum;  // m, and the sum of e.
  Items<float> moment;            // The sum of e (s - s').
  Items<int32_t> argmax;
  Items<float> other_max, other_sum;
  Items<float> total;  // The sum of z.
  Items<float> base;
};

constexpr int kTeacherTileSize = kTileSize * experts::kBlockColumns;

struct Coefficients {
  float shift, other_shift, scale, tilt, offset, on_label;
};

template <class T>
struct Logits {
  experts::GroupedGemm<T> gemm;  // It has one group, and may have more columns than classes.
  int classes;
  float cap, inverse_cap;
  Items<const float> inverse_temperature;
  Items<const float> bias;      // With zeros up to whole tiles.
  Items<float> teacher;         // [tiles of 64 tokens, tiles of classes, kTeacherTileSize]
  Items<const int32_t> labels;  // One that is no class here selects nothing.
  Items<const float> coefficients;
  Statistics statistics;
  Items<float> target;  // z of each row's label, or 0.
};

// exponentials[row, column] = factors[row, tile] exponentials[row, column] + offsets[row], in
// place, except that the label's element becomes on_label[row].
template <class T>
struct Rescale {
  static constexpr int kTilesPerWarp = 8;

  int64_t rows;  // Counted over the whole batch.
  int columns, tiles;
  const float *factors, *offsets, *on_label;
  const int32_t* labels;
  T* exponentials;
};

}  // namespace jaxkern::loss
