// RMS norm and layer norm, which is RMS norm of the centred row.
//
//   y = n * weight + bias,   n = (x - mean) * scale,   scale = 1 / sqrt(variance + eps)
//
// The Jacobian of the normalised row n is symmetric, so the tangent and the gradient both apply
//
//   project(v) = scale * (v - mean(v) - n * mean(n * v))
//
// to d_x and to d_y * weight. Nothing is saved for them: the row is on chip anyway, and reading
// statistics back would keep a forward pass alive that XLA can otherwise drop.
#pragma once

#include "common/batch.h"
#include "common/partial_sums.h"

namespace jaxkern {

// The fused kernels hold two or three rows, so each of their 512 threads has few packs of one.
constexpr int kFusedNormPacks = 2, kFusedNormMaxRowBytes = 512 * kFusedNormPacks * 16;

template <class T>
struct Norm {
  Batch batch;
  int width;
  Accum<T> eps, inverse_width;
  Items<const T> x;
  Parameter<T> weight, bias;
  Items<const T> tangent;                        // d_x for the tangent, d_y for the gradient
  Parameter<T> d_weight, d_bias;                 // for the tangent
  bool has_accum_parameters;                     // All parameters have the same type.
  Items<T> out;                                  // y, d_y or d_x
  PartialSums<Accum<T>> weight_sums, bias_sums;  // for the gradient
};

// Means over a row of c = x - center, c^2, v and c * v.
template <class A>
struct Moments {
  A offset, square, tangent, product;
};

template <class A, bool kCentered>
class RowNorm {
 public:
  // `center` is near the mean. Subtracting it first, and the remaining offset afterwards, keeps a
  // row accurate that has a small spread far from 0.
  JAXKERN_INLINE RowNorm(A center, Moments<A> means, A eps) : center_(center) {
    const A offset = kCentered ? means.offset : 0;
    const A variance = means.square - offset * offset;
    scale_ = inverse_sqrt((variance < 0 ? 0 : variance) + eps);
    shift_ = -offset * scale_;
    tangent_mean_ = kCentered ? means.tangent : 0;
    projection_ = (means.product - offset * tangent_mean_) * scale_;
  }

  JAXKERN_INLINE A normalized(A x) const {
    return kCentered ? (x - center_) * scale_ + shift_ : x * scale_;
  }

  JAXKERN_INLINE A project(A v, A normalized) const {
    return scale_ * ((kCentered ? v - tangent_mean_ : v) - normalized * projection_);
  }

 private:
  A center_, scale_, shift_, tangent_mean_, projection_;
};

}  // namespace jaxkern
