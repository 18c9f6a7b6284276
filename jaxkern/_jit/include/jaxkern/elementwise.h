// The parts of a generated elementwise kernel. Each thread takes a pack of consecutive results.
#pragma once

#include <jaxkern/dual.h>

namespace jaxkern {

template <class E, int kWidth>
struct alignas(kWidth * sizeof(E) < 16 ? kWidth * sizeof(E) : 16) Pack {
  E at[kWidth];
};

// A thread's position in the results, whose axes have lengths `extents`.
template <class Index, int kRank, int kWidth>
struct PackIndex {
  const long long* extents;
  Index first, count;

  __forceinline__ PackIndex(const long long* total_and_extents) : extents(total_and_extents + 1) {
    const Index total = total_and_extents[0];
    first = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth;
    count = first < total ? total - first : 0;
  }

  // From an operand with the results' shape.
  template <class E>
  __forceinline__ Pack<E, kWidth> dense(const E* array) const {
    return consecutive(array + first);
  }

  // From an operand with one element.
  template <class E>
  __forceinline__ Pack<E, kWidth> scalar(const E* array) const {
    return gather<E>([value = *array](int) { return value; });
  }

  // From an operand that broadcasts. kStep is its last stride, or -1 if a pack may span rows.
  template <int kStep, class E>
  __forceinline__ Pack<E, kWidth> strided(const E* array, const long long* strides) const {
    if constexpr (kStep == 0) return scalar(array + offset(first, strides));
    if constexpr (kStep == 1) return consecutive(array + offset(first, strides));
    return gather<E>([&](int i) { return array[offset(first + i, strides)]; });
  }

  template <class E>
  __forceinline__ void store(E* array, const Pack<E, kWidth>& pack) const {
    if (is_full_and_aligned(array + first)) {
      *reinterpret_cast<Pack<E, kWidth>*>(array + first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) array[first + i] = pack.at[i];
    }
  }

 private:
  template <class E>
  __forceinline__ bool is_full_and_aligned(const E* start) const {
    return count >= kWidth && reinterpret_cast<size_t>(start) % alignof(Pack<E, kWidth>) == 0;
  }

  // Past the end it repeats the first element, so the function sees only real arguments.
  template <class E, class Element>
  __forceinline__ Pack<E, kWidth> gather(Element element) const {
    Pack<E, kWidth> pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pack.at[i] = element(i < count ? i : 0);
    return pack;
  }

  template <class E>
  __forceinline__ Pack<E, kWidth> consecutive(const E* start) const {
    if (is_full_and_aligned(start)) return *reinterpret_cast<const Pack<E, kWidth>*>(start);
    return gather<E>([&](int i) { return start[i]; });
  }

  __forceinline__ Index offset(Index index, const long long* strides) const {
    Index sum = 0;
#pragma unroll
    for (int axis = kRank - 1; axis > 0; --axis) {
      sum += index % Index(extents[axis]) * Index(strides[axis]);
      index /= Index(extents[axis]);
    }
    return sum + index * Index(strides[0]);
  }
};

// Floats are computed on as C, and integers keep their type.
template <class C, class E>
__forceinline__ auto read(E x) {
  if constexpr (Integer<E>) {
    return x;
  } else if constexpr (Number<E>) {
    return C(x);
  } else {
    return C(float(x));
  }
}

// x as a dual nested kDepth times, with a tangent of 1 at the levels whose bits are set.
template <int kDepth, unsigned kLevels, class C>
__forceinline__ auto seeded(C x) {
  if constexpr (kDepth == 0) {
    return x;
  } else {
    using V = decltype(seeded<kDepth - 1, kLevels>(x));
    return Dual<V>(seeded<kDepth - 1, kLevels>(x), V(kLevels >> (kDepth - 1) & 1));
  }
}

// The ways to pass operands, in the order tried. The first lets `power(T x, int n)` have its int,
// and the last lets `scale(T x, float by)` have its float.
enum class Passing { kIntegersAsGiven, kAllAsT, kOnlyDifferentiatedAsT };

template <Passing kPassing, class C, int kDepth, unsigned kLevels, class X>
__forceinline__ auto passed(X x) {
  constexpr bool kIsAsGiven = kPassing == Passing::kIntegersAsGiven         ? Integer<X>
                              : kPassing == Passing::kOnlyDifferentiatedAsT ? kLevels == 0
                                                                            : false;
  if constexpr (kIsAsGiven) {
    return x;
  } else {
    return seeded<kDepth, kLevels>(C(x));
  }
}

// The type of a result that a function writes through a parameter: any dual among X, or else C.
template <class C, class... X>
struct ResultOf {
  using Type = C;
};
template <class C, class First, class... Rest>
struct ResultOf<C, First, Rest...> : ResultOf<C, Rest...> {};
template <class C, class V, class... Rest>
struct ResultOf<C, Dual<V>, Rest...> : ResultOf<Dual<V>> {};

struct NotCallable {};

// Calls `f`, computing in C, with one set of levels for each operand.
template <class C, int kDepth, unsigned... kLevels, class F, class... X>
__forceinline__ auto call_seeded(F f, X... x) {
#define JAXKERN_CALL(passing) f(passed<Passing::passing, C, kDepth, kLevels>(x)...)
  if constexpr (requires { JAXKERN_CALL(kIntegersAsGiven); }) {
    return JAXKERN_CALL(kIntegersAsGiven);
  } else if constexpr (requires { JAXKERN_CALL(kAllAsT); }) {
    return JAXKERN_CALL(kAllAsT);
  } else if constexpr (requires { JAXKERN_CALL(kOnlyDifferentiatedAsT); }) {
    return JAXKERN_CALL(kOnlyDifferentiatedAsT);
  } else {
    return NotCallable{};
  }
#undef JAXKERN_CALL
}

// The mixed partial derivative of `f` with one factor for each level. Depth 0 is the value.
template <class C, int kDepth, unsigned... kLevels, class F, class... X>
__forceinline__ C partial(F f, X... x) {
  using Result = decltype(call_seeded<C, kDepth, kLevels...>(f, x...));
  static_assert(!kSame<Result, NotCallable> || kDepth > 0,
                "jaxkern: the function cannot be called with these operands");
  static_assert(!kSame<Result, NotCallable> || kDepth == 0,
                "jaxkern: the function does not take dual numbers; make it a template on its type");
  static_assert(!kSame<Result, void>, "jaxkern: the function must return its result");
  static_assert(
      !Integer<C> || Integer<Result>,
      "jaxkern: the function returns a float, but the operands are integers; convert one");
  static_assert(!kSame<C, double> || !kSame<Result, float> || kDepth > 0,
                "jaxkern: the function returns float, but the operands are float64");
  using Seeded = decltype(seeded<kDepth, 0>(C()));
  return highest_derivative(Seeded(call_seeded<C, kDepth, kLevels...>(f, x...)));
}

}  // namespace jaxkern
