// The index of each point's nearest centroid. The lower index wins a tie, and NaN never wins.
//
// Narrow points are compared by their differences. Wide ones take the largest of
// (point - center) . centroid + bias, where Python has centred the centroids and found the biases.
// It also pads them to whole tiles, with ones that cannot win.
#pragma once

#include "common/batch.h"

namespace jaxkern::cluster {

constexpr int kMaxNarrowWidth = 8;  // Up to here, a thread holds several points in registers.
constexpr int kCentroidRun = 8;     // Narrow centroids come in multiples of this.

// The centroids are [count, kWidth], with zeros past the points' width.
template <class T, int kWidth>
struct NearestNarrow {
  Batch batch;
  int points, width, count;
  Items<const T> x;
  Items<const Accum<T>> centroids;
  Items<int32_t> labels;
};

}  // namespace jaxkern::cluster
