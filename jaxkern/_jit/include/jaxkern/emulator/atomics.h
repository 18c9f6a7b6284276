// Blocks run on several threads of the host, so these must be truly atomic.
#pragma once

#include <jaxkern/traits.h>

namespace jaxkern {

// As a parameter's type, it converts its argument and takes no part in deduction.
template <class T>
using Exactly = decltype(T());

template <class T, class Update>
JAXKERN_UNCHECKED T update_atomically(T* address, Update update) {
  T old, updated;
  __atomic_load(address, &old, __ATOMIC_SEQ_CST);
  do {
    updated = update(old);
  } while (!__atomic_compare_exchange(address, &old, &updated, true, __ATOMIC_SEQ_CST,
                                      __ATOMIC_SEQ_CST));
  return old;
}

}  // namespace jaxkern

#define JAXKERN_ATOMIC(name, condition, updated)                                     \
  template <class T>                                                                 \
    requires(condition)                                                              \
  T name(T* address, jaxkern::Exactly<T> x) {                                        \
    return jaxkern::update_atomically(address, [&](T old) -> T { return updated; }); \
  }                                                                                  \
  template <class T>                                                                 \
  T name##_block(T* address, jaxkern::Exactly<T> x) {                                \
    return name(address, x);                                                         \
  }
JAXKERN_ATOMIC(atomicAdd, !jaxkern::kIsDual<T>, old + x)
JAXKERN_ATOMIC(atomicExch, jaxkern::Number<T>, x)
JAXKERN_ATOMIC(atomicSub, jaxkern::Integer<T>, old - x)
JAXKERN_ATOMIC(atomicMin, jaxkern::Integer<T>, old < x ? old : x)
JAXKERN_ATOMIC(atomicMax, jaxkern::Integer<T>, old < x ? x : old)
JAXKERN_ATOMIC(atomicAnd, jaxkern::Integer<T>, old& x)
JAXKERN_ATOMIC(atomicOr, jaxkern::Integer<T>, old | x)
JAXKERN_ATOMIC(atomicXor, jaxkern::Integer<T>, old ^ x)
JAXKERN_ATOMIC(atomicInc, jaxkern::Integer<T>, old >= x ? 0 : old + 1)
JAXKERN_ATOMIC(atomicDec, jaxkern::Integer<T>, old == 0 || old > x ? x : old - 1)
#undef JAXKERN_ATOMIC

template <jaxkern::Integer T>
T atomicCAS(T* address, jaxkern::Exactly<T> expected, jaxkern::Exactly<T> x) {
  return jaxkern::update_atomically(address, [&](T old) { return old == expected ? x : old; });
}

JAXKERN_UNCHECKED inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {}
