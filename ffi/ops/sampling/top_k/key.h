// An element and its index as one sortable integer. Larger keys come first in a ranking, and no two
// of a row are equal. Floats are in their total order: -NaN < -inf < -0 < 0 < inf < NaN.
#pragma once

#include "common/ordered_bits.h"

namespace jaxkern::sampling {

using Key = uint64_t;
constexpr Key kNoKey = 0;  // Below every element's key.

// The keys that one block can sort. With the radix select's bins, they fit 48 KiB.
constexpr int kMaxBlockSort = 4096;

template <class T>
JAXKERN_INLINE Key key_of(T value, int index) {
  return Key{ordered_bits(value)} << 32 | ~uint32_t(index);
}

// The keys that one round selects are the next round's inputs.
JAXKERN_INLINE Key key_of(Key key, int) { return key; }

JAXKERN_INLINE int index_of(Key key) { return ~uint32_t(key); }

JAXKERN_INLINE float float_of(Key key) { return from_ordered_bits(key >> 32); }

JAXKERN_INLINE Key max_key(Key a, Key b) { return a > b ? a : b; }

}  // namespace jaxkern::sampling
