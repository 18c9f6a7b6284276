// The operands that _jit/guards.py puts inside a user's operators, as in `a * Wrapping() * b`.
// The expression keeps its value, its type and its grouping.
#pragma once

#include <jaxkern/traits.h>

#define JAXKERN_GUARD __host__ __device__ __forceinline__ constexpr

namespace jaxkern::guards {

// Scalars are passed by value, since a bit-field or an uncaptured constant has no address.
template <class T>
concept Scalar = Number<typename Bare<T>::Type> || __is_enum(typename Bare<T>::Type);

// Products
//
// For sm_80 and sm_90, the alias analysis of CUDA 12.9 to 13.5 reads the negative multiplier in an
// index such as `-2 * i + 64` as a huge positive one. It then takes the access to be at 64 or
// above, and drops or reorders stores. It does not look into a product that may wrap around.

template <class T>
struct Factor {
  T value;
};

template <class T>
concept PromotesToInt = Scalar<T> && requires(T x) { requires kSame<decltype(+x), int>; };

template <class A, class B>
JAXKERN_GUARD auto product(A a, B b) {
  if constexpr (PromotesToInt<A> && PromotesToInt<B>) {
    return int(unsigned(a) * unsigned(b));
  } else {
    return a * b;
  }
}

struct Wrapping {
  // For `a *= Wrapping() = b`.
  template <Scalar T>
  JAXKERN_GUARD auto operator=(T x) const {
    return x * Wrapping();
  }
  template <class T>
    requires(!Scalar<T>)
  JAXKERN_GUARD T&& operator=(T&& x) const {
    return static_cast<T&&>(x);
  }

  template <Scalar T>
  friend JAXKERN_GUARD auto operator*(T x, Wrapping) {
    if constexpr (PromotesToInt<T>) {
      return Factor<T>{x};
    } else {
      return x;
    }
  }
  template <class T>
    requires(!Scalar<T>)
  friend JAXKERN_GUARD T&& operator*(T&& x, Wrapping) {
    return static_cast<T&&>(x);
  }
};

template <class A, Scalar B>
JAXKERN_GUARD auto operator*(Factor<A> a, B b) {
  return product(a.value, b);
}
template <class A, class B>
  requires(!Scalar<B>)
JAXKERN_GUARD auto operator*(Factor<A> a, B&& b) -> decltype(a.value * static_cast<B&&>(b)) {
  return a.value * static_cast<B&&>(b);
}
template <class A, class B>
JAXKERN_GUARD decltype(auto) operator*=(A& a, Factor<B> b) {
  if constexpr (Scalar<A>) {
    return a = product(a, b.value);
  } else {
    return a *= b.value;
  }
}

// Comparisons
//
// Where `v == 1` holds, the compiler puts 1 in the place of `v`, and it makes a maximum of
// `v > 0 ? v : 0`. Both keep the value and change the derivative. So in the PTX that a derivative
// is read from, a comparison sees a copy that the compiler cannot relate to the float.

struct Hidden {};

template <class T>
struct Compared {
  T value;
};

// PyTorch's 16-bit floats compare as floats.
template <class T>
concept Comparable = Scalar<T> || requires { typename Bare<T>::Type::Native; };

#ifdef __CUDACC_RTC__
__forceinline__ void hide(float& x) { asm("" : "+f"(x)); }
__forceinline__ void hide(double& x) { asm("" : "+d"(x)); }
#else
template <class T>
void hide(T&);
#endif

// `a`, as it is compared with a `B`.
template <class B, class A>
JAXKERN_GUARD auto hidden(A a) {
  if constexpr (requires(B b) { requires OneOf<decltype(a + b + 0), float, double>; }) {
    decltype(a + B() + 0) copy = a;
    if (!__builtin_is_constant_evaluated()) hide(copy);
    return copy;
  } else {
    return a;
  }
}

// clang-format off
#define JAXKERN_COMPARISON(op) \
  template <Comparable T> \
  JAXKERN_GUARD Compared<T> operator op(T x, Hidden) { return {x}; } \
  template <class T> requires(!Comparable<T>) \
  JAXKERN_GUARD T&& operator op(T&& x, Hidden) { return static_cast<T&&>(x); } \
  template <class A, Comparable B> \
  JAXKERN_GUARD bool operator op(Compared<A> a, B b) { return hidden<B>(a.value) op b; } \
  template <class A, class B> requires(!Comparable<B>) \
  JAXKERN_GUARD auto operator op(Compared<A> a, B&& b) -> decltype(a.value op b) { return a.value op b; }
// clang-format on
JAXKERN_COMPARISON(==)
JAXKERN_COMPARISON(!=)
JAXKERN_COMPARISON(<)
JAXKERN_COMPARISON(<=)
JAXKERN_COMPARISON(>)
JAXKERN_COMPARISON(>=)

}  // namespace jaxkern::guards

#undef JAXKERN_COMPARISON
#undef JAXKERN_GUARD
