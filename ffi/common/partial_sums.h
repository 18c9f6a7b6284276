// Deterministic sums across tasks or blocks, with no atomics: each writes its own partial sum, and
// a second step adds those in a fixed order.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

template <class T>
struct PartialSums {
  using A = Accum<T>;

  A* parts;  // [groups, count, width]
  T* total;  // [groups, width], or null if the sum is not wanted
  int64_t groups, count, width;
  int64_t gap = 0;  // After each group's total, where those are parts of longer rows.

  JAXKERN_INLINE explicit operator bool() const { return total != nullptr; }
  int64_t scratch() const { return total ? groups * count * width : 0; }
  JAXKERN_INLINE T* total_of(int64_t group) const { return total + group * (width + gap); }
  JAXKERN_INLINE A* part(int64_t index) const { return parts + index * width; }
};

}  // namespace jaxkern
