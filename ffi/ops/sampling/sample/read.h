// From a call to a checked Sample, for both platforms.
#pragma once

#include "ops/sampling/sample/problem.h"
#include "xla/call.h"

namespace jaxkern::sampling {

// Calls `body(problem)`.
template <class Body>
auto dispatch_sample(const Call& call, Body body) {
  return dispatch<Float16, BFloat16, float>(call.dtype("logits"), [&]<class T>() {
    const int n = call.size("logits", -1);
    return body(Sample<T>{
        call.batch(), n, call.input<T>("logits", {n}), call.input<int32_t>("seed", {2}),
        call.input<int32_t>("top_k", {}, kOptional), call.input<float>("inverse_temperature", {}),
        call.input<float>("top_p", {}, kOptional), call.input<float>("min_p", {}, kOptional),
        call.output<int32_t>("token", {}), call.output<float>("log_prob", {}, kOptional)});
  });
}

}  // namespace jaxkern::sampling
