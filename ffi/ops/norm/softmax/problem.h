// Softmax of a row. Its Jacobian is symmetric, so the tangent and the gradient apply the same map,
//
//   v -> y * (v - sum(y * v)),   y = exp(x - max) / sum(exp(x - max)).
//
// They recompute y from x: that moves no more bytes than reading y, and it is not rounded.
#pragma once

#include <limits>

#include "common/batch.h"

namespace jaxkern::norm {

template <class T>
struct Softmax {
  Batch batch;
  int width;
  Items<const T> x, tangent;
  Items<T> out;
};

// The state of an online softmax over part of a row: the sums of exp(x - max) and of that times v.
template <class A>
struct SoftmaxStats {
  A max, sum, dot;

  // The maximum starts finite, since -inf - -inf is NaN.
  JAXKERN_INLINE static SoftmaxStats empty() { return {std::numeric_limits<A>::lowest(), 0, 0}; }

  JAXKERN_INLINE SoftmaxStats rescaled_to(A new_max) const {
    const A scale = fast_exp(max - new_max);
    return {new_max, sum * scale, dot * scale};
  }
};

}  // namespace jaxkern::norm
