// The functions of <cmath> that CUDA has too. Each also has a float version, with an f appended.
#pragma once

// clang-format off
#define JAXKERN_UNARY_FUNCTIONS(X) \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) \
  X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(sqrt) X(cbrt) X(erf) X(erfc) \
  X(lgamma) X(tgamma) X(fabs) X(floor) X(ceil) X(trunc) X(round) X(rint) X(nearbyint) X(logb)
#define JAXKERN_BINARY_FUNCTIONS(X) \
  X(pow) X(atan2) X(hypot) X(fmax) X(fmin) X(fdim) X(fmod) X(remainder) X(copysign) X(nextafter)
#define JAXKERN_OTHER_FUNCTIONS(X) \
  X(fma) X(ldexp) X(scalbn) X(frexp) X(modf) X(remquo) X(ilogb) X(lround) X(llround) X(lrint) X(llrint) X(nan)
// clang-format on
