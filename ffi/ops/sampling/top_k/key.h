// An element and its index as one sortable integer. Larger keys come first in a ranking, and no two
// of a row are equal. Floats are in their total order: -NaN < -inf < -0 < 0 < inf < NaN.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

using Key = uint64_t;
constexpr Key kNoKey = 0;  // Below every element's key.

// The keys that one block can sort. With the radix select's bins, they fit 48 KiB.
constexpr int kMaxBlockSort = 4096;

template <class T>
JAXKERN_INLINE uint32_t ordered_bits(T value) {
  constexpr uint32_t kSign = 1u << 31;
  if constexpr (std::is_same_v<T, int32_t>) {
    return uint32_t(value) ^ kSign;
  } else if constexpr (sizeof(T) == 2) {
    return ordered_bits(bit_cast<float>(uint32_t{value.bits} << 16));
  } else {
    const int32_t bits = bit_cast<int32_t>(value);
    return uint32_t(bits) ^ (uint32_t(bits >> 31) | kSign);
  }
}

template <class T>
JAXKERN_INLINE Key key_of(T value, int index) {
  return Key{ordered_bits(value)} << 32 | ~uint32_t(index);
}

// The keys that one round selects are the next round's inputs.
JAXKERN_INLINE Key key_of(Key key, int) { return key; }

JAXKERN_INLINE int index_of(Key key) { return ~uint32_t(key); }

JAXKERN_INLINE float float_of(Key key) {
  const uint32_t order = key >> 32;
  return bit_cast<float>(order >> 31 ? order << 1 >> 1 : ~order);
}

JAXKERN_INLINE Key max_key(Key a, Key b) { return a > b ? a : b; }

}  // namespace jaxkern
