// Softmax cross-entropy of one row of logits. With z the logits after the soft cap,
//
//   loss = L - (1 - smoothing) * z[label] - smoothing * mean(z) + z_loss * L^2,   L = logsumexp(z)
//
// The value saves L in two parts, the row's maximum and log(sum(exp(z - maximum))). Their sum would
// lose the probabilities' low bits when logits are large. Each derivative then takes one pass.
#pragma once

#include <limits>

#include "common/batch.h"

namespace jaxkern::loss {

// Python maps the caller's ignore_index to this label.
constexpr int32_t kIgnoredLabel = -1;

template <class T>
struct CrossEntropy {
  using A = Accum<T>;

  Batch batch;
  int width;
  A smoothing, z_loss, cap, inverse_cap;
  Items<const T> logits;
  Items<const int32_t> labels;
  Items<A> loss;          // or its tangent
  Items<A> new_residual;  // [row_max, log_sum]
  Items<const A> residual;
  Items<const T> tangent;
  Items<const A> cotangent;
  Items<T> gradient;

  JAXKERN_INLINE bool is_class(int32_t label) const { return label >= 0 && label < width; }

  // The loss, and every derivative, of a row whose label is not a class.
  JAXKERN_INLINE static A invalid_result(int32_t label) {
    return label == kIgnoredLabel ? 0 : std::numeric_limits<A>::quiet_NaN();
  }

  template <bool kCapped>
  JAXKERN_INLINE A capped(A logit) const {
    return kCapped ? capped_logit(logit, cap, inverse_cap) : logit;
  }

  // Subtracted from z before averaging it, so that an offset common to the row cancels first.
  JAXKERN_INLINE static A pivot(A target) { return std::isinf(target) ? 0 : target; }

  // `sum` is that of exp(z - row_max), and `shifted_sum` that of z - pivot(target).
  JAXKERN_INLINE void finish(Position at, int32_t label, A target, A row_max, A sum,
                             A shifted_sum) const {
    const bool is_valid = is_class(label);
    const A log_sum = std::log(sum);
    // A term with weight 0 is left out, since it may be infinite.
    A result = log_sum;
    if (smoothing < 1) result += (1 - smoothing) * (row_max - target);
    if (smoothing > 0) result += smoothing * (row_max - pivot(target) - shifted_sum / width);
    if (z_loss != 0) result += z_loss * (row_max + log_sum) * (row_max + log_sum);
    *loss[at] = is_valid ? result : invalid_result(label);
    if (new_residual) {
      new_residual[at][0] = is_valid ? row_max : 0;
      new_residual[at][1] = is_valid ? log_sum : 0;
    }
  }
};

// `factor` times d loss / d logit, along a row whose label is a class.
template <class T, bool kCapped>
class LossGradient {
  using A = Accum<T>;

 public:
  JAXKERN_INLINE LossGradient(const CrossEntropy<T>& p, Position at, A factor)
      : LossGradient(p, *p.labels[at], p.residual[at][0], p.residual[at][1], factor) {}

  JAXKERN_INLINE LossGradient(const CrossEntropy<T>& p, int32_t label, A row_max, A log_sum,
                              A factor)
      : label_(label), row_max_(row_max), cap_(p.cap), inverse_cap_(p.inverse_cap) {
    scale_ = factor * std::exp(-log_sum) * (1 + 2 * p.z_loss * (row_max_ + log_sum));
    off_label_ = factor * p.smoothing / p.width;
    on_label_ = off_label_ + factor * (1 - p.smoothing);
  }

  JAXKERN_INLINE A operator()(int column, A logit) const {
    return against(column == label_ ? on_label_ : off_label_, logit);
  }
  JAXKERN_INLINE A off_label(A logit) const { return against(off_label_, logit); }

 private:
  JAXKERN_INLINE A against(A target, A logit) const {
    if constexpr (kCapped) {
      const A t = fast_tanh(logit * inverse_cap_);
      return (fast_exp(cap_ * t - row_max_) * scale_ - target) * (1 - t * t);
    } else {
      return fast_exp(logit - row_max_) * scale_ - target;
    }
  }

  int32_t label_;
  A row_max_, cap_, inverse_cap_, scale_, off_label_, on_label_;
};

}  // namespace jaxkern::loss
