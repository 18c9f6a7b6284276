// How an activation reads the columns of a GEMM's result. The function itself is
// `Config::Activation`, which _ops/experts/activation.py translates from JAX.
#pragma once

#include "common/numeric.h"

namespace jaxkern::experts {

// A gated activation takes two columns: one from each half, or two neighbours.
enum class Gating { kNone, kHalves, kInterleaved };

template <class Config>
constexpr bool kHasActivation = requires { typename Config::Activation; };

struct Activated {
  float value, first_slope, second_slope;
};

// `second` is ignored unless the activation is gated.
template <class Config>
__device__ Activated activate(float first, float second) {
  Activated result;
  Config::Activation::run(nullptr, nullptr, nullptr, first, second, result.value,
                          result.first_slope, result.second_slope);
  return result;
}

}  // namespace jaxkern::experts
