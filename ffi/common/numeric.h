// Element types and the arithmetic on them, for host and device alike.
#pragma once

#include "common/standard.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JAXKERN_INLINE __host__ __device__ __forceinline__
#else
#define JAXKERN_INLINE [[gnu::always_inline]] inline
#endif

namespace jaxkern {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class A>
struct alignas(2 * sizeof(A)) Complex {
  A real, imaginary;

  Complex() = default;
  JAXKERN_INLINE Complex(A real, A imaginary = 0) : real(real), imaginary(imaginary) {}
  template <class B>
  JAXKERN_INLINE Complex(Complex<B> other) : real(other.real), imaginary(other.imaginary) {}

  JAXKERN_INLINE friend Complex operator+(Complex a, Complex b) {
    return {a.real + b.real, a.imaginary + b.imaginary};
  }
  JAXKERN_INLINE friend Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }
  JAXKERN_INLINE friend bool operator==(Complex a, Complex b) {
    return a.real == b.real && a.imaginary == b.imaginary;
  }
  JAXKERN_INLINE Complex& operator+=(Complex other) { return *this = *this + other; }
};

// The type in which sums and carried state are accumulated.
template <class T>
using Accum = std::conditional_t<sizeof(T) <= 2, float, T>;

template <class To, class From>
JAXKERN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// weight * x, except that a weight of 0 also removes a NaN or an infinity.
template <class A>
JAXKERN_INLINE A weighted(A weight, A x) {
  return weight * (weight == A(0) ? A(0) : x);
}

JAXKERN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
JAXKERN_INLINE constexpr T clamped(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// The host versions below have no branches, so that loops over them vectorise.

template <class T>
JAXKERN_INLINE T widen(T value) {
  return value;
}

JAXKERN_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

JAXKERN_INLINE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t bits = value.bits;
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224 : 112;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
JAXKERN_INLINE T narrow(Accum<T> value) {
  return value;
}

template <>
JAXKERN_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
#endif
}

template <>
JAXKERN_INLINE Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const float size = bit_cast<float>(magnitude);
  const uint32_t normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  uint32_t result = size < 0x1p-14f ? subnormal : normal;
  result = size >= 0x1p16f ? 0x7c00 : result;
  result = size != size ? 0x7e00 : result;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000))};
#endif
}

constexpr float kLog2E = 1.44269504088896341f, kLn2 = 0.693147180559945309f;

// exp(x) = scale * (1 + excess), with scale a power of two.
struct SplitExp {
  float scale, excess;
};

JAXKERN_INLINE SplitExp split_exp(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  x = x < -88.0f ? -88.0f : x;
  x = x > 89.0f ? 89.0f : x;
  const float shifted = x * kLog2E + kRounder;
  const float power = shifted - kRounder;
  const float r = x - power * kLn2High - power * kLn2Low;
  const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  return {bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23),
          r + r * r * (1 / 2.f + r * (1 / 6.f + r * tail))};
}

// Results under 2^-126 are 0, as they are in XLA.
#ifdef __CUDACC__
__device__ __forceinline__ float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One instruction, with a relative error of at most 2^-11.
__device__ __forceinline__ float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
#endif

JAXKERN_INLINE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return exp2_approx(x * kLog2E);
#else
  const auto [scale, excess] = split_exp(x);
  return scale * (1 + excess);
#endif
}
JAXKERN_INLINE double fast_exp(double x) { return std::exp(x); }

JAXKERN_INLINE float fast_tanh(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  const float size = std::fabs(x);
  const auto [scale, excess] = split_exp(size > 10 ? 20 : 2 * size);
  const float expm1 = scale * excess + (scale - 1);
  return std::copysign(expm1 / (expm1 + 2), x);
#endif
}
JAXKERN_INLINE double fast_tanh(double x) { return std::tanh(x); }

// A logit of -inf rules its class out, so the cap leaves it alone.
template <class A>
JAXKERN_INLINE A capped_logit(A logit, A cap, A inverse_cap) {
  const A capped = cap * fast_tanh(logit * inverse_cap);
  return logit == -std::numeric_limits<A>::infinity() ? logit : capped;
}

template <class A>
JAXKERN_INLINE A sigmoid(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + fast_exp(-x)));
    return result;
  }
#endif
  return 1 / (1 + fast_exp(-x));
}

// Correctly rounded unless a is close to overflow or underflow, in a few instructions and no call.
template <class A>
JAXKERN_INLINE A fast_divide(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    const float inverse = __fdividef(1, b), guess = a * inverse;
    return isfinite(guess) ? fmaf(fmaf(-guess, b, a), inverse, guess) : guess;
  }
#endif
  return a / b;
}

template <class A>
JAXKERN_INLINE A inverse_sqrt(A x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

}  // namespace jaxkern
