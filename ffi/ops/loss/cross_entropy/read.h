// From a call to a checked CrossEntropy, for both platforms.
#pragma once

#include "ops/loss/cross_entropy/problem.h"
#include "xla/call.h"

namespace jaxkern::loss {

// A derivative takes logsumexp from `new_residual`, if that is given, and else from the call.
template <class T>
CrossEntropy<T> read_cross_entropy(const Call& call, Pass pass, Items<Accum<T>> new_residual = {}) {
  using A = Accum<T>;
  CrossEntropy<T> p{};
  const int n = p.width = call.size("logits", -1);
  p.batch = call.batch();
  p.smoothing = call.option<double>("label_smoothing");
  p.z_loss = call.option<double>("z_loss");
  p.cap = call.option<double>("softcap");
  p.inverse_cap = p.cap > 0 ? 1 / call.option<double>("softcap") : 0;
  p.logits = call.input<T>("logits", {n});
  p.labels = call.input<int32_t>("labels", {});
  if (pass == Pass::kValue) {
    p.loss = call.output<A>("loss", {});
    p.new_residual = call.output<A>("logsumexp", {2}, kOptional);
    return p;
  }
  p.residual = new_residual ? Items<const A>{new_residual.data, new_residual.group_stride,
                                             new_residual.item_stride}
                            : call.input<A>("logsumexp", {2});
  if (pass == Pass::kTangent) {
    p.tangent = call.input<T>("d_logits", {n});
    p.loss = call.output<A>("d_loss", {});
  } else {
    p.cotangent = call.input<A>("d_loss", {});
    p.gradient = call.output<T>("d_logits", {n});
  }
  return p;
}

// Calls `body.operator()<kCapped>(problem)`.
template <class Body>
auto dispatch_cross_entropy(const Call& call, Pass pass, Body body) {
  return dispatch_float(call.dtype("logits"), [&]<class T>() {
    const CrossEntropy<T> p = read_cross_entropy<T>(call, pass);
    return p.cap > 0 ? body.template operator()<true>(p) : body.template operator()<false>(p);
  });
}

// A chunk of linear_cross_entropy's logits gets its value and a derivative in one call. Calls
// `body.operator()<kCapped>(value, derivative)`.
template <class Body>
auto dispatch_chunk(const Call& call, Pass pass, Body body) {
  return dispatch_cross_entropy(call, Pass::kValue,
                                [&]<bool kCapped, class T>(const CrossEntropy<T>& value) {
                                  return body.template operator()<kCapped>(
                                      value, read_cross_entropy<T>(call, pass, value.new_residual));
                                });
}

}  // namespace jaxkern::loss
