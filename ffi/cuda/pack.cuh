// Up to 16 bytes of elements, moved by one instruction and widened only when used.
#pragma once

#include "common/batch.h"
#include "cuda/sizes.h"

namespace jaxkern {

constexpr unsigned kFullMask = 0xffffffff;

template <class A, int N>
struct Values {
  A at[N];

  __device__ A& operator[](int i) { return at[i]; }
  __device__ const A& operator[](int i) const { return at[i]; }
};

template <class T, int N>
struct alignas(N * sizeof(T) < kPackBytes ? N * sizeof(T) : kPackBytes) Pack {
  // Two 16-bit elements share a register only if they are declared as one word.
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  __device__ Values<Accum<T>, N> values() const {
    Values<Accum<T>, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (!kPaired) {
        result[i] = widen(words[i]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        result[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else {
        const __half2 pair = bit_cast<__half2>(words[i / 2]);
        result[i] = i % 2 ? __high2float(pair) : __low2float(pair);
      }
    }
    return result;
  }

  __device__ static Pack from_values(const Values<Accum<T>, N>& values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (!kPaired) {
        pack.words[i] = narrow<T>(values[i]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        pack.words[i / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[i], values[i + 1]));
      } else {
        pack.words[i / 2] = bit_cast<uint32_t>(__floats2half2_rn(values[i], values[i + 1]));
      }
    }
    return pack;
  }
};

// Keeps a global address in registers. Otherwise the compiler recomputes it in every branch that
// uses it, at up to ten instructions each.
template <class T>
__device__ T* keep_in_register(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The built-in type that moves a pack, or a 16-byte part of a larger one, in one instruction.
template <int kBytes>
using VectorWord = std::conditional_t<
    kBytes == 2, uint16_t,
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;

// Data that is not used again is the first to leave the caches.
enum class Reuse { kLikely, kNone };

// Reads global memory that no thread of this kernel writes.
template <int N, Reuse kReuse = Reuse::kLikely, class T>
__device__ Pack<T, N> load(const T* from) {
  using Part = VectorWord<sizeof(Pack<T, N>)>;
  Values<Part, sizeof(Pack<T, N>) / sizeof(Part)> parts;
#pragma unroll
  for (int i = 0; i < sizeof(parts) / sizeof(Part); ++i) {
    const Part* part = reinterpret_cast<const Part*>(from) + i;
    parts[i] = kReuse == Reuse::kNone ? __ldcs(part) : __ldg(part);
  }
  return bit_cast<Pack<T, N>>(parts);
}

// The same for one pack of a stream. It bypasses L1, and has L2 fetch all of its 256 bytes at once.
__device__ inline Values<uint32_t, 4> load_streaming(const void* from) {
#ifdef __CUDA_ARCH__
  Values<uint32_t, 4> words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
  return words;
#else
  return *static_cast<const Values<uint32_t, 4>*>(from);
#endif
}

// Eight elements of a stream, or zeros. XLA may pass a slice of a buffer, at any alignment.
template <bool kAligned, class T>
__device__ Values<uint32_t, 4> load_words(const T* from, bool exists) {
  if (!exists) return {};
  Values<uint32_t, 4> words;
  if constexpr (kAligned) {
    words = load_streaming(from);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = from[2 * i].bits | uint32_t{from[2 * i + 1].bits} << 16;
  }
  return words;
}

// A plain load of eight elements. Unlike `load`, it stays on its side of a barrier.
template <class T>
__device__ Pack<T, 8> pack_at(const T* from) {
  return *reinterpret_cast<const Pack<T, 8>*>(from);
}

// Unlike a load, this takes no registers.
__device__ inline void prefetch_to_l2(const void* line) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
#endif
}

__device__ inline void prefetch_to_l1(const void* line) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
#endif
}

// A loaded element in a register of its own. Widening it, or pairing it with another, would wait
// for the load.
template <class T>
struct RawElement {
  std::conditional_t<sizeof(T) == 2, uint32_t, T> word;

  __device__ static RawElement of(T value) {
    if constexpr (sizeof(T) == 2) {
      return {value.bits};
    } else {
      return {value};
    }
  }

  __device__ static RawElement load(const T* from) {
    if constexpr (sizeof(T) == 2) {
#ifdef __CUDA_ARCH__
      RawElement loaded;
      asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(loaded.word) : "l"(from));
      return loaded;
#else
      return of(*from);
#endif
    } else {
      return {jaxkern::load<1>(from).words[0]};
    }
  }

  __device__ friend Accum<T> widen(RawElement value) {
    if constexpr (sizeof(T) == 2) {
      return widen(T{static_cast<uint16_t>(value.word)});
    } else {
      return value.word;
    }
  }
};

template <class T, int N>
__device__ void store(T* to, const Values<Accum<T>, N>& values) {
  using Part = VectorWord<sizeof(Pack<T, N>)>;
  using Parts = Values<Part, sizeof(Pack<T, N>) / sizeof(Part)>;
  const Parts parts = bit_cast<Parts>(Pack<T, N>::from_values(values));
#pragma unroll
  for (int i = 0; i < sizeof(Parts) / sizeof(Part); ++i) {
    reinterpret_cast<Part*>(to)[i] = parts[i];
  }
}

}  // namespace jaxkern
