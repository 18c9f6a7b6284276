// The tangent of attention. With S = scale Q K^T, P = softmax(S) and O = P V,
//
//   dO = (P * dS) V + P dV - rowsum(P * dS) O,   dS = scale (dQ K^T + Q dK^T).
//
// O is given, so it takes five GEMMs.
#pragma once

#include "common/batch.h"

namespace jaxkern {

constexpr int kMaxHeadSize = 128;            // Six tiles of this width fill shared memory.
constexpr int kMaxSequenceLength = 1 << 29;  // A position plus a window must fit an int.

// Arrays are [positions, heads, width]. Query i sees the keys from i - left to i + right.
template <class T>
struct AttentionTangent {
  Batch batch;
  int queries, keys, heads, key_heads, width, left, right;
  float scale;
  Items<const T> query, key, value, out, d_query, d_key, d_value;
  Items<const int32_t> query_length, key_length;
  Items<T> d_out;
};

}  // namespace jaxkern
