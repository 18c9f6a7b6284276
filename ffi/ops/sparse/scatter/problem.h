// The scatter-reduce behind the segment ops and `aggregate`. Entry j pairs the segment ids[j] with
// the row rows[j], and has the term weights[j] * values[row].
//
//   Reduce   totals[segment] = the sum, max or min of its entries' terms
//   Gather   out[j] = cotangents[segment]
//   Dots     out[j] = cotangents[segment] . values[row]
//
// Derivatives of a max or min count only the entries that attained it.
#pragma once

#include <limits>

#include "common/batch.h"

namespace jaxkern::sparse {

constexpr int kDropped = -1;  // Stands for every id out of range.

// Unsorted entries are summed in private tables if each thread's totals fit this. Three blocks then
// still fit a multiprocessor.
constexpr int64_t kTableBytes = 512;

enum class Reduction { kSum, kMax, kMin };

template <class A>
struct Sum {
  JAXKERN_INLINE A identity() const { return 0; }
  JAXKERN_INLINE A operator()(A a, A b) const {
    if constexpr (std::is_integral_v<A>) return uint32_t(a) + uint32_t(b);
    return a + b;
  }
};

// NaN propagates, as it does in XLA.
template <class A>
struct Extremum {
  bool is_min;

  JAXKERN_INLINE A identity() const {
    using Limits = std::numeric_limits<A>;
    if (Limits::has_infinity) return is_min ? Limits::infinity() : -Limits::infinity();
    return is_min ? Limits::max() : Limits::lowest();
  }
  JAXKERN_INLINE A operator()(A a, A b) const {
    return (b != b) | (is_min ? b < a : b > a) ? b : a;
  }
};

// Selects the entries that attained a maximum or minimum: those for which weights[j] * inputs, once
// rounded, equals the extremum. Inputs are indexed by row, and extrema by segment. A graph's
// gradient runs along the reversed edges, where it is the other way round.
template <class T>
struct ArgmaxMask {
  Items<const T> inputs, extrema;
  Items<const Accum<T>> weights;
  bool is_reversed;

  JAXKERN_INLINE explicit operator bool() const { return bool(extrema); }

  JAXKERN_INLINE static bool is_selected(Accum<T> weight, Accum<T> input, Accum<T> extremum) {
    return widen(narrow<T>(weighted(weight, input))) == extremum;
  }
};

template <class T>
struct Entries {
  Batch batch;
  int count, segments, row_count, width;
  Items<const int32_t> ids, rows;  // Without rows, entry j has row j. One out of range is skipped.
  Items<const T> values;           // Ones, if absent.
  Items<const Accum<T>> weights;
  ArgmaxMask<T> mask;

  JAXKERN_INLINE int checked(int id) const {
    return unsigned(id) < unsigned(segments) ? id : kDropped;
  }
};

template <class T>
JAXKERN_INLINE T* or_null(const Items<T>& items, Position at) {
  return items ? items[at] : nullptr;
}

// Their type is chosen at run time, so that partial totals can finish in any.
template <class A>
struct Totals {
  enum Storage { kAccum, kFloat16, kBFloat16 };

  void* data;  // [batch, segments, width]
  Storage storage;
  Items<const int32_t> divisors;  // For a mean, a count for each segment.
  A empty;

  JAXKERN_INLINE A divisor(Position at, int id) const {
    return divisors && divisors[at][id] > 1 ? divisors[at][id] : 1;
  }

  // Calls use(pointer) with the element's address in its own type.
  // Totals of 16-bit values are Accum, or of the values' type.
  template <class Value = A, class Use>
  JAXKERN_INLINE void at(int64_t element, Use use) const {
    if constexpr (std::is_same_v<A, float> && !std::is_same_v<Value, BFloat16>) {
      if (storage == kFloat16) return use(static_cast<Float16*>(data) + element);
    }
    if constexpr (std::is_same_v<A, float> && !std::is_same_v<Value, Float16>) {
      if (storage == kBFloat16) return use(static_cast<BFloat16*>(data) + element);
    }
    use(static_cast<A*>(data) + element);
  }

  JAXKERN_INLINE void put(int64_t element, A value) const {
    at(element, [=](auto* to) { *to = narrow<std::remove_pointer_t<decltype(to)>>(value); });
  }
};

template <class T>
struct Reduce : Entries<T> {
  Reduction reduction;
  bool is_sorted, is_deterministic;
  Totals<Accum<T>> totals;

  // Calls body.operator()<kMasked>(combine).
  template <class Body>
  auto dispatch(Body body) const {
    if constexpr (!std::is_integral_v<T>) {
      if (this->mask) return body.template operator()<true>(Sum<Accum<T>>{});
    }
    if (reduction == Reduction::kSum) return body.template operator()<false>(Sum<Accum<T>>{});
    return body.template operator()<false>(Extremum<Accum<T>>{reduction == Reduction::kMin});
  }
};

template <class T>
struct Gather : Entries<T> {
  Items<const T> cotangents;
  Items<T> out;
};

template <class T>
struct Dots : Entries<T> {
  Items<const T> cotangents;
  Items<Accum<T>> out;
};

}  // namespace jaxkern::sparse
