// What a derived kernel computes with: PTX's operations on untyped bits, and derivatives in memory.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern::autodiff {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;

constexpr u32 kAllLanes = ~0u;

__forceinline__ u32 thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
__forceinline__ u32 threads() { return blockDim.x * blockDim.y * blockDim.z; }
__forceinline__ u32 block_rank() {
  return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}
__forceinline__ u32 lane() { return thread() % 32; }

// Floats

template <class T>
__forceinline__ auto to_bits(T x) {
  if constexpr (sizeof(T) == 2) {
    u16 bits;
    memcpy(&bits, &x, sizeof(T));
    return bits;
  } else if constexpr (sizeof(T) == 4) {
    return __float_as_uint(x);
  } else {
    return u64(__double_as_longlong(x));
  }
}

template <class T>
__forceinline__ T from_bits(u64 bits) {
  if constexpr (sizeof(T) == 2) {
    const u16 low = bits;
    T x;
    memcpy((void*)&x, &low, sizeof(T));
    return x;
  } else if constexpr (sizeof(T) == 4) {
    return __uint_as_float(bits);
  } else {
    return __longlong_as_double(bits);
  }
}

// These are never contracted, so a recomputed value has the same bits and takes the same branches.
__forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
__forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }
__forceinline__ float multiply(float a, float b) { return __fmul_rn(a, b); }
__forceinline__ double multiply(double a, double b) { return __dmul_rn(a, b); }

// For a whole number.
template <class I, class T>
__forceinline__ I saturated(T x) {
  constexpr bool kIsSigned = I(-1) < 0;
  constexpr I kMax = ~0ull >> (64 - 8 * sizeof(I) + kIsSigned), kMin = kIsSigned ? -kMax - 1 : 0;
  return x >= T(kMax) ? kMax : x > T(kMin) ? I(x) : x != x ? 0 : kMin;
}

// By reflection, the recurrence, and the asymptotic series.
template <class T>
__forceinline__ T digamma(T given) {
  constexpr double kPi = 3.14159265358979323846;
  double x = given, sum = 0;
  if (x < 0.5) sum = -kPi * cospi(x) / sinpi(x), x = 1 - x;
  for (; x < 15; ++x) sum -= 1 / x;
  const double y = 1 / (x * x);
  const double series = 1. / 12 - y * (1. / 120 - y * (1. / 252 - y * (1. / 240 - y / 132)));
  return sum + log(x) - 0.5 / x - y * series;
}

// Integers

template <class I>
constexpr u32 kBits = 8 * sizeof(I);

template <class I>
__forceinline__ I shift_left(I x, u32 by) {
  return by < kBits<I> ? x << by : 0;
}

template <class I>
__forceinline__ I shift_right(I x, u32 by) {
  return by < kBits<I> ? x >> by : x < 0 ? -1 : 0;
}

template <class I>
__forceinline__ I high_product(I a, I b) {
  constexpr bool kIsSigned = I(-1) < 0;
  if constexpr (sizeof(I) < 8) {
    return kIsSigned ? s64(a) * b >> kBits<I> : u64(a) * b >> kBits<I>;
  } else {
    return kIsSigned ? __mul64hi(a, b) : __umul64hi(a, b);
  }
}

__forceinline__ u32 low_product24(s32 a, s32 b) { return __mul24(a, b); }
__forceinline__ u32 low_product24(u32 a, u32 b) { return __umul24(a, b); }
__forceinline__ u32 bit_reverse(u32 x) { return __brev(x); }
__forceinline__ u64 bit_reverse(u64 x) { return u64(__brev(x)) << 32 | __brev(x >> 32); }

template <class I>
__forceinline__ I extract(I x, u32 start, u32 length) {
  const u32 end = start + length < kBits<I> ? start + length : kBits<I>;
  return length ? shift_right(I(u64(x) << (kBits<I> - end)), kBits<I> - end + start) : 0;
}

template <class I>
__forceinline__ I insert(I field, I x, u32 start, u32 length) {
  const I mask = shift_left(I(shift_left(I(1), length) - 1), start);
  return (x & ~mask) | (shift_left(field, start) & mask);
}

// A selector's fourth bit asks for the byte's sign in its place.
__forceinline__ u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = __byte_perm(a, b, selectors & 0x7777);
  for (int i = 0; i < 4; ++i) {
    const u32 byte = 0xffu << 8 * i;
    if (selectors >> 4 * i & 8) result = result >> (8 * i + 7) & 1 ? result | byte : result & ~byte;
  }
  return result;
}

// Shuffles, with PTX's operands

enum class Shuffle { kUp, kDown, kBfly, kIdx };

// -1 if the lane keeps its own value.
template <Shuffle kMode>
__forceinline__ int source_lane(int own, u32 b, u32 c) {
  const int by = b & 31, segment = c >> 8 & 31, last = (own & segment) | (c & 31 & ~segment);
  if (kMode == Shuffle::kUp) return own - by >= last ? own - by : -1;
  const int source = kMode == Shuffle::kDown   ? own + by
                     : kMode == Shuffle::kBfly ? own ^ by
                                               : (own & segment) | (by & ~segment);
  return source <= last ? source : -1;
}

template <Shuffle kMode, class T>
__forceinline__ T shuffle(T x, u32 b, u32 c, u32 mask) {
  const int source = source_lane<kMode>(lane(), b, c);
  return __shfl_sync(mask, x, source < 0 ? lane() : source);
}

// Lanes may meet from different lines, but a derivative cannot follow a value between those.
__forceinline__ bool meet_at(u32 line, u32 mask) { return __reduce_max_sync(mask, line) == line; }

// Memory

template <class T, class E, class Offset>
__forceinline__ T& at(E* array, Offset bytes) {
  return *(T*)((const char*)array + bytes);
}

// Lets the compiler join the elements of a vector into one access again.
template <int kBytes, class E, class Offset>
__forceinline__ char* aligned(E* array, Offset bytes) {
  return (char*)__builtin_assume_aligned((const char*)array + bytes, kBytes);
}

// The derivative of the kGranule bytes at an offset in the array that `derivatives` is for.
template <int kGranule, class D, class Offset>
__forceinline__ D& shadow(D* derivatives, Offset bytes) {
  return at<D>(derivatives, bytes * Offset(sizeof(D) / kGranule));
}

// Derivatives. One that is 0 stays so whatever the factor, which may be from a branch not taken.

template <class Real, class Factor>
__forceinline__ void accumulate(Real& total, Real derivative, Factor factor) {
  if (derivative != 0) total += derivative * Real(factor);
}

// The derivative of a maximum or a minimum in its operand `a`. As in JAX, a tie gives each half.
template <class T>
__forceinline__ T share_of(T result, T a, T b) {
  return a != result ? 0 : a == b ? 0.5 : 1;
}

template <class D, class Real>
__forceinline__ void add_atomically(D& total, Real term) {
  if (term != 0) atomicAdd(&total, D(term));
}

// A failure makes all results NaN. The first thread to fail says why.
__forceinline__ bool is_first_failure(int* failed) { return !atomicOr(failed, 1); }

__forceinline__ void fail_on_bits(int* failed, const char* where) {
  if (is_first_failure(failed)) {
    printf(
        "jaxkern: a derivative is NaN, since %s uses the bits of a float as an integer; add "
        "def_jvp or def_vjp\n",
        where);
  }
}

__forceinline__ void fail_on_lanes(int* failed) {
  if (is_first_failure(failed)) {
    printf(
        "jaxkern: a derivative is NaN, since not all lanes in a warp operation's mask "
        "reach its line; let them, or add def_jvp or def_vjp\n");
  }
}

}  // namespace jaxkern::autodiff
