// A weight of 4-bit or 8-bit codes. _ops/quantized/packing.py defines its layout.
//
//   weight[i, o] = (level(code[i, o]) - zero_point[group of i, o]) scale[group of i, o]
//
// The codes are in tiles of 64 inputs and 16 outputs. A tile is what the lanes of one warp hold as
// the left operand of four tensor-core steps, which is how ops/linear/few_rows multiplies by it.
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

constexpr int kWidenedSquares = 4;  // For each block.

template <class T>
struct Widen {
  PackedWeights weights;
  T* out;  // [sets, matrices, outputs, inputs]
};

}  // namespace jaxkern::quantized
