// What holds for a single pair of a query and a key: whether it is visible, and its score.
//
// A Config may have the types MaskFunction and ScoreFunction, which _fuse/scalar.py generates.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/attention/problem.h"

namespace jaxkern::attention {

template <class Config>
constexpr bool kHasMaskFunction = requires { typename Config::MaskFunction; };
template <class Config>
constexpr bool kHasScoreFunction = requires { typename Config::ScoreFunction; };

template <class T>
struct ReadOnly {
  const T* data;

  __device__ T operator[](int64_t i) const { return load_invariant(data + i); }
};

// One item's arrays, as a generated function asks for them. Finding a slice takes a conditional
// load, which the compiler would repeat for each pair, and with it all that depends on the slice.
class CapturedItem {
 public:
  __device__ CapturedItem(const Captured& captured, int item) {
#pragma unroll
    for (int i = 0; i < kMaxCaptured; ++i) arrays_[i] = captured.arrays[i].of<char>(item);
  }

  template <class T>
  __device__ T* pointer(int array) const {
    return static_cast<T*>(arrays_[array]);
  }
  template <class T>
  __device__ ReadOnly<T> get(int array) const {
    return {pointer<T>(array)};
  }

 private:
  void* arrays_[kMaxCaptured];
};

template <class Config>
class ItemMask {
 public:
  __device__ ItemMask(const Mask& mask, int item)
      : array_(mask.array),
        bools_(mask.array.slices.of<bool>(item)),
        inputs_(mask.captured, item) {}

  __device__ bool shows(Pair pair) const {
    bool is_shown = true;
    if constexpr (kHasMaskFunction<Config>) {
      Config::MaskFunction::run(inputs_, nullptr, nullptr, pair.head, pair.query, pair.key,
                                is_shown);
    }
    return array_ ? is_shown & array_shows(pair) : is_shown;
  }

  // For a caller that knows of an array. With no branch, many loads can be in flight.
  __device__ bool array_shows(Pair pair) const { return bools_[array_.offset_in_slice(pair)]; }

 private:
  const PairArray& array_;
  const bool* bools_;
  CapturedItem inputs_;
};

// A function from one item's Pair to whether it is visible.
template <class Config>
__device__ auto visibility_rule(const AttentionOf<Config>& p, int item) {
  const Position at = p.batch.locate(item);
  return
      [&p, at, window = p.visibility.window(at), mask = ItemMask<Config>(p.mask, item)](Pair pair) {
        return window.begin(pair.query) <= pair.key && pair.key < window.end(pair.query) &&
               p.visibility.have_same_id(at, pair.query, pair.key) && mask.shows(pair);
      };
}

template <class Config>
__device__ HeadScales scales_of(const AttentionOf<Config>& p, int item, int key_head) {
  if constexpr (Config::kHasScales) return p.scales[int64_t{item} * p.key_heads + key_head];
  return {.scores = p.scale,
          .d_products = p.scale,
          .d_scale = 0,
          .weights = 1,
          .out = 1,
          .d_query = p.scale,
          .d_key = p.scale,
          .d_value = 1};
}

// A read is a place where the score function loads from an array that is being differentiated.
template <class Config>
constexpr int kReads = 0;
template <class Config>
  requires kHasScoreFunction<Config>
constexpr int kReads<Config> = Config::ScoreFunction::kReads;

// Z, and its derivatives in X, in the bias, and in the element that each read loads.
template <class Config>
struct Score {
  float value, slope, bias_slope;
  float read_slopes[kReads<Config> + 1];  // An array cannot be empty.
  int read_offsets[kReads<Config> + 1];
};

// One item's score function. The compiler removes whatever the caller does not use.
template <class Config>
class ItemScores {
 public:
  __device__ ItemScores(const AttentionOf<Config>& p, int item)
      : softcap_(p.softcap), inputs_(p.captured, item), derivatives_(p.d_captured, item) {}

  __device__ __forceinline__ Score<Config> of(Pair pair, float x, float bias) const {
    Score<Config> z = {x, 1};
    if constexpr (kHasScoreFunction<Config>) {
#pragma unroll
      for (int read = kReads<Config>; read >= 0; --read) {
        float tangents[kReads<Config> + 1] = {};
        tangents[read] = 1;
        Config::ScoreFunction::run(inputs_, tangents, z.read_offsets, pair.head, pair.query,
                                   pair.key, x, bias, z.value, z.slope, z.bias_slope,
                                   z.read_slopes[read]);
      }
    } else if (softcap_ != 0) {
      const float capped = tanhf(x / softcap_);
      z = {__fmul_rn(softcap_, capped), 1 - capped * capped};
    }
    return z;
  }

  // The tangent or the gradient of the element that a read loaded.
  __device__ float* derivative_at(int read, int offset) const {
    return derivatives_.pointer<float>(Config::ScoreFunction::array_of(read)) + offset;
  }

  // The part of dZ that does not come through X.
  __device__ float direct_tangent(const Score<Config>& z, float d_bias) const {
    float sum = Config::kHasBiasTangent ? z.bias_slope * d_bias : -0.f;
    if constexpr (kReads<Config> > 0) {
#pragma unroll
      for (int read = 0; read < kReads<Config>; ++read) {
        sum += z.read_slopes[read] * __ldg(derivative_at(read, z.read_offsets[read]));
      }
    }
    return sum;
  }

 private:
  float softcap_;
  CapturedItem inputs_, derivatives_;
};

// The bias, or its tangent. An array that is absent is 0.
template <class Config>
__device__ float bias_at(const PairArray& bias, Pair pair) {
  return bias ? widen(*bias.at<typename Config::Bias>(pair)) : 0;
}

template <class T, class R>
__device__ const uint32_t* dropout_words(const Attention<T, R>& p, bool of_keys, int item,
                                         int head) {
  const int64_t length = padded_length(of_keys ? p.keys() : p.queries());
  return (of_keys ? p.dropout.key_words : p.dropout.query_words) +
         (int64_t{item} * p.heads + head) * length;
}

}  // namespace jaxkern::attention
