// A linear layer for few rows, in one launch. Each part but the matmul is optional.
//
//   y = activation(rms_norm(x, norm) weight + bias) + residual
//
// The weight is 16-bit or quantised, and has up to kMaxParts parts along its outputs. Each part has
// a result of its own, unless the two parts are the arguments of a gated activation.
#pragma once

#include "ops/quantized/matmul/problem.h"

namespace jaxkern::linear {

constexpr int kMaxParts = 3;

// Which of a weight's matrices a row is multiplied by. A row that has none gets zeros.
enum class Routing {
  kNone,
  kByBounds,  // Matrix g has the rows from routes[g][0] up to routes[g][1], where the next begins.
  kByIds,     // Row i has the matrix routes[i], and reads the row i / repeats of x.
};

template <class T>
struct Part {
  const T* dense;  // [sets, matrices, inner, outputs], or transposed
  quantized::PackedWeights packed;
  const T* bias;  // [sets, matrices, outputs]
  void* y;        // [batch, partials, rows, width] of Config::Result
  int outputs;
  int first, features;  // The outputs that this part computes.
  int first_block;
};

template <class T>
struct FewRows {
  Batch batch;
  Items<const T> x;
  Items<const int32_t> routes;
  const void* norm;      // [inner] of Config::Norm
  const void* residual;  // It is laid out as the one result is.
  Part<T> parts[kMaxParts];
  float eps;
  int matrices;
  bool has_sets;  // Whether each group of the batch has weights of its own.
  int rows, repeats;
  int row_tiles, feature_blocks;
};

}  // namespace jaxkern::linear
