// A block takes a row, and a thread a group of its tokens. It reads the row once to weigh it, and
// once for each draw that top-p must judge.
#pragma once

#include "sample/problem.h"
#include "top_k/select.cuh"

namespace jaxkern {

template <class T>
struct TokenRow {
  static constexpr int kInFlight = 16;

  const T* logits;
  int width;
  Draw draw;
  float peak = 0;
  float mass = 0, own_peak = kInfinity;  // Of this thread's group.

  __device__ float logit(int i) const { return usable(logits[i]); }

  // Calls use(first, z) on runs of this thread's group, which are padded with -inf.
  template <class Use>
  __device__ void for_each_run(Use use) const {
    const auto run = [&]<bool kWhole>(int first) {
      const T* const from = pinned(logits + first);
      const auto has = [&](int j) { return kWhole || j * kTokenGroups < width - first; };
      Unwidened<T> loaded[kInFlight] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (has(j)) loaded[j] = Unwidened<T>::load(from + j * kTokenGroups);
      }
      Values<float, kInFlight> z;
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) z[j] = has(j) ? clamped(widen(loaded[j])) : -kInfinity;
      use(first, z);
    };
    int first = threadIdx.x;
    for (; (kInFlight - 1) * kTokenGroups < width - first; first += kInFlight * kTokenGroups) {
      run.template operator()<true>(first);
    }
    if (first < width) run.template operator()<false>(first);
  }

  // Finds the peak too, in the same pass. It starts finite, since -inf - -inf is NaN.
  __device__ float weigh_all() {
    own_peak = std::numeric_limits<float>::lowest();
    for_each_run([&](int, const auto& z) {
      const float previous = own_peak;
      for (const float value : z.at) own_peak = fmaxf(own_peak, value);
      float added = 0;
      for (const float value : z.at) added += draw.weight(value, own_peak);
      mass = mass * draw.weight(previous, own_peak) + added;
    });
    peak = team_max(own_peak);
    return team_sum(mass *= draw.weight(own_peak, peak));
  }

  __device__ float weigh(Key floor) {
    const float least = fmaxf(float_of(floor), -kInfinity);
    const unsigned last = index_of(floor);
    mass = 0;
    if (own_peak >= least) {
      for_each_run([&](unsigned first, const auto& z) {
        float best = -kInfinity, added = 0;
        for (const float value : z.at) best = fmaxf(best, value);
        if (best < least) return;
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          const bool passes = first + j * kTokenGroups <= last ? z[j] >= least : z[j] > least;
          if (passes) added += draw.weight(z[j], peak);
        }
        mass += added;
      });
    }
    return team_sum(mass);
  }

  __device__ int race(Key floor, uint32_t round) const {
    const float speed = mass / draw.times(threadIdx.x, round).of_group;
    const int group =
        index_of(team_largest(threadIdx.x < width ? key_of(speed, threadIdx.x) : kNoKey));
    Key best = kNoKey;
    for (int member = threadIdx.x; member < ceil_div(width - group, kTokenGroups);
         member += blockDim.x) {
      const int i = member * kTokenGroups + group;
      const float z = logit(i), weight = key_of(z, i) >= floor ? draw.weight(z, peak) : 0;
      best = larger(best, key_of(weight / draw.times(member, round).of_member, i));
    }
    return index_of(team_largest(best));
  }
};

// The block has a thread for each group that has a token.
template <class T>
__global__ void __launch_bounds__(kTokenGroups) sample_kernel(const Sample<T> p) {
  __shared__ Selector selector;
  const Position at = p.batch.locate(blockIdx.x);
  const Draw draw = p.draw(at);
  TokenRow<T> row = {p.logits[at], p.width, draw};
  int token = 0;
  Key floor = kNoKey;
  float total = 0;
  if (draw.top_k >= p.width && draw.sharpness != kInfinity) {
    total = row.weigh_all();
  } else {
    const auto keys =
        keys_of_row(row.logits, p.width, [](T logit, int i) { return key_of(usable(logit), i); });
    const Key own_best = largest_of(keys);
    token = index_of(team_largest(own_best));
    row.peak = row.logit(token);
    if (!draw.is_decided(row.peak)) {
      total = row.weigh(floor = selector.select(keys, p.width, draw.top_k, own_best));
    }
  }
  if (total > 0) token = draw.token(row, floor, total);
  if (threadIdx.x == 0) *p.token[at] = token;
}

}  // namespace jaxkern
