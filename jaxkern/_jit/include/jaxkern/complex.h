// Stands in for <cuComplex.h>, and for the types of <cufft.h>.
#pragma once

using cuFloatComplex = float2;
using cuDoubleComplex = double2;
using cuComplex = cuFloatComplex;
using cufftComplex = cuFloatComplex;
using cufftDoubleComplex = cuDoubleComplex;

// The quotient is scaled first, so that the divisor's square does not overflow.
// clang-format off
#define JAXKERN_COMPLEX(C, T, f) \
  inline C make_##C(T real, T imaginary) { return {real, imaginary}; } \
  inline T cuCreal##f(C z) { return z.x; } \
  inline T cuCimag##f(C z) { return z.y; } \
  inline T cuCabs##f(C z) { return hypot##f(z.x, z.y); } \
  inline C cuConj##f(C z) { return {z.x, -z.y}; } \
  inline C cuCadd##f(C a, C b) { return {a.x + b.x, a.y + b.y}; } \
  inline C cuCsub##f(C a, C b) { return {a.x - b.x, a.y - b.y}; } \
  inline C cuCmul##f(C a, C b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; } \
  inline C cuCfma##f(C a, C b, C c) { return cuCadd##f(cuCmul##f(a, b), c); } \
  inline C cuCdiv##f(C a, C b) { \
    const T scale = 1 / (fabs##f(b.x) + fabs##f(b.y)); \
    const C unit{b.x * scale, -b.y * scale}, product = cuCmul##f({a.x * scale, a.y * scale}, unit); \
    const T square = unit.x * unit.x + unit.y * unit.y; \
    return {product.x / square, product.y / square}; \
  }
// clang-format on
JAXKERN_COMPLEX(cuFloatComplex, float, f)
JAXKERN_COMPLEX(cuDoubleComplex, double, )
#undef JAXKERN_COMPLEX

inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuComplex z) { return {z.x, z.y}; }
inline cuComplex cuComplexDoubleToFloat(cuDoubleComplex z) { return {float(z.x), float(z.y)}; }
