// Sums across tasks or blocks without atomics, so that results repeat: each writes its own part,
// and a second step adds the parts in a fixed order.
#pragma once

#include "support/numeric.h"

namespace jaxkern {

template <class T>
struct PartialSums {
  using A = Wide<T>;

  A* parts;  // [groups, count, width]
  T* total;  // [groups, width], or null if the sum is not wanted
  int64_t groups, count, width;

  JAXKERN_INLINE explicit operator bool() const { return total != nullptr; }
  int64_t scratch() const { return total ? groups * count * width : 0; }
  JAXKERN_INLINE A* part(int64_t index) const { return parts + index * width; }
};

}  // namespace jaxkern
