// Up to 16 bytes of elements, moved by one instruction and widened only when used.
#pragma once

#include "support/batch.h"

namespace jaxkern {

constexpr int kPackBytes = 16;
template <class T>
constexpr int kPackSize = kPackBytes / sizeof(T);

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

  __device__ Values<Wide<T>, N> values() const {
    Values<Wide<T>, N> result;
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

  __device__ static Pack rounding(const Values<Wide<T>, N>& values) {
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

// The built-in type that moves a pack, or a 16-byte part of a larger one, in one instruction.
template <int kBytes>
using Transfer = std::conditional_t<
    kBytes == 2, uint16_t,
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;

// Reads global memory that no thread of this kernel writes.
template <int N, class T>
__device__ Pack<T, N> load(const T* from) {
  using Part = Transfer<sizeof(Pack<T, N>)>;
  Values<Part, sizeof(Pack<T, N>) / sizeof(Part)> parts;
#pragma unroll
  for (int i = 0; i < sizeof(parts) / sizeof(Part); ++i) {
    parts[i] = __ldg(reinterpret_cast<const Part*>(from) + i);
  }
  return bit_cast<Pack<T, N>>(parts);
}

template <int N, class T>
__device__ Values<Wide<T>, N> load(const Parameter<T>& from, int64_t index, Wide<T> if_absent = 0) {
  if (!from) {
    Values<Wide<T>, N> filled;
#pragma unroll
    for (int i = 0; i < N; ++i) filled[i] = if_absent;
    return filled;
  }
  if (sizeof(T) > 2 || from.is_wide) return load<N>(from.wide_data() + index).values();
  return load<N>(from.narrow_data() + index).values();
}

template <class T, int N>
__device__ void store(T* to, const Values<Wide<T>, N>& values) {
  using Part = Transfer<sizeof(Pack<T, N>)>;
  using Parts = Values<Part, sizeof(Pack<T, N>) / sizeof(Part)>;
  const Parts parts = bit_cast<Parts>(Pack<T, N>::rounding(values));
#pragma unroll
  for (int i = 0; i < sizeof(Parts) / sizeof(Part); ++i) reinterpret_cast<Part*>(to)[i] = parts[i];
}

template <class... Pointers>
bool are_pack_aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes == 0;
}

}  // namespace jaxkern
