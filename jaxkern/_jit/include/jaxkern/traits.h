// A few type traits. The standard ones would take longer to compile than most kernels do.
#pragma once

// As a template argument, it lets calls on duals find global overloads that are defined later.
struct JaxkernGlobal;

namespace jaxkern {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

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
template <class T>
struct Bare<T&> : Bare<T> {};

template <class T, class... Listed>
concept OneOf = (kSame<T, Listed> || ...);
template <class T>
concept Integer = OneOf<T, bool, char, signed char, unsigned char, short, unsigned short, int,
                        unsigned, long, unsigned long, long long, unsigned long long>;
template <class T>
concept Number = Integer<T> || OneOf<T, float, double>;

template <class V, class = JaxkernGlobal>
struct Dual;
template <class T>
constexpr bool kIsDual = false;
template <class V>
constexpr bool kIsDual<Dual<V>> = true;

// What a kernel's entry takes after its arrays.
template <int kCount>
struct Numbers {
  long long at[kCount];
};

}  // namespace jaxkern
