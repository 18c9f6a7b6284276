// Keeps CUDA's math functions as calls in the PTX that a derivative is made from. Inlined, they
// would be polynomials and bit tricks. The program's prologue lists them, and renames their uses.
#pragma once

#include <jaxkern/traits.h>

// clang-format off
#define JAXKERN_OPAQUE(name, ...) \
  extern "C" __attribute__((const)) float jaxkern_f32_##name(JAXKERN_AS(float, __VA_ARGS__)); \
  extern "C" __attribute__((const)) double jaxkern_f64_##name(JAXKERN_AS(double, __VA_ARGS__)); \
  inline float jaxkern_##name(JAXKERN_AS(float, __VA_ARGS__)) { return jaxkern_f32_##name(__VA_ARGS__); } \
  inline double jaxkern_##name(JAXKERN_AS(double, __VA_ARGS__)) { return jaxkern_f64_##name(__VA_ARGS__); } \
  template <jaxkern::Number... N> auto jaxkern_##name(N... x) { \
    if constexpr ((jaxkern::kSame<N, float> || ...) && !(jaxkern::kSame<N, double> || ...)) { \
      return jaxkern_f32_##name(x...); \
    } else { \
      return jaxkern_f64_##name(x...); \
    } \
  }
#define JAXKERN_AS(T, x, ...) T x __VA_OPT__(, T __VA_ARGS__)
// clang-format on
JAXKERN_OPAQUE_FUNCTIONS
#undef JAXKERN_OPAQUE
#undef JAXKERN_AS

template <class T>
void jaxkern_sincos(decltype(+T()) x, T* sine, T* cosine) {
  *sine = jaxkern_sin(x), *cosine = jaxkern_cos(x);
}

template <class T>
T jaxkern_ldexp(T x, int power) {
  return x * ldexp(T(1), power);
}

template <class T>
T jaxkern_scalbn(T x, int power) {
  return jaxkern_ldexp(x, power);
}

inline float jaxkern_ldexpf(float x, int power) { return jaxkern_ldexp(x, power); }
inline float jaxkern_scalbnf(float x, int power) { return jaxkern_ldexp(x, power); }

// The compiler would copy bytes, to which no derivative belongs, unless it knew their alignment.
template <class To, class From>
void* jaxkern_memcpy(To to, From from, size_t bytes) {
  constexpr auto alignment = []<class T>(const volatile T*) {
    if constexpr (requires { sizeof(T); })
      return alignof(T) < 4 ? alignof(T) : 4;
    else
      return size_t{1};
  };
  constexpr size_t kOfTo = alignment(To()), kOfFrom = alignment(From());
  constexpr size_t kWord = kOfTo < kOfFrom ? kOfTo : kOfFrom;
  size_t done = 0;
  for (; kWord > 1 && done + kWord <= bytes; done += kWord) {
    memcpy(__builtin_assume_aligned((char*)to + done, kWord),
           __builtin_assume_aligned((const char*)from + done, kWord), kWord);
  }
  memcpy((char*)to + done, (const char*)from + done, bytes - done);
  return (void*)to;
}

// GLM removes the macro that renames this one.
namespace std {
using ::log2;
}

// libcu++ defines functions with these names, so each must stay a name of its own.
#define memcpy jaxkern_memcpy
#define sincos jaxkern_sincos
#define sincosf jaxkern_sincos
#define ldexp jaxkern_ldexp
#define ldexpf jaxkern_ldexpf
#define scalbn jaxkern_scalbn
#define scalbnf jaxkern_scalbnf

// A call that stayed would be refused.
#undef __noinline__
#define __noinline__
#undef __device__
#define __device__ __attribute__((device, always_inline))
