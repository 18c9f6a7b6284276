// Mamba's selective scan. For each channel and each of its states,
//
//   h[t] = exp(dt[t] * A) * h[t-1] + dt[t] * x[t] * B[t],   y[t] = sum over states of h[t] * C[t]
//
// with h[t-1] dropped where a segment starts. The value saves h before every kTileSteps-th step,
// and the gradient rebuilds one tile of it at a time, so h is never stored whole.
#pragma once

#include "common/batch.h"
#include "common/partial_sums.h"

namespace jaxkern::scan {

// The gradient keeps h for this many steps in a GPU thread's registers.
constexpr int kTileSteps = 16;

template <class T>
struct ScanInputs {
  Items<const T> x, dt;        // [steps, channels]
  Parameter<T> A;              // [channels, states]
  Items<const T> B, C;         // [steps, states]
  Items<const float> initial;  // [channels, states]
};

template <class T>
struct SelectiveScan {
  Batch batch;
  int steps, channels, states, tiles;
  ScanInputs<T> in, tangent;
  Items<const int32_t> segment_ids;
  Items<T> y;          // or its tangent
  Items<float> state;  // or its tangent
  Items<float> save;   // [tiles, states, channels]
  Items<const float> saved;

  struct {
    Items<const T> y;
    Items<const float> state;
  } cotangent;

  struct {
    Items<T> x, dt;
    PartialSums<float> A, B, C;
    Items<float> initial;
  } gradient;

  JAXKERN_INLINE bool starts_segment(Position at, int t) const {
    return segment_ids && t > 0 && t < steps && segment_ids[at][t] != segment_ids[at][t - 1];
  }

  // A = -inf is a decay of 0. A finite stand-in gives the same, and no NaN from inf * 0.
  JAXKERN_INLINE float rate(int64_t group, int64_t index) const {
    const float rate = in.A.at(group, index);
    return rate < -1e30f ? -1e30f : rate;
  }
};

}  // namespace jaxkern::scan
