// Matmuls with a weight of 4-bit or 8-bit codes. _ops/quantized/packing.py defines its layout.
//
//   weight[i, o] = (level(code[i, o]) - zero_point[group of i, o]) scale[group of i, o]
//   y = x weight,   or transposed,   y = x weight^T
//
// The codes are in tiles of 64 inputs and 16 outputs. A tile is what the lanes of one warp hold as
// the left operand of four tensor-core steps, so the kernels compute y^T = weight^T x^T.
#pragma once

#include "common/batch.h"
#include "cuda/sizes.h"

namespace jaxkern::quantized {

enum class Format { kInt4, kNf4, kMxfp4, kInt8, kFp8 };

constexpr int kTileInputs = 64, kTileOutputs = 16;
constexpr int kSquareTiles = kTileInputs / kTileOutputs;  // A warpgroup takes a square of 64 x 64.

// Each array is [sets of weights, matrices, ...], and is padded to whole tiles.
struct PackedWeights {
  const void* codes;        // [input tiles, output tiles, words of a tile]
  const void* scales;       // [groups, outputs], or for kFp8 [groups, output tiles]
  const void* zero_points;  // [groups, outputs] of int8_t, and optional.
  int matrices, input_tiles, output_tiles, groups;
  int64_t sets;  // One for each group of the batch, or one for all.
};

template <class T>
struct QuantizedGemm {
  Batch batch;
  PackedWeights weights;
  Items<const T> x;
  // Optional: matrix g has the rows from bounds[g][0] up to bounds[g][1], and the next begins
  // there. Other rows get zeros.
  Items<const int32_t> bounds;
  void* y;  // [batch, splits, rows, features] of Config::Result. The splits are yet to be summed.
  int rows, inner, features;
  int row_tiles, feature_blocks, splits;
};

constexpr int kWidenedSquares = 4;  // For each block.

template <class T>
struct Widen {
  PackedWeights weights;
  T* out;  // [sets, matrices, outputs, inputs]
};

}  // namespace jaxkern::quantized
