// The activations of an expert. A gated one is f(first half) * second half.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

enum class Activation { kNone, kSwiglu, kGeglu, kGelu, kRelu, kRelu2 };

JAXKERN_INLINE bool is_gated(Activation activation) {
  return activation == Activation::kSwiglu || activation == Activation::kGeglu;
}

struct ValueAndSlope {
  float value, slope;
};

// Calls body(f), where f(x) gives the function's value and slope. The choice is made outside the
// body's loops.
template <class Body>
JAXKERN_INLINE void with_activation(Activation activation, Body body) {
  if (activation == Activation::kSwiglu) {
    body([](float x) {
      const float s = sigmoid(x);
      return ValueAndSlope{x * s, s + x * s * (1 - s)};
    });
  } else if (activation == Activation::kGeglu || activation == Activation::kGelu) {
    body([](float x) {  // The tanh approximation, with (1 + tanh(u)) / 2 = sigmoid(2 u).
      constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
      const float s = sigmoid(x * (kLinear + kCubic * x * x));
      return ValueAndSlope{x * s, s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x)};
    });
  } else {
    body([is_squared = activation == Activation::kRelu2](float x) {
      const float positive = x < 0 ? 0 : x;  // Unlike fmaxf, this keeps a NaN.
      return is_squared ? ValueAndSlope{positive * positive, 2 * positive}
                        : ValueAndSlope{positive, x > 0 ? 1.f : 0.f};
    });
  }
}

}  // namespace jaxkern
