// One step of problem.h from a given state, as in decoding. It may normalise q and k first.
#pragma once

#include "ops/scan/linear_attention/problem.h"

namespace jaxkern::scan {

template <class T>
struct OneStep {
  LinearAttentionSizes sizes;
  float scale;
  LinearAttentionInputs<T> in;
  Items<T> out;
  Items<float> state;  // It may be `in.initial`.
};

}  // namespace jaxkern::scan
