// The numbers of the recurrent kernels, and how their lanes divide a matrix.
#pragma once

#include "cuda/template.cuh"
#include "ops/scan/linear_attention/recurrent.h"

namespace jaxkern::scan {

struct alignas(8) DualFloat {
  float value, tangent;

  __device__ friend DualFloat operator-(DualFloat a, DualFloat b) {
    return {a.value - b.value, a.tangent - b.tangent};
  }
  __device__ friend DualFloat operator*(DualFloat a, float b) {
    return {a.value * b, a.tangent * b};
  }
  __device__ friend DualFloat operator*(DualFloat a, DualFloat b) {
    return {a.value * b.value, fmaf(a.tangent, b.value, a.value * b.tangent)};
  }
};

template <class Number>
__device__ Number make_number(float value, float tangent) {
  if constexpr (std::is_same_v<Number, float>) {
    return value;
  } else {
    return {value, tangent};
  }
}

__device__ inline float result_of(float x) { return x; }
__device__ inline float result_of(DualFloat x) { return x.tangent; }

__device__ inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline DualFloat multiply_add(DualFloat a, DualFloat b, DualFloat c) {
  return {fmaf(a.value, b.value, c.value),
          fmaf(a.tangent, b.value, fmaf(a.value, b.tangent, c.tangent))};
}

// A reset is a decay of -0, which tells it from one that underflowed. Decays near 1 are multiplied
// thousands of times, so they need the accurate exponential.
__device__ inline float decay_of(float log_decay) {
  return log_decay <= std::numeric_limits<float>::lowest() ? -0.f : expf(log_decay);
}
__device__ inline DualFloat decay_of(DualFloat log_decay) {
  const float decay = decay_of(log_decay.value);
  return {decay, weighted(decay, log_decay.tangent)};
}
__device__ inline bool is_reset(float decay) { return __float_as_uint(decay) == 1u << 31; }
__device__ inline bool is_reset(DualFloat decay) { return is_reset(decay.value); }

// A thread's part of [kSteps, kWidth] elements of an array, on their way to shared memory.
template <class T, int kThreads, int kSteps, int kWidth>
class StepLoad {
 public:
  static constexpr int kCount = (kSteps * kWidth + kThreads - 1) / kThreads;

  __device__ static int step(int i) { return (i * kThreads + threadIdx.x) / kWidth; }
  __device__ static int column(int i) { return (i * kThreads + threadIdx.x) % kWidth; }

  // Starts all loads before any is used. So that they need no branch, indices are clamped, and an
  // absent array reads the start of `stand_in`.
  __device__ StepLoad(const Items<const T>& x, Position at, int64_t offset, int64_t stride,
                      int steps, int width, const void* stand_in)
      : width_(x ? width : 0) {
    const T* const first = x ? x[at] + offset : static_cast<const T*>(stand_in);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = x ? min(step(i), steps - 1) : 0;
      raw_[i] = load<1>(first + row * stride + min(column(i), max(width_, 1) - 1)).words[0];
    }
  }

  __device__ float or_zero(int i) const { return column(i) < width_ ? widen(raw_[i]) : 0; }
  // Columns past the width repeat the last one.
  __device__ float or_last(int i) const { return width_ ? widen(raw_[i]) : 0; }

 private:
  T raw_[kCount];
  int width_;
};

// kLanes neighbouring lanes, which take the packs of a vector in turn.
template <class Number, int kLanes>
struct LaneGroup {
  static_assert(kLanes >= kThreadLines);
  static constexpr int kPack = kPackBytes / sizeof(Number);

  __device__ static int lane() { return threadIdx.x % kLanes; }
  // Where this lane's element i is in the vector.
  __device__ static int index(int i) { return (i / kPack * kLanes + lane()) * kPack + i % kPack; }

  __device__ static Values<Number, kLaneElements> load(const Number* vector) {
    Values<float4, kLaneElements / kPack> packs;
#pragma unroll
    for (int i = 0; i < kLaneElements; i += kPack) {
      packs[i / kPack] = *reinterpret_cast<const float4*>(vector + index(i));
    }
    return bit_cast<Values<Number, kLaneElements>>(packs);
  }

  // Every lane gets the sums over the group.
  __device__ static Values<Number, kThreadLines> sum(Values<Number, kThreadLines> terms) {
    auto words = bit_cast<Values<float, sizeof(terms) / sizeof(float)>>(terms);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
      for (float& word : words.at) word += shuffle_xor(word, distance);
    }
    return bit_cast<decltype(terms)>(words);
  }

  // The first kThreadLines lanes each finish one line.
  __device__ static Number own(const Values<Number, kThreadLines>& lines) {
    Number found = lines[0];
#pragma unroll
    for (int j = 1; j < kThreadLines; ++j) found = lane() == j ? lines[j] : found;
    return found;
  }

 private:
  __device__ static float shuffle_xor(float word, int distance) {
    return __shfl_xor_sync(kFullMask, word, distance);
  }
};

}  // namespace jaxkern::scan
