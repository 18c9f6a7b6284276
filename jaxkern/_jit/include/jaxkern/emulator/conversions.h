// CUDA's conversions with a rounding mode: to nearest, toward zero, down or up.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern {

enum class Rounding { kNearest, kZero, kDown, kUp };

// It saturates, and takes NaN to 0.
template <class I, Rounding kMode>
I to_integer(double x) {
  using enum Rounding;
  constexpr bool kIsSigned = I(-1) < 0;
  constexpr I kMax = ~0ull >> (64 - 8 * sizeof(I) + kIsSigned), kMin = kIsSigned ? -kMax - 1 : 0;
  x = kMode == kNearest ? __builtin_rint(x)
      : kMode == kZero  ? __builtin_trunc(x)
      : kMode == kDown  ? __builtin_floor(x)
                        : __builtin_ceil(x);
  return x >= double(kMax) ? kMax : x > double(kMin) ? I(x) : x != x ? 0 : kMin;
}

// The nearest float of type T, or its neighbour if that is on the wrong side of `exact`.
template <class T, class Bits, Rounding kMode>
T to_float(long double exact) {
  using enum Rounding;
  const T nearest = sizeof(T) == 8 ? T(double(exact)) : T(float(exact));
  const long double found = double(nearest);
  const bool goes_up = kMode == kUp || (kMode == kZero && exact < 0);
  if (kMode == kNearest || !(goes_up ? found < exact : found > exact)) return nearest;
  const Bits step = goes_up == (exact > 0) ? 1 : -1;
  return __builtin_bit_cast(T, Bits(__builtin_bit_cast(Bits, nearest) + step));
}

}  // namespace jaxkern

// clang-format off
#define JAXKERN_EACH_ROUNDING(X, ...) \
  X(rn, kNearest, __VA_ARGS__) X(rz, kZero, __VA_ARGS__) X(rd, kDown, __VA_ARGS__) X(ru, kUp, __VA_ARGS__)
#define JAXKERN_TO_INTEGER(mode, kMode, name, From, I) \
  inline I __##name##_##mode(From x) { return jaxkern::to_integer<I, jaxkern::Rounding::kMode>(x); }
#define JAXKERN_TO_FLOAT(mode, kMode, name, From, T, Bits) \
  inline T __##name##_##mode(From x) { return jaxkern::to_float<T, Bits, jaxkern::Rounding::kMode>(x); }
#define JAXKERN_CONVERSIONS(name, T, Bits, integer, I) \
  JAXKERN_EACH_ROUNDING(JAXKERN_TO_INTEGER, name##2##integer, T, I) \
  JAXKERN_EACH_ROUNDING(JAXKERN_TO_FLOAT, integer##2##name, I, T, Bits)
#define JAXKERN_INTEGER_CONVERSIONS(...) \
  JAXKERN_CONVERSIONS(__VA_ARGS__, int, int) \
  JAXKERN_CONVERSIONS(__VA_ARGS__, uint, unsigned) \
  JAXKERN_CONVERSIONS(__VA_ARGS__, ll, long long) \
  JAXKERN_CONVERSIONS(__VA_ARGS__, ull, unsigned long long)
// clang-format on
JAXKERN_INTEGER_CONVERSIONS(float, float, unsigned)
JAXKERN_INTEGER_CONVERSIONS(double, double, unsigned long long)
JAXKERN_EACH_ROUNDING(JAXKERN_TO_FLOAT, double2float, double, float, unsigned)
