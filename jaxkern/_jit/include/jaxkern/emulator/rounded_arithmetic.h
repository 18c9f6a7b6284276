// CUDA's arithmetic with a rounding mode, such as __fadd_rd.
#pragma once

#include <fenv.h>
#include <jaxkern/emulator/conversions.h>

namespace jaxkern {

// The operands and the result are volatile, so the compiler computes it while the mode is set.
template <Rounding kMode, class Compute, class... T>
auto rounded(Compute compute, T... operands) {
  if constexpr (kMode == Rounding::kNearest) {
    return compute(operands...);
  } else {
    fesetround(kMode == Rounding::kZero   ? FE_TOWARDZERO
               : kMode == Rounding::kDown ? FE_DOWNWARD
                                          : FE_UPWARD);
    const volatile auto result = [&](volatile T... held) { return compute(held...); }(operands...);
    fesetround(FE_TONEAREST);
    return +result;
  }
}

}  // namespace jaxkern

// clang-format off
#define JAXKERN_ROUNDED(mode, kMode, T, name, formula) \
  inline T __##name##_##mode(T a, T b = 0, T c = 0) { \
    return jaxkern::rounded<jaxkern::Rounding::kMode>([](T a, T b, T c) -> T { return formula; }, a, b, c); \
  }
#define JAXKERN_ROUNDED_ARITHMETIC(T, letter) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##add, a + b) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##sub, a - b) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##mul, a * b) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##div, a / b) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##rcp, 1 / a) \
  JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, T, letter##sqrt, sqrt(a))
// clang-format on
JAXKERN_ROUNDED_ARITHMETIC(float, f)
JAXKERN_ROUNDED_ARITHMETIC(double, d)
JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, float, fmaf, fmaf(a, b, c))
JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, float, fmaf_ieee, fmaf(a, b, c))
JAXKERN_EACH_ROUNDING(JAXKERN_ROUNDED, double, fma, fma(a, b, c))
#undef JAXKERN_ROUNDED_ARITHMETIC
#undef JAXKERN_ROUNDED
