// What a generated entry needs to call a user's kernel: where its item is, and whether each
// argument suits the parameter that gets it.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern {

// This block's position along the batch axes, whose lengths are `extents`.
template <int kRank>
struct Item {
  unsigned position[kRank + 1];

  __forceinline__ explicit Item(const long long* extents) {
    position[0] = item_index();
    for (int axis = kRank - 1; axis > 0; --axis) {
      position[axis] = position[0] % unsigned(extents[axis]);
      position[0] /= unsigned(extents[axis]);
    }
  }

  template <class E>
  __forceinline__ E* of(E* array, const long long* strides) const {
    for (int axis = 0; axis < kRank; ++axis) array += position[axis] * strides[axis];
    return array;
  }
};

template <int kIndex, class Function>
struct ParameterOf {
  using Type = void;
};
template <class First, class... Rest>
struct ParameterOf<0, void (*)(First, Rest...)> {
  using Type = First;
};
template <int kIndex, class First, class... Rest>
  requires(kIndex > 0)
struct ParameterOf<kIndex, void (*)(First, Rest...)> : ParameterOf<kIndex - 1, void (*)(Rest...)> {
};
template <int kIndex, class... All>
struct ParameterOf<kIndex, void (*)(All...) noexcept> : ParameterOf<kIndex, void (*)(All...)> {};

template <int kIndex, class Function>
using ParameterType = typename ParameterOf<kIndex, Function>::Type;
template <class Function, int kCount>
concept Takes = kSame<ParameterType<kCount, Function>, void> &&
                !kSame<ParameterType<kCount - 1, Function>, void>;

template <class T>
struct Bare {
  using Type = T;
};
template <class T>
struct Bare<const T> : Bare<T> {};
template <class T>
struct Bare<volatile T> : Bare<T> {};
template <class T>
struct Bare<const volatile T> : Bare<T> {};

template <class A, class B>
concept SameInteger = Integer<A> && Integer<B> && sizeof(A) == sizeof(B) &&
                      ((A(-1) < 1) == (B(-1) < 1) || (sizeof(A) == 1 && kSame<A, char>));

// Whether an array of E may be seen as one of T: the same, untyped, or a vector such as float4.
template <class T, class E>
constexpr bool kViews = kSame<T, E> || kSame<T, void> || SameInteger<T, E> ||
                        requires { requires kSame<decltype(T::x), E>; };
template <class T, size_t kLength, class E>
constexpr bool kViews<T[kLength], E> = kViews<T, E>;

template <class P>
constexpr bool kIsPointer = false;
template <class T>
constexpr bool kIsPointer<T*> = true;
template <class P, class E>
constexpr bool kPointsTo = false;
template <class T, class E>
constexpr bool kPointsTo<T*, E> = kViews<typename Bare<T>::Type, E>;
template <class P>
constexpr bool kIsReadOnly = false;
template <class T>
constexpr bool kIsReadOnly<const T*> = true;

// Whether a parameter P can take any E by value: no fraction, range or tangent is dropped.
template <class P, class E>
concept Holds =
    kSame<P, E> || (Integer<P> ? Integer<E> && sizeof(P) >= sizeof(E)
                               : !kIsPointer<P> && !kIsDual<E> && requires { P(float{}); });

template <class P, class E>
__forceinline__ P pass(E* array) {
  if constexpr (kIsPointer<P>) {
    return (P)array;
  } else if constexpr (Number<typename Bare<E>::Type> || kSame<const P, const E>) {
    return P(*array);
  } else {
    return P(float(*array));
  }
}

}  // namespace jaxkern
