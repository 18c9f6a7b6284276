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

// `rest` is the parameters after the first, and `passed` their names.
#define JAXKERN_OTHER(name, Wide, Narrow, rest, passed)         \
  extern "C" Wide name(double JAXKERN_AFTER rest) noexcept;     \
  extern "C" Narrow name##f(float JAXKERN_AFTER rest) noexcept; \
  inline Narrow name(float x JAXKERN_AFTER rest) { return name##f(x JAXKERN_AFTER passed); }
#define JAXKERN_AFTER(...) __VA_OPT__(, ) __VA_ARGS__
JAXKERN_OTHER(ldexp, double, float, (int power), (power))
JAXKERN_OTHER(scalbn, double, float, (int power), (power))
JAXKERN_OTHER(scalbln, double, float, (long power), (power))
JAXKERN_OTHER(frexp, double, float, (int* power), (power))
JAXKERN_OTHER(ilogb, int, int, (), ())
JAXKERN_OTHER(lround, long, long, (), ())
JAXKERN_OTHER(lrint, long, long, (), ())
JAXKERN_OTHER(llround, long long, long long, (), ())
JAXKERN_OTHER(llrint, long long, long long, (), ())
#undef JAXKERN_OTHER
#undef JAXKERN_AFTER
extern "C" double modf(double, double*) noexcept;
extern "C" float modff(float, float*) noexcept;
inline float modf(float x, float* whole) { return modff(x, whole); }
extern "C" double remquo(double, double, int*) noexcept;
extern "C" float remquof(float, float, int*) noexcept;
extern "C" double nan(const char*) noexcept;
extern "C" float nanf(const char*) noexcept;
extern "C" long labs(long) noexcept;
extern "C" long long llabs(long long) noexcept;

extern "C" double j0(double) noexcept, j1(double) noexcept, jn(int, double) noexcept;
extern "C" double y0(double) noexcept, y1(double) noexcept, yn(int, double) noexcept;
inline float j0f(float x) { return j0(x); }
inline float j1f(float x) { return j1(x); }
inline float jnf(int order, float x) { return jn(order, x); }
inline float y0f(float x) { return y0(x); }
inline float y1f(float x) { return y1(x); }
inline float ynf(int order, float x) { return yn(order, x); }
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

// The series has only positive terms, and overflows only where its sum does.
inline double bessel_i(int order, double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; fabs(term) > 1e-17 * fabs(sum) && k < 2000; ++k) {
    sum += term *= x / (2 * k) * (x / (2 * (k + order)));
  }
  return sum;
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
JAXKERN_EXTRA(cyl_bessel_i0, special::bessel_i(0, x))
JAXKERN_EXTRA(cyl_bessel_i1, special::bessel_i(1, x))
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

#define JAXKERN_NORMS(T, f) \
  inline T norm##f(int count, const T* x) { double sum = 0; while (count-- > 0) sum = hypot(sum, double(x[count])); return sum; } \
  inline T norm4d##f(T a, T b, T c, T d) { const T all[] = {a, b, c, d}; return norm##f(4, all); } \
  inline T norm3d##f(T a, T b, T c) { return norm4d##f(a, b, c, 0); } \
  inline T rnorm##f(int count, const T* x) { return 1 / norm##f(count, x); } \
  inline T rnorm4d##f(T a, T b, T c, T d) { return 1 / norm4d##f(a, b, c, d); } \
  inline T rnorm3d##f(T a, T b, T c) { return rnorm4d##f(a, b, c, 0); } \
  inline T rhypot##f(T a, T b) { return rnorm3d##f(a, b, 0); } \
  inline void sincospi##f(T x, T* s, T* c) { *s = sinpi(x), *c = cospi(x); }
JAXKERN_NORMS(double, )
JAXKERN_NORMS(float, f)
#undef JAXKERN_NORMS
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
inline float fdividef(float a, float b) { return a / b; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
