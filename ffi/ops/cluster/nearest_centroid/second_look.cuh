// Relabels the points whose centroid is crowded: close to another, yet far from the centre. Dot
// products cannot tell such centroids apart, so the point is compared with each crowded centroid by
// differences.
//
// A thread tests one point, which is all that usually happens. The warp then takes its crowded
// points in turn, with a lane for each centroid. There is no shared memory.
#pragma once

#include "cuda/template.cuh"
#include "ops/cluster/nearest_centroid/wide.h"

namespace jaxkern::cluster {

constexpr int kSecondLookThreads = 256;

template <class Config>
constexpr Block kSecondLookBlock = {.threads = kSecondLookThreads};

template <class Config>
JAXKERN_KERNEL second_look(const SecondLook<typename Config::T>& p) {
  using T = typename Config::T;
  const unsigned blocks = p.blocks;
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int lane = threadIdx.x % kWarpSize;
  const int own = blockIdx.x % blocks * kSecondLookThreads + threadIdx.x;
  const bool* const is_crowded = p.is_crowded[at];
  const int first_label = own < p.points ? p.labels[at][own] : p.centroid_count;
  const bool is_doubtful = first_label < p.centroid_count && is_crowded[first_label];
  for (unsigned left = __ballot_sync(kFullMask, is_doubtful); left; left &= left - 1) {
    const int point = own - lane + __ffs(left) - 1;
    const T* const x = p.x[at] + int64_t{point} * p.width;
    float best = INFINITY;
    int label = p.labels[at][point];
    for (int j = lane; j < p.centroid_count; j += kWarpSize) {
      if (!is_crowded[j]) continue;
      const float* const centroid = p.centroids[at] + int64_t{j} * p.width;
      float squared = 0;
      for (int i = 0; i < p.width; ++i) {
        const float difference = widen(x[i]) - centroid[i];
        squared += difference * difference;
      }
      if (squared < best) {
        best = squared;
        label = j;
      }
    }
    for (int distance = kWarpSize / 2; distance; distance /= 2) {
      const float other = __shfl_xor_sync(kFullMask, best, distance);
      const int other_label = __shfl_xor_sync(kFullMask, label, distance);
      if (other < best || (other == best && other_label < label)) {
        best = other;
        label = other_label;
      }
    }
    if (lane == 0) p.labels[at][point] = label;
  }
}

}  // namespace jaxkern::cluster
