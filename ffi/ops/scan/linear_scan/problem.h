// h[t] = a[t] * h[t-1] + b[t], for each channel. Both derivatives are the same scan again:
//
//   tangent    d_h[t] = a[t] * d_h[t-1] + (d_a[t] * h[t-1] + d_b[t])
//   gradient   d_b[t] = a[t+1] * d_b[t+1] + d_h[t],   d_a[t] = d_b[t] * h[t-1]
//
// The decay is `a`, one for each step, or `decay`, constant in time. A decay of 0 is a reset: it
// discards the state even if that is not finite.
#pragma once

#include "common/batch.h"

namespace jaxkern::scan {

template <class A>
JAXKERN_INLINE bool is_finite(A x) {
  return x * A(0) == A(0);
}

// h[t-1] as the derivatives in a[t] use it.
template <class A>
JAXKERN_INLINE A state_before(A decay, A h) {
  return decay == A(0) && !is_finite(h) ? A(0) : h;
}

template <class T>
struct LinearScan {
  using A = Accum<T>;

  Batch batch;
  int steps, channels;
  bool reverse;
  Items<const T> a;
  Items<const A> decay, initial;
  Items<const T> source;  // b, d_b or d_h
  Items<const T> h;       // for the derivatives
  Items<T> out;           // h, d_h or d_b

  struct {
    Items<const T> a;
    Items<const A> decay, initial;
  } tangent;

  struct {
    Items<T> a;
    Items<A> decay, initial;
  } gradient;

  // Where step t of the recurrence is in an item's [steps, channels].
  JAXKERN_INLINE int64_t offset(int t) const {
    return int64_t{reverse ? steps - 1 - t : t} * channels;
  }
};

}  // namespace jaxkern::scan
