// The activations of an expert. A gated one is f(first half) * second half.
#pragma once

#include "common/numeric.h"

namespace jaxkern::experts {

enum class Activation { kNone, kSwiglu, kGeglu, kGelu, kRelu, kRelu2 };

JAXKERN_INLINE constexpr bool is_gated(Activation activation) {
  return activation == Activation::kSwiglu || activation == Activation::kGeglu;
}

struct ValueAndSlope {
  float value, slope;
};

template <Activation kActivation>
JAXKERN_INLINE ValueAndSlope activate(float x) {
  using enum Activation;
  if constexpr (kActivation == kSwiglu) {
    const float s = sigmoid(x);
    return {x * s, s + x * s * (1 - s)};
  } else if constexpr (kActivation == kGeglu || kActivation == kGelu) {
    // The tanh approximation, with (1 + tanh(u)) / 2 = sigmoid(2 u).
    constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
    const float s = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * s, s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x)};
  } else {
    const float positive = x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
    if (kActivation == kRelu2) return {positive * positive, 2 * positive};
    return {positive, x > 0 ? 1.f : 0.f};
  }
}

}  // namespace jaxkern::experts
