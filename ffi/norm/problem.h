// RMS norm and layer norm, which is RMS norm of the centred row.
//
//   y = unit * weight + bias,   unit = (x - mean) * scale,   scale = 1 / sqrt(variance + eps)
//
// The Jacobian of `unit` is symmetric, so the tangent and the gradient apply the same map,
//
//   project(v) = scale * (v - mean(v) - unit * mean(unit * v)),
//
// to d_x and to d_y * weight. Nothing is saved for them: the row is on chip anyway, and reading
// statistics back would keep a forward pass alive that XLA can otherwise drop.
#pragma once

#include "support/batch.h"
#include "support/partial_sums.h"

namespace jaxkern {

template <class T>
struct Norm {
  Batch batch;
  int width;
  Wide<T> eps, inverse_width;
  Items<const T> x;
  Parameter<T> weight, bias;
  Items<const T> direction;                     // d_x for the tangent, d_y for the gradient
  Parameter<T> d_weight, d_bias;                // for the tangent
  bool wide_parameters;                         // They are all stored alike.
  Items<T> out;                                 // y, d_y or d_x
  PartialSums<Wide<T>> weight_sums, bias_sums;  // for the gradient
};

// Means over a row of c = x - center, c^2, v and c * v.
template <class A>
struct Moments {
  A offset, square, direction, product;
};

template <class A, bool kCentered>
class RowNorm {
 public:
  // `center` is near the mean. Taking it off first, and the offset that it leaves afterwards,
  // keeps a row with a small spread far from 0 accurate.
  JAXKERN_INLINE RowNorm(A center, Moments<A> means, A eps) : center_(center) {
    const A offset = kCentered ? means.offset : 0;
    const A variance = means.square - offset * offset;
    scale_ = inverse_sqrt((variance < 0 ? 0 : variance) + eps);
    shift_ = -offset * scale_;
    direction_mean_ = kCentered ? means.direction : 0;
    overlap_ = (means.product - offset * direction_mean_) * scale_;
  }

  JAXKERN_INLINE A unit(A x) const {
    return kCentered ? (x - center_) * scale_ + shift_ : x * scale_;
  }

  JAXKERN_INLINE A project(A v, A unit) const {
    return scale_ * ((kCentered ? v - direction_mean_ : v) - unit * overlap_);
  }

 private:
  A center_, scale_, shift_, direction_mean_, overlap_;
};

}  // namespace jaxkern
