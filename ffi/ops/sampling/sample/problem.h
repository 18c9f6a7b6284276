// Rejection sampling of a token, so that top-p needs no sort. The definition in Python takes the
// same steps, so a key gives the same token everywhere.
//
// Every filter keeps a prefix of the ranking. A token is drawn from those that may still be in that
// prefix, and is accepted if it passes top-p and min-p. If not, it and all below it are removed.
//
// A draw is the Gumbel-max trick, argmax of weight / Exponential(1), applied twice: among groups of
// tokens, and then within the chosen group. That takes few random numbers, and rounding hardly ever
// changes the result.
#pragma once

#include <limits>

#include "common/batch.h"
#include "ops/sampling/top_k/key.h"

namespace jaxkern::sampling {

// Token i is in group i % kTokenGroups. Changing this would change every key's token.
constexpr int kTokenGroups = 1024;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// NaN is masked, and the largest float stands in for infinity.
JAXKERN_INLINE float clamped(float z) {
  constexpr float kLargest = std::numeric_limits<float>::max();
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(z, -kInfinity), kLargest);
#else
  return z != z ? -kInfinity : z < kLargest ? z : kLargest;
#endif
}

// The two zeros get the same key.
template <class T>
JAXKERN_INLINE float sanitized(T logit) {
  return clamped(widen(logit)) + 0.0f;
}

// Exponential random numbers for group i, and for a group's i-th token, in one round.
struct Exponentials {
  float of_group, of_member;
};

struct Sampling {
  uint32_t seed[2];
  float inverse_temperature, top_p, min_p;
  int top_k;

  JAXKERN_INLINE bool is_greedy(float row_max) const {
    return inverse_temperature == kInfinity || top_k == 1 || row_max == -kInfinity;
  }

  JAXKERN_INLINE float weight(float z, float row_max) const {
    return fast_exp((z - row_max) * inverse_temperature);
  }

  // Threefry-2x32 with 20 rounds, as JAX has it.
  JAXKERN_INLINE Exponentials exponentials(uint32_t i, uint32_t round) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[] = {seed[0], seed[1], seed[0] ^ seed[1] ^ 0x1bd11bda};
    uint32_t a = i + keys[0], b = round + keys[1];
    for (int step = 1; step <= 20; ++step) {
      const int by = kRotations[(step - 1) % 8];
      a += b;
      b = (b << by | b >> (32 - by)) ^ a;
      if (step % 4 == 0) {
        a += keys[step / 4 % 3];
        b += keys[(step / 4 + 1) % 3] + step / 4;
      }
    }
    return {to_exponential(a), to_exponential(b)};
  }

  // row.sum_weights(threshold) sums the weights of the keys from `threshold` up, for each group and
  // in total. row.draw_token(threshold, round) then draws one of those keys. `total` is the first
  // sum.
  template <class Row>
  JAXKERN_INLINE int token(Row& row, Key threshold, float total) const {
    const float nucleus_weight = top_p * total;
    for (uint32_t round = 0;; ++round) {
      const int drawn = row.draw_token(threshold, round);
      const float z = row.logit(drawn);
      const bool passes_min_p = weight(z, row.row_max) >= min_p;
      if (passes_min_p && top_p >= 1) return drawn;
      threshold = key_of(z, drawn) + 1;
      const float above = row.sum_weights(threshold);
      if (!(above > 0) || (passes_min_p && above < nucleus_weight)) return drawn;
    }
  }

  // The log of a token's probability among those that the filters keep. `threshold` and `total` are
  // those that token() started with.
  template <class T, class Row>
  JAXKERN_INLINE float log_prob(Row& row, Key threshold, float total, int drawn) const {
    const auto weight_from = [&](uint32_t order) {
      return row.sum_weights(max_key(threshold, Key{order} << 32));
    };
    const auto weight_of = [&](uint32_t order) {
      return weight(from_ordered_bits(order), row.row_max);
    };
    const uint32_t highest = ordered_bits(sanitized(row.row_max)),
                   lowest = ordered_bits(-kInfinity);
    float kept = total;
    if (min_p > 0) {
      const auto fails = [&](uint32_t x) {
        return x <= lowest || (x < highest && weight_of(x) < min_p);
      };
      kept = weight_from(last_where(fails, 1) + 1);
    }
    if (const float wanted = top_p * total; top_p < 1 && wanted <= kept) {
      // The nucleus ends among the tokens of one value. Values of T differ by at least kStep.
      constexpr uint32_t kStep = sizeof(T) > 2                 ? 1
                                 : std::is_same_v<T, BFloat16> ? 1 << 16
                                                               : 1 << 13;
      const auto is_enough = [&](uint32_t x) {
        return x <= lowest || (x <= highest && weight_from(x) >= wanted);
      };
      const uint32_t last = last_where(is_enough, kStep);
      const float above = weight_from(last + kStep),
                  each = weight_of(last >> 31 ? last : last + kStep - 1);
      const float ties = fmaxf(ceilf((wanted - above) / each), 1);
      kept = fminf(fminf(kept, weight_from(last)), above + each * ties);
    }
    return fminf((row.logit(drawn) - row.row_max) * inverse_temperature - logf(kept), 0);
  }

 private:
  // The largest multiple of `step`, a power of two, of which a condition holds that 0 meets.
  template <class Condition>
  JAXKERN_INLINE static uint32_t last_where(Condition holds, uint32_t step) {
    uint32_t last = 0;
    for (uint32_t bit = 1u << 31; bit >= step; bit >>= 1) last |= holds(last | bit) ? bit : 0;
    return last;
  }

  // The smallest values decide the draw, and log1p gives those a float's full precision.
  JAXKERN_INLINE static float to_exponential(uint32_t bits) {
    return -log1pf(-fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f));
  }
};

template <class T>
struct Sample {
  Batch batch;
  int width;
  Items<const T> logits;
  Items<const int32_t> seed, top_k;
  Items<const float> inverse_temperature, top_p, min_p;
  Items<int32_t> token;
  Items<float> log_prob;  // Optional.

  JAXKERN_INLINE Sampling sampling(Position at) const {
    const int k = top_k ? *top_k[at] : width;
    return {{uint32_t(seed[at][0]), uint32_t(seed[at][1])},
            *inverse_temperature[at],
            top_p ? *top_p[at] : 1,
            min_p ? *min_p[at] : 0,
            k < 1 ? 1 : k};
  }
};

}  // namespace jaxkern::sampling
