// Replaces ffi/cuda/mma/ptx.cuh in the emulator: the PTX manual's layouts, in plain C++.
#pragma once

#include "cuda/pack.cuh"

namespace jaxkern {

template <class T>
__device__ T* dynamic_shared_memory() {
  return static_cast<T*>(block->dynamic_shared);
}

__device__ inline void cp_async(void* to, const void* from, bool exists) {
  *static_cast<uint4*>(to) = exists ? *static_cast<const uint4*>(from) : uint4{};
}

__device__ inline void cp_async_word(void* to, const void* from, bool exists) {
  *static_cast<uint32_t*>(to) = exists ? *static_cast<const uint32_t*>(from) : 0;
}

__device__ inline void cp_async_wait_all() {}
__device__ inline void cp_async_commit() {}
template <int kPending>
__device__ void cp_async_wait() {}

// Every lane's value, as the whole warp sees it.
template <class Value>
__device__ const Value* of_all_lanes(Value own) {
  __shared__ Value values[1024];
  __syncwarp();
  values[threadIdx.x] = own;
  __syncwarp();
  return values + threadIdx.x / kWarpSize * kWarpSize;
}

template <bool kTransposed = false>
__device__ Values<uint32_t, 4> ldmatrix_x4(const void* row) {
  const auto* const rows = of_all_lanes(*static_cast<const Values<uint16_t, 8>*>(row));
  const int group = threadIdx.x % kWarpSize / 4, pair = threadIdx.x % 4 * 2;
  Values<uint32_t, 4> words;
  for (int i = 0; i < 4; ++i) {
    const auto* const matrix = rows + 8 * i;
    words[i] = kTransposed ? matrix[pair][group] | uint32_t(matrix[pair + 1][group]) << 16
                           : matrix[group][pair] | uint32_t(matrix[group][pair + 1]) << 16;
  }
  return words;
}

__device__ inline uint32_t movmatrix(uint32_t word) {
  const auto* const lanes = of_all_lanes(bit_cast<Values<uint16_t, 2>>(word));
  const int column = threadIdx.x % kWarpSize / 4, row = threadIdx.x % 4 * 2;
  const auto element = [&](int row) { return lanes[4 * row + column / 2][column % 2]; };
  return element(row) | uint32_t(element(row + 1)) << 16;
}

// Lets the other threads run until `is_over()`. A deadlock traps.
template <class Condition>
__device__ void spin_until(Condition is_over) {
  for (int turns = 0; !is_over(); ++turns) {
    if (turns > 1'000'000) __trap();
    __activemask();
  }
}

// Barriers last as long as a thread of the host, and every use leaves one with no arrivals.
template <int kBarrier>
__device__ void named_barrier_sync(int threads) {
  static thread_local unsigned arrivals, phase;
  const unsigned own_phase = phase;
  if (++arrivals == threads) arrivals = 0, ++phase;
  spin_until([&] { return phase != own_phase; });
}

inline thread_local unsigned turn_arrivals[2];

__device__ inline void give_turn(int warpgroup) { ++turn_arrivals[warpgroup]; }
__device__ inline void take_turn(int warpgroup) {
  const unsigned phase = turn_arrivals[warpgroup]++ / 256;
  spin_until([&] { return turn_arrivals[warpgroup] / 256 != phase; });
}

template <class T>
__device__ T load_invariant(const T* from) {
  return *from;
}

__device__ inline unsigned load_acquire(const unsigned* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
__device__ inline void store_release(unsigned* word, unsigned value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

struct alignas(8) MBarrier {
  uint16_t count, pending, parity;

  __device__ void init(int arrivals) { *this = {uint16_t(arrivals), uint16_t(arrivals), 0}; }
  __device__ void arrive() {
    if (--pending == 0) pending = count, parity ^= 1;
  }
  __device__ void arrive_after_cp_async() { arrive(); }
  __device__ void wait(int ended) {
    spin_until([&] { return parity != ended; });
  }
};

__device__ inline float round_to_tf32(float value) {
  return isnan(value) ? NAN : bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffu);
}

template <bool kIsE5m2>
__device__ uint32_t to_float8_pair(float first, float second) {
  constexpr int kMantissa = kIsE5m2 ? 2 : 3, kLowest = kIsE5m2 ? -14 : -6;
  const auto byte = [](float x) -> uint32_t {
    if (isnan(x)) return 0x7f;
    const float size = fminf(fabsf(x), kIsE5m2 ? 57344 : 448);
    const int exponent = size < ldexpf(1, kLowest) ? kLowest : ilogbf(size);
    const int units = nearbyintf(ldexpf(size, kMantissa - exponent));
    return (((exponent - kLowest) << kMantissa) + units) | (signbit(x) ? 0x80 : 0);
  };
  return byte(first) | byte(second) << 8;
}

template <bool kIsE5m2>
__device__ uint32_t from_float8_pair(uint16_t pair) {
  const auto half = [](uint32_t byte) -> uint32_t {
    if (kIsE5m2) return byte << 8;
    if ((byte & 0x7f) == 0x7f) return 0x7fff;
    const Float16 tiny = {uint16_t((byte & 0x80) << 8 | (byte & 0x7f) << 7)};
    return narrow<Float16>(widen(tiny) * 256).bits;
  };
  return half(pair & 0xff) | half(pair >> 8) << 16;
}

template <class T>
__device__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  Values<float, 2> result;
  for (int i = 0; i < 2; ++i) {
    const auto half = [&](uint32_t word) -> double {
      const uint16_t bits = word >> 16 * i;
      // XLA has the host flush subnormal floats to zero.
      const bool is_subnormal = std::is_same_v<T, BFloat16> && !(bits & 0x7f80);
      return is_subnormal ? (bits & 0x7f) * (bits >> 15 ? -0x1p-133 : 0x1p-133) : widen(T{bits});
    };
    result[i] = half(a) * half(b) + half(c);
  }
  return Pack<T, 2>::from_values(result).words[0];
}

__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  if (selectors & 0x8888) __trap();
  return __byte_perm(low, high, selectors);
}

template <class T>
__device__ void mma_sync(Values<float, 4>& c, const Values<uint32_t, 4>& a, uint32_t b0,
                         uint32_t b1) {
  using Word = Values<T, 4 / sizeof(T)>;
  const auto* const lanes = of_all_lanes(Values<uint32_t, 6>{a[0], a[1], a[2], a[3], b0, b1});
  constexpr uint32_t kUsedBits = sizeof(T) < 4 ? ~0u : ~0x1fffu;  // TF32 is truncated.
  const auto number = [](T x) -> float {
    if constexpr (sizeof(T) == 1) {
      return (x & 0x7f) == 0x7f ? NAN
                                : __uint_as_float((x & 0x80) << 24 | (x & 0x7f) << 20) * 0x1p120f;
    } else {
      return widen(x);
    }
  };
  const int row = threadIdx.x % kWarpSize / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const Word left = bit_cast<Word>(lanes[row * 4 + k % 4][i / 2 + k / 4 * 2] & kUsedBits);
      const Word right = bit_cast<Word>(lanes[(column + i % 2) * 4 + k % 4][4 + k / 4] & kUsedBits);
      for (int j = 0; j < 4 / sizeof(T); ++j) c[i] += number(left[j]) * number(right[j]);
    }
  }
}

}  // namespace jaxkern
