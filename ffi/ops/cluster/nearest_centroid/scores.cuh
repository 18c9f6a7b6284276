// The ends of a warpgroup's search on tensor cores: a tile's first scores, and the best of them.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "cuda/template.cuh"
#include "ops/cluster/nearest_centroid/wide.h"

namespace jaxkern::cluster {

using Scores = Accumulator<kCentroidTile>;

// `bias` is that of the tile's first centroid.
__device__ inline void start_from_bias(Scores& scores, const float* bias) {
  bias = keep_in_register(bias + Scores::first_column());
#pragma unroll
  for (int i = 0; i < Scores::kCount; i += 2) {
    const auto pair = load<2>(bias + Scores::offset(i)).values();
    scores.groups[i / 2] = {pair[0], pair[1], pair[0], pair[1]};
  }
}

// For a thread's two points, the best so far among its own columns.
class BestScores {
 public:
  __device__ void update(Scores& scores, int first_centroid) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int found = -1;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        // The maximum does not wait for the comparison, which halves the chain's latency.
        if (scores.at(half, i) > best_[half]) found = Scores::offset(i);
        best_[half] = fmaxf(best_[half], scores.at(half, i));
      }
      if (found >= 0) labels_[half] = first_centroid + Scores::first_column() + found;
    }
  }

  // The warpgroup's points start at `first`, and those from `count` on do not exist.
  __device__ void write(int32_t* labels, int first, int count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int distance = 1; distance < 4; distance *= 2) {
        const float score = __shfl_xor_sync(kFullMask, best_[half], distance);
        const int label = __shfl_xor_sync(kFullMask, labels_[half], distance);
        if (score > best_[half] || (score == best_[half] && label < labels_[half])) {
          best_[half] = score;
          labels_[half] = label;
        }
      }
      const int row = Scores::row_in_warpgroup(half);
      if (Scores::first_column() == 0 && row < count - first) labels[first + row] = labels_[half];
    }
  }

 private:
  static constexpr float kNone = -std::numeric_limits<float>::infinity();
  float best_[2] = {kNone, kNone};
  int labels_[2] = {};
};

}  // namespace jaxkern::cluster
