// From a call to a checked LinearScan, for both platforms.
#pragma once

#include "ops/scan/linear_scan/problem.h"
#include "xla/call.h"

namespace jaxkern::scan {

template <class T>
LinearScan<T> read_linear_scan(const Call& call, Pass pass) {
  using A = Accum<T>;
  LinearScan<T> p{};
  const int t = p.steps = call.size("b", -2), c = p.channels = call.size("b", -1);
  p.batch = call.batch();
  p.reverse = call.option<bool>("reverse");
  p.decay = call.input<A>("decay", {c}, kOptional);
  if (!p.decay) p.a = call.input<T>("a", {t, c});
  p.initial = call.input<A>("initial", {c}, kOptional);
  if (pass == Pass::kValue) {
    p.source = call.input<T>("b", {t, c});
    p.out = call.output<T>("h", {t, c});
    return p;
  }
  p.h = call.input<T>("h", {t, c});
  if (pass == Pass::kTangent) {
    p.source = call.input<T>("d_b", {t, c}, kOptional);
    p.tangent = {call.input<T>("d_a", {t, c}, kOptional), call.input<A>("d_decay", {c}, kOptional),
                 call.input<A>("d_initial", {c}, kOptional)};
    p.out = call.output<T>("d_h", {t, c});
  } else {
    p.source = call.input<T>("d_h", {t, c});
    p.out = call.output<T>("d_b", {t, c}, kOptional);
    p.gradient = {call.output<T>("d_a", {t, c}, kOptional),
                  call.output<A>("d_decay", {c}, kOptional),
                  call.output<A>("d_initial", {c}, kOptional)};
  }
  return p;
}

// Calls `body(problem)`.
template <class Body>
auto dispatch_linear_scan(const Call& call, Pass pass, Body body) {
  return dispatch<Float16, BFloat16, float, double, Complex<float>>(
      call.dtype("b"), [&]<class T>() { return body(read_linear_scan<T>(call, pass)); });
}

}  // namespace jaxkern::scan
