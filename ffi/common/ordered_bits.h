// Numbers as unsigned integers in the same order: -NaN < -inf < -0 < 0 < inf < NaN.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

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

JAXKERN_INLINE float from_ordered_bits(uint32_t order) {
  return bit_cast<float>(order >> 31 ? order << 1 >> 1 : ~order);
}

}  // namespace jaxkern
