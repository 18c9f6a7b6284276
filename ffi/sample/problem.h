// Draws a token by rejection, so that top-p needs no sort. Python's definition takes the same
// steps.
//
// Every filter keeps a head of the ranking. A token is drawn from those that may still be in it,
// and is accepted if it passes top-p and min-p. If not, it and all below it are out.
//
// A draw is two races with exponential times, first among groups and then inside the winner. So it
// takes few random numbers, and rounding hardly ever changes who wins.
#pragma once

#include <limits>

#include "support/batch.h"
#include "top_k/key.h"

namespace jaxkern {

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
JAXKERN_INLINE float usable(T logit) {
  return clamped(widen(logit)) + 0.0f;
}

// The times of group i, and of a group's i-th token, in one round.
struct RaceTimes {
  float of_group, of_member;
};

struct Draw {
  uint32_t seed[2];
  float sharpness, top_p, min_p;  // Sharpness is 1 / temperature.
  int top_k;

  JAXKERN_INLINE bool is_decided(float peak) const {
    return sharpness == kInfinity || top_k == 1 || peak == -kInfinity;
  }

  JAXKERN_INLINE float weight(float z, float peak) const {
    return exponential((z - peak) * sharpness);
  }

  // Threefry-2x32 with 20 rounds, as JAX has it.
  JAXKERN_INLINE RaceTimes times(uint32_t i, uint32_t round) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[] = {seed[0], seed[1], seed[0] ^ seed[1] ^ 0x1bd11bda};
    uint32_t a = i + keys[0], b = round + keys[1];
    for (int step = 1; step <= 20; ++step) {
      const int by = kRotations[(step - 1) % 8];
      a += b;
      b = (b << by | b >> (32 - by)) ^ a;
      if (step % 4 == 0) a += keys[step / 4 % 3], b += keys[(step / 4 + 1) % 3] + step / 4;
    }
    return {time_of(a), time_of(b)};
  }

  // `row` knows its weights: weigh(floor) sums those of the keys from `floor` up, for each group
  // and in all, and race(floor, round) then draws one of these keys. `total` is weigh(floor).
  template <class Row>
  JAXKERN_INLINE int token(Row& row, Key floor, float total) const {
    const float nucleus = top_p * total;
    for (uint32_t round = 0;; ++round) {
      const int drawn = row.race(floor, round);
      const float z = row.logit(drawn);
      const bool is_likely = weight(z, row.peak) >= min_p;
      if (is_likely && top_p >= 1) return drawn;
      const float over = row.weigh(floor = key_of(z, drawn) + 1);
      if (!(over > 0) || (is_likely && over < nucleus)) return drawn;
    }
  }

 private:
  // Short times win, and they get all of a float's precision.
  JAXKERN_INLINE static float time_of(uint32_t bits) {
    return -log1pf(-fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f));
  }
};

template <class T>
struct Sample {
  Batch batch;
  int width;
  Items<const T> logits;
  Items<const int32_t> seed, top_k;
  Items<const float> sharpness, top_p, min_p;
  Items<int32_t> token;

  JAXKERN_INLINE Draw draw(Position at) const {
    const int k = top_k ? *top_k[at] : width;
    return {{uint32_t(seed[at][0]), uint32_t(seed[at][1])},
            *sharpness[at],
            top_p ? *top_p[at] : 1,
            min_p ? *min_p[at] : 0,
            k < 1 ? 1 : k};
  }
};

}  // namespace jaxkern
