// From a call to a checked TopK or TopKDerivative, for both platforms.
#pragma once

#include "ops/sampling/top_k/problem.h"
#include "xla/call.h"

namespace jaxkern::sampling {

// Calls `body(problem)`.
template <class Body>
auto dispatch_top_k(const Call& call, Body body) {
  return dispatch<Float16, BFloat16, float, int32_t>(call.dtype("x"), [&]<class T>() {
    const int n = call.size("x", -1);
    const int64_t asked = call.option<int64_t>("k");
    if (!(asked >= 1 && asked <= n)) throw std::invalid_argument("k must be from 1 to the width");
    const int k = asked;
    return body(TopK<T>{call.batch(), n, k, call.input<T>("x", {n}), call.output<T>("values", {k}),
                        call.output<int32_t>("indices", {k})});
  });
}

template <class Body>
auto dispatch_top_k_derivative(const Call& call, Pass pass, Body body) {
  return dispatch<Float16, BFloat16, float>(call.dtype("x"), [&]<class T>() {
    const int n = call.size("x", -1), k = call.size("indices", -1);
    const bool is_gather = pass == Pass::kTangent;
    return body(TopKDerivative<T>{
        call.batch(), n, k, is_gather, call.input<int32_t>("indices", {k}),
        is_gather ? call.input<T>("d_x", {n}) : call.input<T>("d_values", {k}),
        is_gather ? call.output<T>("d_values", {k}) : call.output<T>("d_x", {n})});
  });
}

}  // namespace jaxkern::sampling
