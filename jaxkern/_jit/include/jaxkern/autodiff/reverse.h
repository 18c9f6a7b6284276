// What a derived gradient needs besides: a stack, and the reverse of barriers, shuffles and loads.
#pragma once

#include <jaxkern/autodiff/stack.h>
#include <jaxkern/autodiff/sums.h>
#include <jaxkern/autodiff/values.h>

namespace jaxkern::autodiff {

// A barrier that, in the original kernel, this thread reaches only if it `arrives`. A thread that
// lets the others pass one must have ended, or it would have met them at another.
__forceinline__ void attend(bool arrives, bool& has_ended, int* failed) {
  has_ended |= __syncthreads_or(arrives) && !arrives;
  if (arrives && has_ended && is_first_failure(failed)) {
    printf(
        "jaxkern: a gradient is NaN, since a block's threads wait at different barriers; have all "
        "reach the same one, or add def_vjp\n");
  }
}

// The sum of `derivative` over the lanes that read from this one.
template <Shuffle kMode, bool kIsConstant, class Real>
__forceinline__ Real transposed_shuffle(Real derivative, u32 b, u32 c, u32 mask) {
  const int own = lane(), found = source_lane<kMode>(own, b, c), source = found < 0 ? own : found;
  const u32 absent = threads() % 32 && thread() / 32 == threads() / 32 ? ~0u << threads() % 32 : 0;
  const u32 present = mask & ~absent, pattern = (b & 31) << 16 | (c & 0xffff);
  if (kIsConstant || __all_sync(mask, pattern == __shfl_sync(mask, pattern, __ffs(present) - 1))) {
    if (kMode != Shuffle::kIdx) {
      const int by = b & 31;
      const int reader = kMode == Shuffle::kUp     ? own + by
                         : kMode == Shuffle::kDown ? own - by
                                                   : own ^ by;
      const bool is_read = by && reader >= 0 && reader < 32 && present >> reader & 1 &&
                           source_lane<kMode>(reader, b, c) == own;
      const Real received = __shfl_sync(mask, derivative, is_read ? reader : own);
      return (is_read ? received : 0) + (source == own ? derivative : 0);
    }
    if (present == kAllLanes && (c & 31) == 31) {
      for (int bit = 16; bit; bit /= 2) {
        if (!(c >> 8 & bit)) derivative += __shfl_xor_sync(mask, derivative, bit);
      }
      return source == own ? derivative : 0;
    }
  }
  Real sum = 0;
  for (u32 rest = present; rest; rest &= rest - 1) {
    const Real received = __shfl_sync(mask, derivative, __ffs(rest) - 1);
    if (__shfl_sync(mask, source, __ffs(rest) - 1) == own) sum += received;
  }
  return sum;
}

// What a store is about to overwrite. Threads that all store one value there do no harm.
template <class T>
#ifndef __CUDACC_RTC__
JAXKERN_UNCHECKED
#endif
    __forceinline__ T peek(const T& element) {
  return element;
}

template <class D>
__forceinline__ void clear(D* array, u32 count) {
  for (u32 i = thread(); i < count; i += threads()) array[i] = 0;
}

template <class D>
__forceinline__ void add_array(D* totals, const D* terms, u32 count) {
  for (u32 i = thread(); i < count; i += threads()) add_atomically(totals[i], terms[i]);
}

template <class D>
__forceinline__ D take(D& derivative) {
  const D taken = derivative;
  derivative = 0;
  return taken;
}

// Several threads may have stored the same value there, and only one must get its derivative.
template <class D>
__forceinline__ D take_atomically(D& derivative) {
  return from_bits<D>(atomicExch((decltype(to_bits(D()))*)&derivative, 0));
}

// Whether the whole warp is at this line, with equal keys.
template <class... Key>
__forceinline__ bool is_same_in_warp([[maybe_unused]] int line, Key... keys) {
#ifdef __CUDACC_RTC__
  if (__activemask() != kAllLanes) return false;
#else
  if (__activemask("", line) != kAllLanes) return false;
#endif
  return !sizeof...(keys) ||
         __all_sync(kAllLanes, ((keys == __shfl_sync(kAllLanes, keys, 0)) & ... & true));
}

// take_atomically for a cotangent that stays as it is. `taken` has a bit for each element, so a
// warp whose elements are consecutive needs two atomics at most.
template <class D>
__forceinline__ D take_once(const D* cotangent, const D& element, u32* taken, int line) {
  const D value = element;
  const u64 index = &element - cotangent, first = index - lane();
  u32 before = 0;
  if (is_same_in_warp(line, first)) {
    const u32 upper = kAllLanes << first % 32;
    const u32 bits = lane() == 0 ? upper : lane() == 31 ? ~upper : 0;
    if (bits) before = atomicOr(taken + index / 32, bits);
    before = __shfl_sync(kAllLanes, before, index / 32 == first / 32 ? 0 : 31);
  } else {
    before = atomicOr(taken + index / 32, 1u << index % 32);
  }
  return before >> index % 32 & 1 ? 0 : value;
}

// Adds each term at its offset. If all lanes have the same offsets, they first trade halves of
// their terms, until each has the whole sum of one. That takes about one shuffle for each term.
template <int kGranule, class Offset, class Real, int kCount, class Sum, class D>
__forceinline__ void add_across_warp(Sum& sum, D* derivatives, const Offset (&offsets)[kCount],
                                     const Real (&terms)[kCount], bool is_same) {
  if (!is_same) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum(shadow<kGranule>(derivatives, offsets[i]), terms[i]);
    return;
  }
  constexpr int kPadded = kCount > 16  ? 32
                          : kCount > 8 ? 16
                          : kCount > 4 ? 8
                          : kCount > 2 ? 4
                                       : kCount;
  Offset places[kPadded];
  Real sums[kPadded];
#pragma unroll
  for (int i = 0; i < kPadded; ++i) {
    places[i] = offsets[i < kCount ? i : 0];
    sums[i] = i < kCount ? terms[i] : 0;
  }
#pragma unroll
  for (int step = 0; step < 5; ++step) {
    const int bit = 16 >> step, half = kPadded / 2 >> step;
    const bool is_upper = lane() & bit;
    if (half == 0) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], bit);
#pragma unroll
    for (int i = 0; i < kPadded / 2; ++i) {
      if (i >= half) continue;
      const Real sent = is_upper ? sums[i] : sums[i + half];
      sums[i] = (is_upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(kAllLanes, sent, bit);
      places[i] = is_upper ? places[i + half] : places[i];
    }
  }
  if (lane() % (32 / kPadded) == 0) sum(shadow<kGranule>(derivatives, places[0]), sums[0]);
}

}  // namespace jaxkern::autodiff
