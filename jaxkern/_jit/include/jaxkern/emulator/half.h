// Stands in for <cuda_fp16.h> and <cuda_bf16.h>. Each operation is done in float, and rounded.
#pragma once

namespace jaxkern {

template <int kMantissa>
class Short {
  static constexpr int kDropped = 23 - kMantissa, kExponent = 15 - kMantissa;
  static constexpr unsigned kInfinity = ((1 << kExponent) - 1) << kMantissa;
  // Floats this much smaller have the same exponent field, subnormals included.
  static constexpr float kScale = kExponent == 8 ? 1 : 0x1p112f;
  // XLA flushes float subnormals, so the smallest numbers are counted in steps instead.
  static constexpr float kStep = 0x1p-24f, kLeastNormal = kExponent == 8 ? 0 : 0x1p-14f;

 public:
  Short() = default;

  template <Number N>
  Short(N number) {
    const float size = fabsf(number);
    const unsigned wide = __float_as_uint(kExponent == 8 ? size : size / kScale);
    const unsigned rounded =
        (wide + (1 << (kDropped - 1)) - 1 + (wide >> kDropped & 1)) >> kDropped;
    bits_ = size != size          ? 0x7fff
            : size < kLeastNormal ? unsigned(rintf(size / kStep))
                                  : min(rounded, kInfinity);
    bits_ |= signbit(number) << 15;
  }

  operator float() const {
    const unsigned size = bits_ & 0x7fff;
    float wide = __uint_as_float(size << kDropped | (size >= kInfinity ? 0x7f800000 : 0));
    if constexpr (kExponent != 8) wide = size >> kMantissa ? wide * kScale : size * kStep;
    return bits_ >> 15 ? -wide : wide;
  }

  friend Short operator-(Short a) { return -float(a); }
  friend Short operator+(Short a, Short b) { return float(a) + float(b); }
  friend Short operator-(Short a, Short b) { return float(a) - float(b); }
  friend Short operator*(Short a, Short b) { return float(a) * float(b); }
  friend Short operator/(Short a, Short b) { return float(a) / float(b); }
  Short& operator+=(Short other) { return *this = *this + other; }
  Short& operator-=(Short other) { return *this = *this - other; }
  Short& operator*=(Short other) { return *this = *this * other; }
  Short& operator/=(Short other) { return *this = *this / other; }

 private:
  unsigned short bits_;
};

template <class T>
struct alignas(4) Pair {
  T x, y;

  friend Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
  friend Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
  friend Pair operator*(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
  Pair& operator+=(Pair other) { return *this = *this + other; }
};

}  // namespace jaxkern

using __half = jaxkern::Short<10>;
using __half2 = jaxkern::Pair<__half>;
using __nv_bfloat16 = jaxkern::Short<7>;
using __nv_bfloat162 = jaxkern::Pair<__nv_bfloat16>;
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

// clang-format off
#define JAXKERN_SHORT_MATH(T, name) \
  inline T h##name(T x) { return name##f(x); } \
  inline T##2 h2##name(T##2 p) { return {h##name(p.x), h##name(p.y)}; }
#define JAXKERN_SHORT(T, name) \
  inline T __float2##name(float x) { return x; } \
  JAXKERN_EACH_ROUNDING(JAXKERN_TO_FLOAT, float2##name, float, T, unsigned short) \
  JAXKERN_INTEGER_CONVERSIONS(name, T, unsigned short) \
  inline T __double2##name(double x) { return x; } \
  inline float __##name##2float(T x) { return x; } \
  inline T __ushort_as_##name(unsigned short x) { return __builtin_bit_cast(T, x); } \
  inline unsigned short __##name##_as_ushort(T x) { return __builtin_bit_cast(unsigned short, x); } \
  inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; } \
  inline T##2 __float2##name##2_rn(float x) { return {x, x}; } \
  inline T##2 __float22##name##2_rn(float2 p) { return {p.x, p.y}; } \
  inline T##2 __halves2##name##2(T x, T y) { return {x, y}; } \
  inline float2 __##name##22float2(T##2 p) { return {p.x, p.y}; } \
  inline float __low2float(T##2 p) { return p.x; } \
  inline float __high2float(T##2 p) { return p.y; } \
  inline T __hneg(T x) { return -x; } \
  inline T __habs(T x) { return fabsf(x); } \
  inline T __hadd(T a, T b) { return a + b; } \
  inline T __hsub(T a, T b) { return a - b; } \
  inline T __hmul(T a, T b) { return a * b; } \
  inline T __hdiv(T a, T b) { return a / b; } \
  inline T __hmax(T a, T b) { return fmaxf(a, b); } \
  inline T __hmin(T a, T b) { return fminf(a, b); } \
  inline T __hfma(T a, T b, T c) { return fmaf(a, b, c); } \
  inline T __hfma_relu(T a, T b, T c) { const T y = __hfma(a, b, c); return y < 0 ? T(0) : y; } \
  inline T __hadd_sat(T a, T b) { return __saturatef(a + b); } \
  inline T __hsub_sat(T a, T b) { return __saturatef(a - b); } \
  inline T __hmul_sat(T a, T b) { return __saturatef(a * b); } \
  inline T __hfma_sat(T a, T b, T c) { return __saturatef(__hfma(a, b, c)); } \
  inline bool __heq(T a, T b) { return a == b; } \
  inline bool __hne(T a, T b) { return a < b || a > b; } \
  inline bool __hlt(T a, T b) { return a < b; } \
  inline bool __hle(T a, T b) { return a <= b; } \
  inline bool __hgt(T a, T b) { return a > b; } \
  inline bool __hge(T a, T b) { return a >= b; } \
  inline bool __hisnan(T x) { return x != x; } \
  JAXKERN_SHORT_MATH(T, sin) JAXKERN_SHORT_MATH(T, cos) JAXKERN_SHORT_MATH(T, tanh) \
  JAXKERN_SHORT_MATH(T, exp) JAXKERN_SHORT_MATH(T, exp2) JAXKERN_SHORT_MATH(T, exp10) \
  JAXKERN_SHORT_MATH(T, log) JAXKERN_SHORT_MATH(T, log2) JAXKERN_SHORT_MATH(T, log10) \
  JAXKERN_SHORT_MATH(T, sqrt) JAXKERN_SHORT_MATH(T, rsqrt) JAXKERN_SHORT_MATH(T, rint) \
  JAXKERN_SHORT_MATH(T, floor) JAXKERN_SHORT_MATH(T, ceil) JAXKERN_SHORT_MATH(T, trunc) \
  inline T hrcp(T x) { return 1 / float(x); } \
  inline T##2 h2rcp(T##2 p) { return {hrcp(p.x), hrcp(p.y)}; } \
  inline T##2 __hmax2(T##2 a, T##2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; } \
  inline T##2 __hmin2(T##2 a, T##2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; } \
  inline T##2 __hadd2(T##2 a, T##2 b) { return a + b; } \
  inline T##2 __hsub2(T##2 a, T##2 b) { return a - b; } \
  inline T##2 __hmul2(T##2 a, T##2 b) { return a * b; } \
  inline T##2 __hfma2(T##2 a, T##2 b, T##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
// clang-format on
JAXKERN_SHORT(__half, half)
JAXKERN_SHORT(__nv_bfloat16, bfloat16)
#undef JAXKERN_SHORT
#undef JAXKERN_SHORT_MATH
