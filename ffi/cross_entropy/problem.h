// Softmax cross-entropy of one row of logits. With z the logits after the soft cap,
//
//   loss = logsumexp(z) - (1 - smoothing) * z[label] - smoothing * mean(z) + z_loss *
//   logsumexp(z)^2
//
// The value saves logsumexp as a peak and a remainder: their sum would lose the probabilities'
// low bits when logits are large. Both derivatives then need one pass, over d loss / d logit.
#pragma once

#include <limits>

#include "support/batch.h"

namespace jaxkern {

// Python maps the caller's ignore_index to this label.
constexpr int32_t kIgnoredLabel = -1;

template <class T>
struct CrossEntropy {
  using A = Wide<T>;

  Batch batch;
  int width;
  A smoothing, z_loss, cap, inverse_cap;
  Items<const T> logits;
  Items<const int32_t> labels;
  Items<A> loss;  // or its tangent
  Items<A> save;  // [peak, log of the sum of exp(z - peak)]
  Items<const A> saved;
  Items<const T> tangent;
  Items<const A> cotangent;
  Items<T> gradient;

  JAXKERN_INLINE bool has_class(int32_t label) const { return label >= 0 && label < width; }

  // The loss, and every derivative, of a row whose label is no class.
  JAXKERN_INLINE static A without_class(int32_t label) {
    return label == kIgnoredLabel ? 0 : std::numeric_limits<A>::quiet_NaN();
  }

  template <bool kCapped>
  JAXKERN_INLINE A capped(A logit) const {
    return kCapped ? cap * hyperbolic_tangent(logit * inverse_cap) : logit;
  }

  // What to measure z from when averaging it, so that an offset common to the row cancels first.
  JAXKERN_INLINE static A pivot(A target) { return std::isinf(target) ? 0 : target; }

  // `sum` is that of exp(z - peak), and `spread` that of z - pivot(target).
  JAXKERN_INLINE void finish(Position at, int32_t label, A target, A peak, A sum, A spread) const {
    const bool is_scored = has_class(label);
    const A remainder = std::log(sum);
    // A term with no weight is left out, since it may be infinite.
    A result = remainder;
    if (smoothing < 1) result += (1 - smoothing) * (peak - target);
    if (smoothing > 0) result += smoothing * (peak - pivot(target) - spread / width);
    if (z_loss != 0) result += z_loss * (peak + remainder) * (peak + remainder);
    *loss[at] = is_scored ? result : without_class(label);
    if (save) {
      save[at][0] = is_scored ? peak : 0;
      save[at][1] = is_scored ? remainder : 0;
    }
  }
};

// `factor` times d loss / d logit, along a row whose label is a class.
template <class T, bool kCapped>
class LossSlope {
  using A = Wide<T>;

 public:
  JAXKERN_INLINE LossSlope(const CrossEntropy<T>& p, Position at, A factor)
      : label_(*p.labels[at]), peak_(p.saved[at][0]), cap_(p.cap), inverse_cap_(p.inverse_cap) {
    const A remainder = p.saved[at][1];
    scale_ = factor * std::exp(-remainder) * (1 + 2 * p.z_loss * (peak_ + remainder));
    off_label_ = factor * p.smoothing / p.width;
    on_label_ = off_label_ + factor * (1 - p.smoothing);
  }

  JAXKERN_INLINE A operator()(int column, A logit) const {
    const A wanted = column == label_ ? on_label_ : off_label_;
    if constexpr (kCapped) {
      const A t = hyperbolic_tangent(logit * inverse_cap_);
      return (exponential(cap_ * t - peak_) * scale_ - wanted) * (1 - t * t);
    } else {
      return exponential(logit - peak_) * scale_ - wanted;
    }
  }

 private:
  int32_t label_;
  A peak_, cap_, inverse_cap_, scale_, off_label_, on_label_;
};

}  // namespace jaxkern
