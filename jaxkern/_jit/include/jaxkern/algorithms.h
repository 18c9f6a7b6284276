// Stands in for <algorithm>, <functional> and <numeric>: what a thread does to a few elements.
#pragma once

#include <jaxkern/constants.h>

namespace JAXKERN_STD {

// clang-format off
#define JAXKERN_FUNCTOR(name, Result, op) \
  template <class T = void> struct name { constexpr Result operator()(const T& a, const T& b) const { return a op b; } }; \
  template <> struct name<void> { constexpr auto operator()(const auto& a, const auto& b) const { return a op b; } };
JAXKERN_FUNCTOR(plus, T, +) JAXKERN_FUNCTOR(minus, T, -) JAXKERN_FUNCTOR(multiplies, T, *) JAXKERN_FUNCTOR(divides, T, /)
JAXKERN_FUNCTOR(modulus, T, %) JAXKERN_FUNCTOR(bit_and, T, &) JAXKERN_FUNCTOR(bit_or, T, |) JAXKERN_FUNCTOR(bit_xor, T, ^)
JAXKERN_FUNCTOR(less, bool, <) JAXKERN_FUNCTOR(greater, bool, >) JAXKERN_FUNCTOR(less_equal, bool, <=) JAXKERN_FUNCTOR(greater_equal, bool, >=)
JAXKERN_FUNCTOR(equal_to, bool, ==) JAXKERN_FUNCTOR(not_equal_to, bool, !=) JAXKERN_FUNCTOR(logical_and, bool, &&) JAXKERN_FUNCTOR(logical_or, bool, ||)
#undef JAXKERN_FUNCTOR
template <class T> struct negate { constexpr T operator()(const T& x) const { return -x; } };

template <class To, class T> constexpr void fill(To first, To end, const T& x) { while (first != end) *first++ = x; }
template <class To, class T> constexpr To fill_n(To to, long count, const T& x) { while (count-- > 0) *to++ = x; return to; }
template <class To, class T> constexpr void iota(To first, To end, T x) { while (first != end) *first++ = x++; }
template <class From, class To> constexpr To copy(From first, From end, To to) { while (first != end) *to++ = *first++; return to; }
template <class From, class To> constexpr To copy_n(From from, long count, To to) { while (count-- > 0) *to++ = *from++; return to; }
template <class From, class To, class F> constexpr To transform(From first, From end, To to, F f) { while (first != end) *to++ = f(*first++); return to; }
template <class At, class T> constexpr At find(At first, At end, const T& x) { while (first != end && !(*first == x)) ++first; return first; }
template <class At> constexpr void reverse(At first, At end) { for (; end - first > 1; ++first) { const auto x = *first; *first = *--end; *end = x; } }
// clang-format on

template <class At, class T, class Combine = plus<>>
constexpr T accumulate(At first, At end, T total, Combine combine = {}) {
  while (first != end) total = combine(total, *first++);
  return total;
}

template <class A, class B, class T>
constexpr T inner_product(A first, A end, B other, T total) {
  while (first != end) total = total + *first++ * *other++;
  return total;
}

template <class At, class Less = less<>>
constexpr At min_element(At first, At end, Less is_less = {}) {
  for (At at = first; at != end; ++at) first = is_less(*at, *first) ? at : first;
  return first;
}

template <class At, class Less = less<>>
constexpr At max_element(At first, At end, Less is_less = {}) {
  for (At at = first; at != end; ++at) first = is_less(*first, *at) ? at : first;
  return first;
}

template <class At, class Holds>
constexpr At partition_point(At first, At end, Holds holds) {
  while (first != end) {
    const At middle = first + (end - first) / 2;
    holds(*middle) ? first = middle + 1 : end = middle;
  }
  return first;
}

template <class At, class T, class Less = less<>>
constexpr At lower_bound(At first, At end, const T& x, Less is_less = {}) {
  return partition_point(first, end, [&](const auto& own) { return is_less(own, x); });
}

template <class At, class T, class Less = less<>>
constexpr At upper_bound(At first, At end, const T& x, Less is_less = {}) {
  return partition_point(first, end, [&](const auto& own) { return !is_less(x, own); });
}

// By insertion, which suits the few elements of one thread.
template <class At, class Less = less<>>
constexpr void sort(At first, At end, Less is_less = {}) {
  for (At next = first; next != end; ++next) {
    const auto x = *next;
    At at = next;
    for (; at != first && is_less(x, at[-1]); --at) *at = at[-1];
    *at = x;
  }
}

}  // namespace JAXKERN_STD
