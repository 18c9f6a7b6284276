// A __constant__ or __device__ variable that `symbols` fills. Each item needs its own, so a block
// keeps in shared memory either the address of the item's operand, or the value itself.
#pragma once

#include <jaxkern/entry.h>

namespace jaxkern {

template <class V>
using Value = typename Bare<V>::Type;

template <class V, class E, size_t kCount>
concept IsFilledBy =
    kPointsTo<Value<V>, E> || (kPointsTo<V*, E> && sizeof(V) == kCount * sizeof(E));

// Raw bytes, since shared memory cannot have a constructor.
template <int kIndex, class T>
__forceinline__ T& block_variable() {
  __align__(16) __shared__ unsigned char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

template <int kIndex, class V>
__forceinline__ void set_symbol(Value<V> value) {
  block_variable<kIndex, Value<V>>() = value;
}

template <int kIndex, class V, class E>
__forceinline__ void point_symbol(E* operand) {
  if constexpr (kIsPointer<Value<V>>) {
    set_symbol<kIndex, V>((Value<V>)operand);
  } else {
    block_variable<kIndex, V*>() = (V*)operand;
  }
}

// A value is const, since other blocks would not see a write to it.
template <int kIndex, class V, bool kIsOperand>
__forceinline__ auto& symbol() {
  if constexpr (kIsOperand && !kIsPointer<Value<V>>) {
    V* const address = block_variable<kIndex, V*>();
#ifdef __CUDACC_RTC__
    __builtin_assume(__isGlobal((const void*)address));
#endif
    return *address;
  } else {
    return static_cast<const Value<V>&>(block_variable<kIndex, Value<V>>());
  }
}

}  // namespace jaxkern
