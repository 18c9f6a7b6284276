// Comes before a user's source. It gives both compilers the same small standard library, and makes
// each kernel a plain function, which a generated entry calls once for every item of a batch.
#pragma once

#ifdef __CUDACC_RTC__
#include <jaxkern/device.h>
#else
#include <jaxkern/emulator/cuda.h>
#endif

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

#ifdef JAXKERN_DUAL
#include <jaxkern/dual_math.h>
#endif

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = jaxkern::Int64;
using uint64_t = jaxkern::UInt64;
using intptr_t = int64_t;
using uintptr_t = uint64_t;
using ptrdiff_t = long;
using uint = unsigned;

#include <jaxkern/math_functions.h>
#include <jaxkern/traits.h>

#ifdef JAXKERN_OPAQUE_FUNCTIONS
#include <jaxkern/guards.h>
#endif

namespace jaxkern {

// `chosen` is one of `a` and `b`. If they are equal, each gets half of its derivative, as in JAX.
template <class T>
constexpr T with_ties_shared(T chosen, [[maybe_unused]] T a, [[maybe_unused]] T b) {
#ifdef JAXKERN_OPAQUE_FUNCTIONS
  if constexpr (OneOf<T, float, double> || requires { typename T::Native; }) {
    if (!__builtin_is_constant_evaluated() && a == guards::Hidden() == b) return fmax(+a, +b);
  }
#endif
  if constexpr (kIsDual<T>) {
    if (a == b) return fmax(a, b);
  }
  return chosen;
}

}  // namespace jaxkern

#if defined(__CUDACC_RTC__) && !defined(JAXKERN_OPAQUE_FUNCTIONS)
// <cmath> computes in double for integers and for mixed types, and NVRTC finds those ambiguous.
// clang-format off
#define JAXKERN_UNARY(name) template <jaxkern::Integer I> double name(I x) { return name(double(x)); }
#define JAXKERN_BINARY(name) \
  template <jaxkern::Number A, jaxkern::Number B> requires(!jaxkern::kSame<decltype(A() + B()), float>) \
  double name(A a, B b) { return name(double(a), double(b)); }
// clang-format on
JAXKERN_UNARY_FUNCTIONS(JAXKERN_UNARY)
JAXKERN_BINARY_FUNCTIONS(JAXKERN_BINARY)
#undef JAXKERN_UNARY
#undef JAXKERN_BINARY
#endif

namespace std {
using ::abs, ::isfinite, ::isinf, ::isnan, ::signbit, ::labs, ::llabs;
using ::int8_t, ::uint8_t, ::int16_t, ::uint16_t, ::int32_t, ::uint32_t, ::int64_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::ptrdiff_t, ::size_t, ::memcpy, ::memset;
using nullptr_t = decltype(nullptr);
#define JAXKERN_EXPORT(name) using ::name, ::name##f;
JAXKERN_OTHER_FUNCTIONS(JAXKERN_EXPORT)
JAXKERN_UNARY_FUNCTIONS(JAXKERN_EXPORT)
JAXKERN_BINARY_FUNCTIONS(JAXKERN_EXPORT)
#undef JAXKERN_EXPORT
}  // namespace std

// In the emulator a header of the host's library may define what follows, and then hides ours.
#ifdef __CUDACC_RTC__
#define JAXKERN_STD std
#else
#define JAXKERN_STD jaxkern::standard
namespace jaxkern::standard {}
namespace std {
using namespace jaxkern::standard;
}
#endif

namespace JAXKERN_STD {
// clang-format off
template <class T> constexpr T min(T a, T b) { return jaxkern::with_ties_shared(b < a ? b : a, a, b); }
template <class T> constexpr T max(T a, T b) { return jaxkern::with_ties_shared(a < b ? b : a, a, b); }
template <class T> constexpr T clamp(T x, T low, T high) { return std::min(std::max(x, low), high); }
// clang-format on
}  // namespace JAXKERN_STD
