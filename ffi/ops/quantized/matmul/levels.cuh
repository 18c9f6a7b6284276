// Turns codes into pairs of 16-bit floats, by integer instructions and two multiply-adds at most.
//
// A step of the tensor cores takes four pairs from each lane. With 4 bits, one word has them all:
// pair j is the nibbles j and j + 4. With 8 bits, a word has two: pair j is the bytes j and j + 2.
// So one shift and one mask move both halves of a pair to their places.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/quantized/matmul/problem.h"

namespace jaxkern::quantized {

using Pairs = Values<uint32_t, 4>;

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

template <class T>
constexpr int kMantissaBits = std::is_same_v<T, BFloat16> ? 7 : 10;
template <class T>
constexpr int kExponentBias = std::is_same_v<T, BFloat16> ? 127 : 15;

template <class T>
constexpr uint32_t power_of_two(int exponent) {
  return twice((kExponentBias<T> + exponent) << kMantissaBits<T>);
}

constexpr uint32_t kSignBits = twice(0x8000);

template <class T>
__device__ uint32_t pair_of(float value) {
  return Pack<T, 2>::from_values({value, value}).words[0];
}

template <class T>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, kSignBits);  // Adding -0 changes nothing.
}

// The codes that are ORed into this float's mantissa count in units of 2^unit.
template <class T>
constexpr uint32_t integer_base(int unit) {
  return power_of_two<T>(kMantissaBits<T> + unit);
}

// A float with `exponent_bits`, in the top kBits of each half, as if it had the bias of T.
template <class T, int kBits>
__device__ uint32_t as_wider_float(uint32_t word, int exponent_bits) {
  constexpr uint32_t kMagnitude = twice(0x7fff >> (16 - kBits) << (16 - kBits));
  const int shift = 15 - kMantissaBits<T> - exponent_bits;
  return mask_and_set(word, kSignBits, word >> shift & kMagnitude >> shift);
}

// Looks up NF4's levels. Either way alone would be bound by one unit, so steps use them in turn.
template <class T>
class NormalFloats {
 public:
  // The second `term` has what rounding the levels leaves out.
  __device__ explicit NormalFloats(int term) {
    const Values<float, 16> levels = {-1.0f,       -0.6961928f, -0.5250731f, -0.3949175f,
                                      -0.2844414f, -0.1847734f, -0.0910500f, 0.0f,
                                      0.0795803f,  0.1609302f,  0.2461123f,  0.3379152f,
                                      0.4407098f,  0.5626170f,  0.7229568f,  1.0f};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t bits = narrow<T>(levels[i] - term * widen(narrow<T>(levels[i]))).bits;
      low_[i / 4] |= (bits & 0xff) << i % 4 * 8;
      high_[i / 4] |= bits >> 8 << i % 4 * 8;
      if (threadIdx.x % 16 == i) own_ = bits;
    }
    // It is 0. ptxas would move a known constant into a register again before each of its uses.
    const uint32_t unknown = pinned(threadIdx.x) - threadIdx.x;
#pragma unroll
    for (int i = 0; i < 4; ++i) low_[i] += unknown, high_[i] += unknown;
    own_ = pinned(own_);
  }

  // A shuffle takes its lane modulo 32, and both halves of a warp have all levels.
  __device__ Pairs by_shuffles(uint32_t word) const {
    Pairs pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto level = [&](int nibble) {
        return __shfl_sync(kFullMask, own_, word >> 4 * nibble);
      };
      pairs[j] = level(j + 4) * 0x10000 + level(j);
    }
    return pairs;
  }

  // One instruction looks up four bytes in a table of eight, so each half of a table takes one.
  __device__ Pairs by_bytes(uint32_t word) const {
    word = pick_bytes(word, 0, 0x3120);  // Now each half has two whole pairs.
    uint32_t entries = word & 0x77777777, halves = mask_and_set(word >> 1, 0x44444444, 0x32103210);
    const auto look_up = [&](const uint32_t (&table)[4]) {
      return pick_bytes(pick_bytes(table[0], table[1], entries),
                        pick_bytes(table[2], table[3], entries), halves);
    };
    Pairs pairs;
#pragma unroll
    for (int j = 0; j < 4; j += 2, entries >>= 16, halves >>= 16) {
      const uint32_t low = look_up(low_), high = look_up(high_);
      pairs[j] = pick_bytes(low, high, 0x6240);
      pairs[j + 1] = pick_bytes(low, high, 0x7351);
    }
    return pairs;
  }

 private:
  uint32_t low_[4] = {}, high_[4] = {}, own_ = 0;  // The levels' bytes, and this lane's level.
};

template <Format kFormat>
constexpr int kWordsPerStep = kFormat == Format::kInt8 || kFormat == Format::kFp8 ? 2 : 1;

// In float16, 8-bit levels come in units of 2^-7, and their scales are that much larger. Otherwise
// the scales of ordinary weights would be subnormal.
template <class T, Format kFormat>
constexpr int kUnit = std::is_same_v<T, Float16> && kWordsPerStep<kFormat> == 2 ? -7 : 0;

// What `levels` adds to an int4 code, which is its value plus 8.
template <class T>
__device__ uint32_t offset_of(int zero_point) {
  return twice(8 + zero_point) + (integer_base<T>(0) | kSignBits);
}

// The levels of one step, in any other format. Pair j belongs to the output j % 2, and gets its
// offset.
template <class T, Format kFormat>
__device__ Pairs levels(const Values<uint32_t, kWordsPerStep<kFormat>>& words,
                        const Values<uint32_t, 2>& offsets) {
  constexpr uint32_t kBase = integer_base<T>(kUnit<T, kFormat>), kOne = power_of_two<T>(0);
  Pairs pairs;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if constexpr (kFormat == Format::kInt4) {
      const uint32_t biased = mask_and_set(words[0] >> 4 * j, twice(0xf), kBase);
      pairs[j] = fma_pairs<T>(biased, kOne, offsets[j % 2]);
    } else if constexpr (kFormat == Format::kMxfp4) {
      const uint32_t tiny = as_wider_float<T, 4>(words[0] << (12 - 4 * j), 2);
      pairs[j] = multiply_pairs<T>(tiny, power_of_two<T>(kExponentBias<T> - 1));
    } else if constexpr (kFormat == Format::kInt8) {
      // In two's complement, the top bit is subtracted from the other seven.
      const uint32_t word = words[j / 2] >> 8 * (j % 2);
      pairs[j] = fma_pairs<T>(mask_and_set(word, twice(0x7f), kBase), kOne,
                              mask_and_set(word, twice(0x80), kBase | kSignBits));
    } else if constexpr (kFormat == Format::kFp8) {
      const uint32_t tiny = as_wider_float<T, 8>(words[j / 2] << 8 * (1 - j % 2), 4);
      pairs[j] = multiply_pairs<T>(tiny, power_of_two<T>(kExponentBias<T> - 7 + kUnit<T, kFormat>));
    }
  }
  return pairs;
}

}  // namespace jaxkern::quantized
