// Softmax of a row. Its Jacobian is symmetric, so the tangent and the gradient apply the same map,
//
//   v -> y * (v - sum(y * v)),   y = exp(x - peak) / sum(exp(x - peak)).
//
// They work y out again from x: that moves no more bytes than reading it, and it is not rounded.
#pragma once

#include <limits>

#include "support/batch.h"

namespace jaxkern {

template <class T>
struct Softmax {
  Batch batch;
  int width;
  Items<const T> x, direction;
  Items<T> out;
};

// Sums of exp(x - peak), and of that times the direction, over part of a row.
template <class A>
struct Mass {
  A peak, sum, directed;

  // The peak starts finite, since -inf - -inf is NaN.
  JAXKERN_INLINE static Mass none() { return {std::numeric_limits<A>::lowest(), 0, 0}; }

  JAXKERN_INLINE Mass under(A higher_peak) const {
    const A scale = exponential(peak - higher_peak);
    return {higher_peak, sum * scale, directed * scale};
  }
};

}  // namespace jaxkern
