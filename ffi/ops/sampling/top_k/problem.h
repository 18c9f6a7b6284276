// The k largest elements of a row, in order. The tangent gathers, and the gradient scatters.
#pragma once

#include "common/batch.h"
#include "ops/sampling/top_k/key.h"

namespace jaxkern::sampling {

template <class T>
struct TopK {
  Batch batch;
  int width, k;
  Items<const T> x;
  Items<T> values;
  Items<int32_t> indices;

  JAXKERN_INLINE void write_rank(Position at, int rank, Key key) const {
    indices[at][rank] = index_of(key);
    values[at][rank] = x[at][index_of(key)];
  }
};

template <class T>
struct TopKDerivative {
  Batch batch;
  int width, k;
  bool is_gather;
  Items<const int32_t> indices;
  Items<const T> from;
  Items<T> to;  // Zeros at first, for the gradient.

  JAXKERN_INLINE void move(Position at, int rank) const {
    const int index = indices[at][rank];
    if (index < 0 || index >= width) return;
    to[at][is_gather ? rank : index] = from[at][is_gather ? index : rank];
  }
};

}  // namespace jaxkern::sampling
