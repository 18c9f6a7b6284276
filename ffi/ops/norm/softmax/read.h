// From a call to a checked Softmax, for both platforms.
#pragma once

#include "ops/norm/softmax/problem.h"
#include "xla/call.h"

namespace jaxkern::norm {

template <class T>
Softmax<T> read_softmax(const Call& call, Pass pass) {
  const int n = call.size("x", -1);
  Softmax<T> p = {call.batch(), n, call.input<T>("x", {n}), {}, {}};
  if (pass != Pass::kValue) p.tangent = call.input<T>(pass == Pass::kTangent ? "d_x" : "d_y", {n});
  p.out = call.output<T>(pass == Pass::kValue ? "y" : pass == Pass::kTangent ? "d_y" : "d_x", {n});
  return p;
}

}  // namespace jaxkern::norm
