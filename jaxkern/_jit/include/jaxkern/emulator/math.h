// CUDA's math library, from the C library's. The fast intrinsics are the exact functions here.
#pragma once

#include <jaxkern/math_functions.h>
#include <jaxkern/traits.h>

// As in <cmath>, only floats give a float. Any other mix of numbers gives a double.
#define JAXKERN_OVERLOADS(name)                        \
  template <jaxkern::Number... N>                      \
  auto name(N... x) {                                  \
    if constexpr ((jaxkern::kSame<N, float> && ...)) { \
      return name##f(x...);                            \
    } else {                                           \
      return name(double(x)...);                       \
    }                                                  \
  }
#ifndef JAXKERN_HOSTED  // A host function has <math.h> itself.
#define JAXKERN_UNARY(name)                 \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  JAXKERN_OVERLOADS(name)
#define JAXKERN_BINARY(name)                       \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  JAXKERN_OVERLOADS(name)
JAXKERN_UNARY_FUNCTIONS(JAXKERN_UNARY)
JAXKERN_BINARY_FUNCTIONS(JAXKERN_BINARY)

extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
JAXKERN_OVERLOADS(fma)

extern "C" double ldexp(double, int) noexcept;
extern "C" float ldexpf(float, int) noexcept;
inline float ldexp(float x, int power) { return ldexpf(x, power); }

extern "C" double scalbn(double, int) noexcept;
extern "C" float scalbnf(float, int) noexcept;
extern "C" double frexp(double, int*) noexcept;
extern "C" float frexpf(float, int*) noexcept;
extern "C" double modf(double, double*) noexcept;
extern "C" float modff(float, float*) noexcept;
extern "C" long lround(double) noexcept;
extern "C" long lroundf(float) noexcept;
extern "C" long lrintf(float) noexcept;
#endif

namespace jaxkern::special {

constexpr double kPi = 3.14159265358979323846, kSqrtPi = 1.77245385090551602730;
constexpr double kSqrt2 = 1.41421356237309504880;

inline double sinpi(double x) {
  const double whole = rint(x);
  return sin(kPi * (x - whole)) * (fmod(whole, 2) ? -1 : 1);
}

inline double erfcx(double x) {
  if (x < 10) return exp(x * x) * erfc(x);
  double fraction = x;
  for (int k = 16; k > 0; --k) fraction = x + k / (2 * fraction);
  return 1 / (kSqrtPi * fraction);
}

inline double erfinv(double y);

// Newton's method on log(erfc), which is concave, so it converges from the right.
inline double erfcinv(double y) {
  if (y > 0.5) return y < 1.5 ? erfinv(1 - y) : -erfcinv(2 - y);
  double x = sqrt(-log(y));
  for (int step = 0; step < 8 && y > 0; ++step) {
    x += (log(erfcx(x)) - x * x - log(y)) * erfcx(x) * kSqrtPi / 2;
  }
  return x;
}

inline double erfinv(double y) {
  if (fabs(y) > 0.5) return copysign(erfcinv(1 - fabs(y)), y);
  double x = y;
  for (int step = 0; step < 5; ++step) x -= (erf(x) - y) * exp(x * x) * kSqrtPi / 2;
  return x;
}

}  // namespace jaxkern::special

// CUDA's own functions. Some C libraries have one of the same name, which these do not disturb.
#define JAXKERN_EXTRA(name, formula)                        \
  inline double name(double x) {                            \
    using namespace jaxkern;                                \
    return formula;                                         \
  }                                                         \
  inline float name##f(float x) { return name(double(x)); } \
  JAXKERN_OVERLOADS(name)
JAXKERN_EXTRA(rsqrt, 1 / sqrt(x))
JAXKERN_EXTRA(rcbrt, 1 / cbrt(x))
JAXKERN_EXTRA(exp10, pow(10, x))
JAXKERN_EXTRA(sinpi, special::sinpi(x))
JAXKERN_EXTRA(cospi, special::sinpi(0.5 - fabs(remainder(x, 2))))
JAXKERN_EXTRA(erfcx, special::erfcx(x))
JAXKERN_EXTRA(erfinv, special::erfinv(x))
JAXKERN_EXTRA(erfcinv, special::erfcinv(x))
JAXKERN_EXTRA(normcdf, erfc(-x / special::kSqrt2) / 2)
JAXKERN_EXTRA(normcdfinv, -special::kSqrt2* special::erfcinv(2 * x))

#undef JAXKERN_OVERLOADS
#undef JAXKERN_UNARY
#undef JAXKERN_BINARY
#undef JAXKERN_EXTRA

// clang-format off
#ifndef JAXKERN_HOSTED
template <jaxkern::Number N> bool isnan(N x) { return x != x; }
template <jaxkern::Number N> bool isinf(N x) { return __builtin_isinf(double(x)); }
template <jaxkern::Number N> bool isfinite(N x) { return __builtin_isfinite(double(x)); }
template <jaxkern::Number N> bool signbit(N x) { return __builtin_signbit(double(x)); }
template <jaxkern::Number N> N abs(N x) { return signbit(x) ? -x : x; }
#endif
template <jaxkern::Number N> void sincos(N x, N* s, N* c) { *s = sin(x), *c = cos(x); }
// clang-format on

// Like fmin and fmax, these pass over a NaN. They return by value, as CUDA's do.
template <jaxkern::Number A, jaxkern::Number B>
constexpr auto min(A a, B b) -> decltype(a + b) {
  return a < b || b != b ? a : b;
}
template <jaxkern::Number A, jaxkern::Number B>
constexpr auto max(A a, B b) -> decltype(a + b) {
  return a > b || b != b ? a : b;
}

// For classes that convert to float.
inline float min(float a, float b) { return min<float, float>(a, b); }
inline float max(float a, float b) { return max<float, float>(a, b); }

inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline float __powf(float a, float b) { return powf(a, b); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
