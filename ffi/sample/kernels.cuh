// A block takes a row, and a thread a group of its tokens. It reads the row once for the peak, once
// to weigh it, and once for each draw that top-p must judge.
#pragma once

#include "sample/problem.h"
#include "top_k/select.cuh"

namespace jaxkern {

template <class T>
struct TokenRow {
  const T* logits;
  int width;
  Draw draw;
  float peak;
  float mass = 0;  // Of this thread's group.

  __device__ float logit(int i) const { return usable(logits[i]); }

  __device__ float weight(float z, int i, Key floor) const {
    return key_of(z, i) >= floor ? draw.weight(z, peak) : 0;
  }

  __device__ float weigh(Key floor) {
    constexpr int kInFlight = 16;
    mass = 0;
    for (int first = threadIdx.x; first < width; first += kInFlight * kTokenGroups) {
      const T* const from = pinned(logits + first);
      Unwidened<T> loaded[kInFlight] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (j * kTokenGroups < width - first)
          loaded[j] = Unwidened<T>::load(from + j * kTokenGroups);
      }
      float added = 0;
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const float w = weight(usable(widen(loaded[j])), first + j * kTokenGroups, floor);
        if (j * kTokenGroups < width - first) added += w;
      }
      mass += added;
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
      best =
          larger(best, key_of(weight(logit(i), i, floor) / draw.times(member, round).of_member, i));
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
  const auto keys =
      keys_of_row(p.logits[at], p.width, [](T logit, int i) { return key_of(usable(logit), i); });
  const Key own_best = largest_of(keys);
  int token = index_of(team_largest(own_best));

  TokenRow<T> row = {p.logits[at], p.width, draw, usable(p.logits[at][token])};
  if (!draw.is_decided(row.peak)) {
    const bool has_top_k = draw.top_k < p.width;
    token =
        draw.token(row, has_top_k ? selector.select(keys, p.width, draw.top_k, own_best) : kNoKey);
  }
  if (threadIdx.x == 0) *p.token[at] = token;
}

}  // namespace jaxkern
