// CUDA's functions on dual numbers. Derivatives are written in the same functions, so they nest.
// At kinks and ties, derivatives are JAX's.
#pragma once

#include <jaxkern/dual.h>

namespace jaxkern {

constexpr double kPi = 3.14159265358979323846, kLn2 = 0.69314718055994530942;
constexpr double kLn10 = 2.30258509299404568402, kSqrtPi = 1.77245385090551602730;
constexpr double kSqrt2Pi = 2.50662827463100050242;

template <class V>
V digamma(V x) {
  V sum = 0;
  if (x <= 0) sum = -V(kPi) * cospi(x) / sinpi(x), x = 1 - x;
  for (; x < 16; x += 1) sum -= 1 / x;
  const V r = 1 / (x * x);
  const V tail = V(1 / 252.) - r * (V(1 / 240.) - r * (V(1 / 132.) - r * V(691 / 32760.)));
  return sum + log(x) - V(0.5) / x - r * (V(1 / 12.) - r * (V(1 / 120.) - r * tail));
}

// The derivative of a maximum or minimum in its operand `a`.
template <class V>
V share_of(V result, V a, V b) {
  return a != result ? 0 : a == b ? 0.5 : 1;
}

}  // namespace jaxkern

#define JAXKERN_ALIAS(alias, name)       \
  template <class... A>                  \
    requires(jaxkern::kIsDual<A> || ...) \
  auto alias(A... arguments) {           \
    return name(arguments...);           \
  }

// The derivative of y = name(x).
#define JAXKERN_UNARY(name, slope)               \
  template <class V>                             \
  jaxkern::Dual<V> name(jaxkern::Dual<V> dual) { \
    using namespace jaxkern;                     \
    const V x = dual.value, y = name(x);         \
    return {y, scaled(dual.tangent, V(slope))};  \
  }                                              \
  JAXKERN_ALIAS(name##f, name)

// The derivatives of y = name(a, b).
#define JAXKERN_BINARY(name, slope_a, slope_b)                                  \
  template <class A, class B>                                                   \
    requires jaxkern::EitherDual<A, B>                                          \
  auto name(A first, B second) {                                                \
    using namespace jaxkern;                                                    \
    using D = decltype(first + second);                                         \
    using V = decltype(D::value);                                               \
    const D p = first, q = second;                                              \
    const V a = p.value, b = q.value, y = name(a, b);                           \
    return D(y, scaled(p.tangent, V(slope_a)) + scaled(q.tangent, V(slope_b))); \
  }                                                                             \
  JAXKERN_ALIAS(name##f, name)

#define JAXKERN_PREDICATE(name)      \
  template <class V>                 \
  bool name(jaxkern::Dual<V> x) {    \
    return name(jaxkern::primal(x)); \
  }
JAXKERN_PREDICATE(isnan)
JAXKERN_PREDICATE(isinf)
JAXKERN_PREDICATE(isfinite)
JAXKERN_PREDICATE(signbit)

// clang-format off
JAXKERN_UNARY(sin, cos(x))
JAXKERN_UNARY(cos, -sin(x))
JAXKERN_UNARY(tan, 1 + y * y)
JAXKERN_UNARY(sinpi, V(kPi) * cospi(x))
JAXKERN_UNARY(cospi, -V(kPi) * sinpi(x))
JAXKERN_UNARY(asin, rsqrt((1 - x) * (1 + x)))
JAXKERN_UNARY(acos, -rsqrt((1 - x) * (1 + x)))
JAXKERN_UNARY(atan, 1 / (1 + x * x))
JAXKERN_UNARY(sinh, cosh(x))
JAXKERN_UNARY(cosh, sinh(x))
JAXKERN_UNARY(tanh, (1 - y) * (1 + y))
JAXKERN_UNARY(acosh, rsqrt((x - 1) * (x + 1)))
JAXKERN_UNARY(atanh, 1 / ((1 - x) * (1 + x)))
JAXKERN_UNARY(exp, y)
JAXKERN_UNARY(exp2, V(kLn2) * y)
JAXKERN_UNARY(exp10, V(kLn10) * y)
JAXKERN_UNARY(expm1, exp(x))
JAXKERN_UNARY(log, 1 / x)
JAXKERN_UNARY(log2, V(1 / kLn2) / x)
JAXKERN_UNARY(log10, V(1 / kLn10) / x)
JAXKERN_UNARY(log1p, 1 / (1 + x))
JAXKERN_UNARY(sqrt, V(0.5) / y)
JAXKERN_UNARY(rsqrt, V(-0.5) * y / x)
JAXKERN_UNARY(cbrt, 1 / (3 * y * y))
JAXKERN_UNARY(rcbrt, -y / (3 * x))
JAXKERN_UNARY(erf, V(2 / kSqrtPi) * exp(-x * x))
JAXKERN_UNARY(erfc, V(-2 / kSqrtPi) * exp(-x * x))
JAXKERN_UNARY(erfcx, 2 * x * y - V(2 / kSqrtPi))
JAXKERN_UNARY(erfinv, V(kSqrtPi / 2) * exp(y * y))
JAXKERN_UNARY(erfcinv, V(-kSqrtPi / 2) * exp(y * y))
JAXKERN_UNARY(normcdf, V(1 / kSqrt2Pi) * exp(V(-0.5) * x * x))
JAXKERN_UNARY(normcdfinv, V(kSqrt2Pi) * exp(V(0.5) * y * y))
JAXKERN_UNARY(lgamma, digamma(x))
JAXKERN_UNARY(tgamma, y * digamma(x))
JAXKERN_UNARY(fabs, x >= 0 ? 1 : -1)
JAXKERN_UNARY(floor, 0)
JAXKERN_UNARY(ceil, 0)
JAXKERN_UNARY(trunc, 0)
JAXKERN_UNARY(round, 0)
JAXKERN_UNARY(rint, 0)
JAXKERN_UNARY(nearbyint, 0)

JAXKERN_BINARY(pow, scaled(b, V(pow(a, b - 1))), a == 0 ? V(0) : y * log(a))
JAXKERN_BINARY(atan2, b / (a * a + b * b), -a / (a * a + b * b))
JAXKERN_BINARY(hypot, y == 0 ? V(0) : a / y, y == 0 ? V(0) : b / y)
JAXKERN_UNARY(asinh, 1 / hypot(x, V(1)))
JAXKERN_BINARY(fmax, share_of(y, a, b), share_of(y, b, a))
JAXKERN_BINARY(fmin, share_of(y, a, b), share_of(y, b, a))
JAXKERN_BINARY(fdim, a > b, -(a > b))
JAXKERN_BINARY(fmod, 1, round((y - a) / b))
JAXKERN_BINARY(remainder, 1, round((y - a) / b))
JAXKERN_BINARY(copysign, signbit(a) == signbit(b) ? 1 : -1, 0)
// clang-format on

JAXKERN_ALIAS(abs, fabs)
JAXKERN_ALIAS(max, fmax)
JAXKERN_ALIAS(min, fmin)
JAXKERN_ALIAS(__expf, exp)
JAXKERN_ALIAS(__exp10f, exp10)
JAXKERN_ALIAS(__logf, log)
JAXKERN_ALIAS(__log2f, log2)
JAXKERN_ALIAS(__log10f, log10)
JAXKERN_ALIAS(__sinf, sin)
JAXKERN_ALIAS(__cosf, cos)
JAXKERN_ALIAS(__tanf, tan)
JAXKERN_ALIAS(__tanhf, tanh)
JAXKERN_ALIAS(__powf, pow)

template <class A, class B, class C>
  requires(jaxkern::kIsDual<A> || jaxkern::kIsDual<B> || jaxkern::kIsDual<C>)
auto fma(A a, B b, C c) {
  return a * b + c;
}
JAXKERN_ALIAS(fmaf, fma)

template <class A, class B>
  requires jaxkern::EitherDual<A, B>
auto __fdividef(A a, B b) {
  return a / b;
}

template <class V>
jaxkern::Dual<V> __saturatef(jaxkern::Dual<V> x) {
  return fmin(fmax(x, 0), 1);
}

template <class V>
jaxkern::Dual<V> ldexp(jaxkern::Dual<V> x, int power) {
  return {ldexp(x.value, power), ldexp(x.tangent, power)};
}

template <class V>
void sincos(jaxkern::Dual<V> x, jaxkern::Dual<V>* sine, jaxkern::Dual<V>* cosine) {
  *sine = sin(x), *cosine = cos(x);
}

// Shuffles, loads and atomic adds act on the value and the tangent alike.

template <class V>
jaxkern::Dual<V> __ldg(const jaxkern::Dual<V>* from) {
  return *from;
}

template <class V>
jaxkern::Dual<V> atomicAdd(jaxkern::Dual<V>* to, decltype(+*to) x) {
  return {atomicAdd(&to->value, x.value), atomicAdd(&to->tangent, x.tangent)};
}

#define JAXKERN_SHUFFLE(name)                                                          \
  template <class V>                                                                   \
  jaxkern::Dual<V> name(unsigned mask, jaxkern::Dual<V> x, int lane, int width = 32) { \
    return {name(mask, x.value, lane, width), name(mask, x.tangent, lane, width)};     \
  }
JAXKERN_SHUFFLE(__shfl_sync)
JAXKERN_SHUFFLE(__shfl_up_sync)
JAXKERN_SHUFFLE(__shfl_down_sync)
JAXKERN_SHUFFLE(__shfl_xor_sync)

#undef JAXKERN_ALIAS
#undef JAXKERN_UNARY
#undef JAXKERN_BINARY
#undef JAXKERN_PREDICATE
#undef JAXKERN_SHUFFLE
