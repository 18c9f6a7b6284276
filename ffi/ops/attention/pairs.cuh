// What holds for a single pair of a query and a key: whether it is visible, and its score.
//
// A Config may have the types MaskFunction and ScoreFunction, which _fuse/scalar.py generates.
#pragma once

#include "cuda/template.cuh"
#include "ops/attention/problem.h"

namespace jaxkern::attention {

template <class Config>
constexpr bool kHasMaskFunction = requires { typename Config::MaskFunction; };
template <class Config>
constexpr bool kHasScoreFunction = requires { typename Config::ScoreFunction; };

// One item's arrays, as a generated function asks for them.
struct CapturedItem {
  const Captured& captured;
  int item;

  template <class T>
  __device__ const T* get(int array) const {
    return captured.arrays[array].of<T>(item);
  }
};

template <class Config>
__device__ bool mask_shows(const Mask& mask, Pair pair) {
  bool is_shown = true;
  if constexpr (kHasMaskFunction<Config>) {
    Config::MaskFunction::run(CapturedItem{mask.captured, pair.item}, nullptr, nullptr, pair.head,
                              pair.query, pair.key, is_shown);
  }
  return mask.array ? is_shown & *mask.array.at<bool>(pair) : is_shown;
}

// `window` is that of the pair's item, with queries as the rows.
template <class Config>
__device__ bool is_visible(const AttentionOf<Config>& p, Position at, RowWindow window, Pair pair) {
  return window.begin(pair.query) <= pair.key && pair.key < window.end(pair.query) &&
         p.visibility.have_same_id(at, pair.query, pair.key) && mask_shows<Config>(p.mask, pair);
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

// The compiler removes whatever the caller does not use.
template <class Config>
__device__ __forceinline__ Score<Config> score_of(const AttentionOf<Config>& p, Pair pair, float x,
                                                  float bias) {
  Score<Config> z = {x, 1};
  if constexpr (kHasScoreFunction<Config>) {
#pragma unroll
    for (int read = kReads<Config>; read >= 0; --read) {
      float tangents[kReads<Config> + 1] = {};
      tangents[read] = 1;
      Config::ScoreFunction::run(CapturedItem{p.captured, pair.item}, tangents, z.read_offsets,
                                 pair.head, pair.query, pair.key, x, bias, z.value, z.slope,
                                 z.bias_slope, z.read_slopes[read]);
    }
  } else if (p.softcap != 0) {
    const float capped = tanhf(x / p.softcap);
    z = {__fmul_rn(p.softcap, capped), 1 - capped * capped};
  }
  return z;
}

// The tangent or the gradient of the element that a read loaded.
template <class Config>
__device__ float* derivative_at(const AttentionOf<Config>& p, int item, int read, int offset) {
  return p.d_captured.arrays[Config::ScoreFunction::array_of(read)].template of<float>(item) +
         offset;
}

// The part of dZ that does not come through X.
template <class Config>
__device__ float direct_tangent(const AttentionOf<Config>& p, int item, const Score<Config>& z,
                                float d_bias) {
  float sum = Config::kHasBiasTangent ? z.bias_slope * d_bias : -0.f;
  if constexpr (kReads<Config> > 0) {
#pragma unroll
    for (int read = 0; read < kReads<Config>; ++read) {
      sum +=
          z.read_slopes[read] * __ldg(derivative_at<Config>(p, item, read, z.read_offsets[read]));
    }
  }
  return sum;
}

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
