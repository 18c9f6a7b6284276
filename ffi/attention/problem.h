// The tangent of attention. With S = scale Q K^T, P = softmax(S) and O = P V,
//
//   dO = (P * dS) V + P dV - rowsum(P * dS) O,   dS = scale (dQ K^T + Q dK^T).
//
// O is given, so that it takes five products.
#pragma once

#include "support/batch.h"

namespace jaxkern {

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
