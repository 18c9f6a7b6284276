// From a call to a checked problem, for both platforms.
#pragma once

#include "ops/cluster/nearest_centroid/problem.h"
#include "xla/call.h"

namespace jaxkern::cluster {

inline int checked_centroid_count(const Call& call, int multiple) {
  const int k = call.size("centroids", -2);
  if (k % multiple) throw std::invalid_argument("the centroids are not padded to whole tiles");
  return k;
}

// Calls `body(problem)`.
template <class Body>
auto dispatch_narrow(const Call& call, Body body) {
  return dispatch_float(call.dtype("points"), [&]<class T>() {
    const int n = call.size("points", -2), d = call.size("points", -1);
    const int k = checked_centroid_count(call, kCentroidRun);
    const auto read = [&]<int kWidth>() {
      if (d > kWidth) throw std::invalid_argument("points this wide need tensor cores");
      return body(NearestNarrow<T, kWidth>{call.batch(), n, d, k, call.input<T>("points", {n, d}),
                                           call.input<Accum<T>>("centroids", {k, kWidth}),
                                           call.output<int32_t>("labels", {n})});
    };
    if (d <= kMaxNarrowWidth / 2) return read.template operator()<kMaxNarrowWidth / 2>();
    return read.template operator()<kMaxNarrowWidth>();
  });
}

}  // namespace jaxkern::cluster
