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

namespace jaxkern::norm {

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

// A row's moments are taken of c = (x - center) * factor. `center` is near the mean. Subtracting it
// first, and the remaining offset afterwards, keeps a row accurate that has a small spread far from
// 0. `factor` is 1, unless the squares of x would overflow or underflow.
template <class A>
struct Frame {
  A center = 0, factor = 1;

  JAXKERN_INLINE A operator()(A x) const { return (x - center) * factor; }
};

// Means over a row of c, c^2, v and c * v.
template <class A>
struct Moments {
  A offset, square, tangent, product;

  // Whether the sums stayed in range. Those of a row with a NaN did not.
  JAXKERN_INLINE bool are_in_range(A eps) const {
    using Limits = std::numeric_limits<A>;
    return square + eps >= Limits::min() / Limits::epsilon() &&
           square + std::fabs(product) <= Limits::max();
  }
};

// A frame in which a row's values are at most about 1. They lie from `low` to `high`, and
// `mean(frame)` is their mean in another frame. Every thread of a row calls `mean`.
template <bool kCentered, class A, class Mean>
JAXKERN_INLINE Frame<A> fitted_frame(A low, A high, A eps, Mean mean) {
  using Limits = std::numeric_limits<A>;
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  const bool has_center = kCentered && high - low <= Limits::max();
  const A reach = has_center ? high - low : std::fmax(high, -low);
  const A size =
      std::fmin(std::fmax(std::fmax(reach, std::sqrt(eps)), Limits::min()), 1 / Limits::min());
  // A power of two, so that scaling rounds nothing.
  const A unit = bit_cast<A>(bit_cast<Bits>(size) & bit_cast<Bits>(Limits::infinity()));
  Frame<A> frame = {has_center ? low : 0, 1 / unit};
  if constexpr (kCentered) {
    const A offset = mean(frame) * unit;
    frame.center += has_center ? offset : 0;
  }
  return frame;
}

// The frame's factor becomes part of the scale, unless `kKeepsFactor`. The product may be
// subnormal, which is a number on a GPU, but 0 on XLA's CPU threads.
template <class A, bool kCentered, bool kKeepsFactor = false>
class RowNorm {
 public:
  JAXKERN_INLINE RowNorm(Frame<A> frame, Moments<A> means, A eps) : frame_(frame) {
    const A offset = kCentered ? means.offset : 0;
    const A variance = means.square - offset * offset;
    scale_ = inverse_sqrt((variance < 0 ? 0 : variance) + eps * frame.factor * frame.factor);
    shift_ = -offset * scale_;
    tangent_mean_ = kCentered ? means.tangent : 0;
    projection_ = (means.product - offset * tangent_mean_) * scale_;
    if (!kKeepsFactor) scale_ *= frame_.factor;
  }

  JAXKERN_INLINE A normalized(A x) const {
    return kCentered ? with_factor(x - frame_.center) * scale_ + shift_ : with_factor(x) * scale_;
  }

  JAXKERN_INLINE A project(A v, A normalized) const {
    return with_factor(scale_ * ((kCentered ? v - tangent_mean_ : v) - normalized * projection_));
  }

 private:
  JAXKERN_INLINE A with_factor(A x) const { return kKeepsFactor ? x * frame_.factor : x; }

  Frame<A> frame_;
  A scale_, shift_, tangent_mean_, projection_;
};

}  // namespace jaxkern::norm
