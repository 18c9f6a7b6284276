// Sums across tasks or blocks without atomics, so that results repeat: each writes its own part,
// and a second step adds the parts in a fixed order.
#pragma once

#include "support/numeric.h"

namespace jaxkern {

template <class A>
struct PartialSums {
  A* parts;  // [groups, count, width]
  A* total;  // [groups, width], or null if the sum is not wanted
  int64_t groups, count, width;

  JAXKERN_INLINE explicit operator bool() const { return total != nullptr; }
  JAXKERN_INLINE A* part(int64_t index) const { return parts + index * width; }
};

}  // namespace jaxkern
