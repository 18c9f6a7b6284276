// Dual numbers: a value and its tangent. Nested, they give derivatives of any order.
//
// None converts to a float, since that would drop the tangent silently.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern {

template <class V>
constexpr auto primal(const V& x) {
  if constexpr (kIsDual<V>) {
    return primal(x.value);
  } else {
    return x;
  }
}

template <class V>
constexpr bool is_zero(const V& x) {
  if constexpr (kIsDual<V>) {
    return is_zero(x.value) && is_zero(x.tangent);
  } else {
    return x == 0;
  }
}

// A zero tangent stays zero even if the derivative is infinite. For a constant this compiles away.
template <class V>
constexpr V scaled(const V& tangent, const V& derivative) {
  return is_zero(tangent) ? V(0) : tangent * derivative;
}

template <class V, class>
struct Dual {
  V value, tangent;

  Dual() = default;
  constexpr Dual(V value, V tangent) : value(value), tangent(tangent) {}
  template <Number N>
  constexpr Dual(N constant) : value(constant), tangent(0) {}

  template <Integer I>
  constexpr explicit operator I() const {
    return I(value);
  }

  friend constexpr Dual operator+(Dual a) { return a; }
  friend constexpr Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
  friend constexpr Dual operator+(Dual a, Dual b) {
    return {a.value + b.value, a.tangent + b.tangent};
  }
  friend constexpr Dual operator-(Dual a, Dual b) {
    return {a.value - b.value, a.tangent - b.tangent};
  }
  friend constexpr Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, scaled(a.tangent, b.value) + scaled(b.tangent, a.value)};
  }
  friend constexpr Dual operator/(Dual a, Dual b) {
    const V quotient = a.value / b.value;
    return {quotient, scaled(a.tangent - scaled(b.tangent, quotient), V(1 / b.value))};
  }

  constexpr Dual& operator+=(Dual other) { return *this = *this + other; }
  constexpr Dual& operator-=(Dual other) { return *this = *this - other; }
  constexpr Dual& operator*=(Dual other) { return *this = *this * other; }
  constexpr Dual& operator/=(Dual other) { return *this = *this / other; }
};

template <class A, class B>
concept EitherDual = (kIsDual<A> && (kSame<A, B> || Number<B>)) || (Number<A> && kIsDual<B>);

// A double constant is not rounded first, so branches go the way that they do for the value.
#define JAXKERN_COMPARISON(op)                         \
  template <class A, class B>                          \
    requires EitherDual<A, B>                          \
  constexpr bool operator op(const A& a, const B& b) { \
    return primal(a) op primal(b);                     \
  }
JAXKERN_COMPARISON(==)
JAXKERN_COMPARISON(!=)
JAXKERN_COMPARISON(<)
JAXKERN_COMPARISON(<=)
JAXKERN_COMPARISON(>)
JAXKERN_COMPARISON(>=)
#undef JAXKERN_COMPARISON

// The last of the nested tangents: the mixed derivative in every seeded direction.
template <class V>
constexpr auto highest_derivative(const V& x) {
  if constexpr (kIsDual<V>) {
    return highest_derivative(x.tangent);
  } else {
    return x;
  }
}

}  // namespace jaxkern
