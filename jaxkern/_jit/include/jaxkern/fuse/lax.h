// What fused code calls where C++ differs from JAX: at overflow, division by zero and NaN.
#pragma once

#include <jaxkern/traits.h>

namespace lax {

template <class To, class From>
__forceinline__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <class I>
constexpr int kBits = 8 * sizeof(I);
template <class I>
constexpr bool kIsSigned = I(-1) < I(1);

// Unsigned, and too wide to be promoted to int, so that arithmetic wraps around.
template <class I>
__forceinline__ auto wrap(I x) {
  if constexpr (sizeof(I) == 8)
    return uint64_t(x);
  else
    return uint32_t(x);
}

template <class I>
__forceinline__ auto bits(I x) {
  return wrap(x) << (kBits<decltype(wrap(x))> - kBits<I>) >> (kBits<decltype(wrap(x))> - kBits<I>);
}

template <class I>
__forceinline__ I divide(I a, I b) {
  return b == 0 ? I(-1) : kIsSigned<I> && b == I(-1) ? I(0 - wrap(a)) : I(a / b);
}

template <class I>
__forceinline__ I remainder(I a, I b) {
  return b == 0 ? a : kIsSigned<I> && b == I(-1) ? I(0) : I(a % b);
}

template <class I>
__forceinline__ I shift_left(I a, I by) {
  return bits(by) < kBits<I> ? bits(a) << by : 0;
}

template <class I>
__forceinline__ I shift_right_logical(I a, I by) {
  return bits(by) < kBits<I> ? bits(a) >> by : 0;
}

template <class I>
__forceinline__ I shift_right_arithmetic(I a, I by) {
  const I sign = bits(a) >> (kBits<I> - 1) ? I(-1) : I(0);
  return shift_right_logical(I(a ^ sign), by) ^ sign;
}

template <class I, class F>
__forceinline__ I saturate(F x) {
  constexpr I kLeast = kIsSigned<I> ? I(1ull << (kBits<I> - 1)) : I(0), kMost = I(~kLeast);
  return x != x ? I(0) : x <= F(kLeast) ? kLeast : x >= F(kMost) ? kMost : I(x);
}

template <class I>
__forceinline__ int clip(I i, int last) {
  return i <= I(0) ? 0 : wrap(i) < unsigned(last) ? int(i) : last;
}

template <class I>
__forceinline__ bool in_range(I i, unsigned size) {
  return wrap(i) < size;
}

// Floats in their total order.
template <class T>
__forceinline__ auto order(T x) {
  if constexpr (jaxkern::Integer<T>) {
    return x;
  } else {
    const int64_t word =
        sizeof(T) == 8 ? bit_cast<int64_t>(double(x)) : bit_cast<int32_t>(float(x));
    return word < 0 ? word ^ int64_t(sizeof(T) == 8 ? ~0ull >> 1 : ~0u >> 1) : word;
  }
}

template <class A, class B>
__forceinline__ A maximum(A a, B b) {
  if constexpr (jaxkern::Integer<A>)
    return a > b ? a : b;
  else
    return a != a || a > b || (a == b && signbit(b)) ? a : b;
}

template <class A, class B>
__forceinline__ A minimum(A a, B b) {
  if constexpr (jaxkern::Integer<A>)
    return a < b ? a : b;
  else
    return a != a || a < b || (a == b && signbit(a)) ? a : b;
}

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
__forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class F>
__forceinline__ F logaddexp(F a, F b) {
  return isnan(a - b) ? a + b : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

// A sum that is never contracted with a product before it, so that a + b and b + a are equal.
#ifdef __CUDACC_RTC__
__forceinline__ float add_unfused(float a, float b) { return __fadd_rn(a, b); }
__forceinline__ double add_unfused(double a, double b) { return __dadd_rn(a, b); }
#else
template <jaxkern::Number F>
F add_unfused(F a, F b) {
  const volatile F rounded = a;
  return rounded + b;
}
#endif

template <class F>
struct Complex {
  F x, y;

  Complex() = default;
  constexpr Complex(F x, F y = 0) : x(x), y(y) {}

  friend bool operator==(Complex a, Complex b) { return a.x == b.x && a.y == b.y; }
  friend Complex operator-(Complex a) { return {-a.x, -a.y}; }
  friend Complex operator+(Complex a, Complex b) { return {a.x + b.x, a.y + b.y}; }
  friend Complex operator-(Complex a, Complex b) { return {a.x - b.x, a.y - b.y}; }
  friend Complex operator*(Complex a, Complex b) {
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
  }
  // Scaled, so that |b|^2 does not overflow.
  friend Complex operator/(Complex a, Complex b) {
    const F size = fmax(fabs(b.x), fabs(b.y));
    if (size == 0) return {a.x / size, a.y / size};
    const Complex unit = {b.x / size, -b.y / size}, product = a * unit;
    const F norm = unit.x * unit.x + unit.y * unit.y;
    return {product.x / norm / size, product.y / norm / size};
  }
};

template <class F>
__forceinline__ Complex<F> add_unfused(Complex<F> a, Complex<F> b) {
  return {add_unfused(a.x, b.x), add_unfused(a.y, b.y)};
}

template <class F>
Complex<F> exponential(Complex<F> z) {
  return {exp(z.x) * cos(z.y), z.y == 0 ? z.y : exp(z.x) * sin(z.y)};
}

template <class F>
Complex<F> logarithm(Complex<F> z) {
  return {log(hypot(z.x, z.y)), atan2(z.y, z.x)};
}

template <class F>
Complex<F> power(Complex<F> z, Complex<F> exponent) {
  if (z.y == 0 && exponent.y == 0 && z.x >= 0) return pow(z.x, exponent.x);
  return exponential(exponent * logarithm(z));
}

// Threefry-2x32 with 20 rounds. The first word is the high one.
__forceinline__ uint64_t threefry(uint32_t key0, uint32_t key1, uint32_t a, uint32_t b) {
  const uint32_t keys[] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  a += key0, b += key1;
#ifdef __CUDACC_RTC__
#pragma unroll
#else
#pragma GCC unroll 20
#endif
  for (int round = 1; round <= 20; ++round) {
    const int by = kRotations[(round - 1) % 8];
    a += b;
    b = (b << by | b >> (32 - by)) ^ a;
    if (round % 4 == 0) a += keys[round / 4 % 3], b += keys[(round / 4 + 1) % 3] + round / 4;
  }
  return uint64_t(a) << 32 | b;
}

}  // namespace lax
