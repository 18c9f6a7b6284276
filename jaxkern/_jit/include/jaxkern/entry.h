// What a generated entry needs to call a user's function: where its item is, and whether each
// argument suits the parameter that gets it.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern {

#ifndef JAXKERN_HOSTED
template <class E>
__forceinline__ E load(const E* operand) {
  return *operand;
}
#endif

// An item's position along the batch axes, whose lengths are `extents`.
template <int kRank>
struct Item {
  unsigned position[kRank + 1];

  __forceinline__ Item(const long long* extents, unsigned index) {
    position[0] = index;
    for (int axis = kRank - 1; axis > 0; --axis) {
      position[axis] = position[0] % unsigned(extents[axis]);
      position[0] /= unsigned(extents[axis]);
    }
  }

  template <class E>
  __forceinline__ E* of(E* array, const long long* strides) const {
    for (int axis = 0; axis < kRank; ++axis) array += position[axis] * strides[axis];
#ifdef JAXKERN_OPAQUE_FUNCTIONS
    // memcpy then moves whole floats, and a derivative can follow them.
    array = (E*)__builtin_assume_aligned(array, alignof(E));
#endif
    return array;
  }
};

template <int kIndex, class Function>
struct ParameterOf {
  using Type = void;
};
template <class R, class First, class... Rest>
struct ParameterOf<0, R (*)(First, Rest...)> : Bare<First> {};
template <int kIndex, class R, class First, class... Rest>
  requires(kIndex > 0)
struct ParameterOf<kIndex, R (*)(First, Rest...)> : ParameterOf<kIndex - 1, R (*)(Rest...)> {};
template <int kIndex, class R, class... All>
struct ParameterOf<kIndex, R (*)(All...) noexcept> : ParameterOf<kIndex, R (*)(All...)> {};

template <int kIndex, class Function>
using ParameterType = typename ParameterOf<kIndex, Function>::Type;
template <class Function, int kCount>
concept Takes = kSame<ParameterType<kCount, Function>, void> &&
                (kCount == 0 || !kSame<ParameterType<kCount - 1, Function>, void>);

template <class A, class B>
concept SameInteger = Integer<A> && Integer<B> && sizeof(A) == sizeof(B) &&
                      ((A(-1) < 1) == (B(-1) < 1) || (sizeof(A) == 1 && kSame<A, char>));

// Whether an array of E may be seen as one of T: the same, untyped, a vector such as float4, or
// PyTorch's wrapper.
template <class T, class E>
constexpr bool kViews = kSame<T, E> || kSame<T, void> || SameInteger<T, E> || requires {
  requires kSame<decltype(T::x), E>;
} || requires { requires kSame<typename T::Native, E>; };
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

template <class P, class E, size_t kRank>
concept Accesses = kPointsTo<typename P::Element*, E> && P::kAxes == kRank;

// Whether a parameter P can take any E by value: no fraction, range or tangent is dropped.
template <class P, class E>
concept Holds = kSame<P, E> || (Integer<P> ? Integer<E> && sizeof(P) >= sizeof(E)
                                           : !kIsPointer<P> && !kIsDual<E> && !__is_aggregate(P) &&
                                                 !__is_enum(P) && requires { P(float{}); });

// Whether P takes an integer of this many bytes, or none for a bool: as an integer or an enum, or
// as any number.
template <class P, size_t kBytes>
concept Counts = (Integer<P> || __is_enum(P)) && (kSame<P, bool> ? 0 : sizeof(P)) >= kBytes;
template <class P, size_t kBytes>
concept Represents = Counts<P, kBytes> || Holds<P, double>;

template <class P, class E, class... Sizes>
__forceinline__ P pass(E* array, Sizes... sizes) {
  if constexpr (kIsPointer<P>) {
    return (P)array;
  } else if constexpr (sizeof...(sizes) > 0) {
    return P::dense((typename P::Element*)array, sizes...);
  } else if constexpr (Number<typename Bare<E>::Type> || kSame<const P, const E>) {
    return P(load(array));
  } else {
    return P(float(load(array)));
  }
}

// A parameter from the words that an extension's wrapper passed. Some are addresses.
template <class P, size_t kBytes, class... Word>
__forceinline__ P from_words(Word... words) {
  static_assert(sizeof(P) == kBytes, "jaxkern: a parameter has another size on the host");
  if constexpr (kIsPointer<P>) {
    return (P)(words, ...);
  } else if constexpr (Integer<P>) {
    return P((words, ...));
  } else {
    union Either {
      __forceinline__ Either() {}
      __forceinline__ ~Either() {}
      P value;
      long long room[sizeof...(words)];
    } either;
    long long* next = either.room;
    (memcpy(next++, &words, sizeof(words)), ...);
    return either.value;
  }
}

// A struct is built from these. Each converts only to the types of field that suit it.
template <class E, bool kIsScalar>
struct ArrayField {
  const E* array;

  template <class P>
    requires(kPointsTo<P, E> || (kIsScalar && Holds<P, E>))
  __forceinline__ operator P() const {
    return pass<P>(array);
  }
};

template <size_t kBytes>
struct IntegerField {
  long long value;

  template <Represents<kBytes> P>
  __forceinline__ operator P() const {
    return P(value);
  }
};

struct FloatField {
  double value;

  template <Holds<double> P>
  __forceinline__ operator P() const {
    return P(value);
  }
};

struct PointerField {
  void* value;

  template <class T>
  __forceinline__ operator T*() const {
    return (T*)value;
  }
};

struct AnyField {
  template <class P>
  operator P() const;
};

}  // namespace jaxkern
