// What the lanes of a warp do together.
#pragma once

#include <jaxkern/emulator/block.h>

namespace jaxkern {

inline int lane() { return thread_rank() % warpSize; }

template <class T>
struct Meeting {
  abi::Lanes lanes;

  Meeting(unsigned mask, T value, abi::Site site) {
    static_assert(sizeof(T) <= 8, "jaxkern: lanes exchange 8 bytes at most");
    unsigned long long bits = 0;
    memcpy(&bits, (const void*)&value, sizeof(T));
    lanes = waiting([&](int thread) { return block->sync_warp(site, thread, mask, bits); });
    turns.leave_meeting(lanes.present);
  }

  // A lane that did not come has no defined value.
  T operator[](int other) const {
    const unsigned long long bits = lanes.present >> other & 1 ? lanes.values[other] : ~0ull;
    T value;
    memcpy((void*)&value, &bits, sizeof(T));
    return value;
  }

  template <class Holds>
  unsigned those(Holds holds) const {
    unsigned found = 0;
    for (int other = 0; other < warpSize; ++other)
      found |= unsigned(holds((*this)[other])) << other;
    return found & lanes.present;
  }

  template <class Combine>
  T fold(Combine combine) const {
    T result = (*this)[__builtin_ctz(lanes.present)];
    for (unsigned rest = lanes.present; rest &= rest - 1;) {
      result = combine(result, (*this)[__builtin_ctz(rest)]);
    }
    return result;
  }
};

// A lane whose source is outside its own group of `width` keeps its value.
template <class T>
T shuffle(unsigned mask, T value, int source, int width, abi::Site site) {
  const int first = lane() & -width;
  return Meeting(mask, value, site)[source < first || source >= first + width ? lane() : source];
}

}  // namespace jaxkern

inline void __syncwarp(unsigned mask = ~0u, JAXKERN_SITE) {
  jaxkern::Meeting(mask, 0, {file, line});
}
inline unsigned __activemask(JAXKERN_SITE) {
  return jaxkern::Meeting(0, 0, {file, line}).lanes.present;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, JAXKERN_SITE) {
  source = (jaxkern::lane() & -width) + (source & (width - 1));
  return jaxkern::shuffle(mask, value, source, width, {file, line});
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = warpSize, JAXKERN_SITE) {
  return jaxkern::shuffle(mask, value, jaxkern::lane() - by % warpSize, width, {file, line});
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = warpSize, JAXKERN_SITE) {
  return jaxkern::shuffle(mask, value, jaxkern::lane() + by % warpSize, width, {file, line});
}
// This one may read from earlier groups too.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize, JAXKERN_SITE) {
  const int own = jaxkern::lane(), source = own ^ (bits & (warpSize - 1));
  return jaxkern::Meeting(mask, value,
                          {file, line})[source < (own & -width) + width ? source : own];
}

inline unsigned __ballot_sync(unsigned mask, int vote, JAXKERN_SITE) {
  return jaxkern::Meeting(mask, vote, {file, line}).those([](int cast) { return cast != 0; });
}
inline int __any_sync(unsigned mask, int vote, JAXKERN_SITE) {
  return __ballot_sync(mask, vote, file, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, JAXKERN_SITE) {
  return !__any_sync(mask, !vote, file, line);
}
template <class T>
unsigned __match_any_sync(unsigned mask, T value, JAXKERN_SITE) {
  return jaxkern::Meeting(mask, value, {file, line}).those([&](T other) {
    return __builtin_memcmp(&other, &value, sizeof(T)) == 0;
  });
}

#define JAXKERN_REDUCTION(name, combined)                                                       \
  template <jaxkern::Integer T>                                                                 \
  T __reduce_##name##_sync(unsigned mask, T value, JAXKERN_SITE) {                              \
    return jaxkern::Meeting(mask, value, {file, line}).fold([](T a, T b) { return combined; }); \
  }
JAXKERN_REDUCTION(add, a + b)
JAXKERN_REDUCTION(min, a < b ? a : b)
JAXKERN_REDUCTION(max, a < b ? b : a)
JAXKERN_REDUCTION(and, a& b)
JAXKERN_REDUCTION(or, a | b)
JAXKERN_REDUCTION(xor, a ^ b)
#undef JAXKERN_REDUCTION
