// A block multiplies its tile of points by each tile of centroids, a chunk of columns at a time,
// and keeps a running best for each point.
#pragma once

#include <limits>

#include "nearest_centroid/problem.h"
#include "support/warpgroup.cuh"

namespace jaxkern {

constexpr int kPointTile = kCentroidTile, kWideThreads = kPointTile / kWarpgroupRows * kWarpgroup;
constexpr int kStages = 3;

template <class T>
using Chunk = Panel<T, kCentroidTile>;
static_assert(kChunkBytes == kPanelPacks * kPackBytes);

struct Alignment {
  bool points, centroids;
};

// Shared memory has kStages chunks of centroids, then `point_slots` of points. If those are all of
// the points' chunks they are read once, and otherwise again for each tile of centroids.
template <class T>
__global__ void __launch_bounds__(kWideThreads, 2)
    nearest_wide_kernel(const __grid_constant__ NearestWide<T> p, unsigned blocks, int point_slots,
                        Alignment aligned) {
  using Scores = Product<kCentroidTile>;
  constexpr int kColumns = Chunk<T>::kColumns;
  extern __shared__ __align__(1024) char panel_memory[];
  Chunk<T>* const chunks = reinterpret_cast<Chunk<T>*>(panel_memory);
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kPointTile;
  const bool points_stay = point_slots >= p.chunks;

  struct Step {
    int tile = 0, chunk = 0, stage = 0;
  } now, ahead;
  const auto advance = [&](Step& step) {
    step.stage = step.stage + 1 < kStages ? step.stage + 1 : 0;
    if (++step.chunk == p.chunks) step.chunk = 0, step.tile += kCentroidTile;
  };
  const auto points_of = [&](Step step) {
    return chunks + kStages + (points_stay ? step.chunk : step.stage);
  };
  const auto bring = [](Chunk<T>& to, const T* from, int64_t stride, int rows, int columns,
                        bool is_aligned) {
    is_aligned ? to.template request<kWideThreads>(from, stride, rows, columns)
               : to.template fill<kWideThreads>(from, stride, rows, columns);
  };
  const auto request_ahead = [&] {
    const int64_t padded = int64_t{p.chunks} * kColumns;
    const int column = ahead.chunk * kColumns;
    if (ahead.tile < p.count) {
      bring(chunks[ahead.stage], p.centroids[at] + ahead.tile * padded + column, padded,
            kCentroidTile, kColumns, aligned.centroids);
      if (ahead.tile == 0 || !points_stay) {
        bring(*points_of(ahead), p.x[at] + int64_t{first} * p.width + column, p.width,
              p.points - first, p.width - column, aligned.points);
      }
    }
    commit_copies();
    advance(ahead);
  };

  float best[2];
  int labels[2] = {};
  for (float& score : best) score = -std::numeric_limits<float>::infinity();
#pragma unroll 1
  for (int i = 1; i < kStages; ++i) request_ahead();
  for (int tile = 0; tile < p.count; tile += kCentroidTile) {
    Scores scores;
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 2) {
      const auto bias =
          load<2>(p.bias[at] + tile + Scores::first_column() + Scores::offset(i)).values();
      scores.groups[i / 2] = {bias[0], bias[1], bias[0], bias[1]};
    }
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, advance(now)) {
      await_commits<kStages - 2>();
      if constexpr (std::is_same_v<T, float>) {
        if (tile == 0 || !points_stay) {
          const auto centre = load<4>(p.centre[at] + chunk * kColumns + Chunk<T>::own_column());
          points_of(now)->template for_own_parts<kWideThreads>([&](auto& part, int) {
            auto x = part;
#pragma unroll
            for (int i = 0; i < 4; ++i) x.words[i] = nearest_tf32(x.words[i] - centre.words[i]);
            part = x;
          });
        }
      }
      publish_panels();
      __syncthreads();
      start_products([&] { multiply_transposed(scores, *points_of(now), chunks[now.stage], true); },
                     scores);
      request_ahead();
      await_products<0>(scores);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int found = -1;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        if (scores.at(half, i) > best[half])
          best[half] = scores.at(half, i), found = Scores::offset(i);
      }
      if (found >= 0) labels[half] = tile + Scores::first_column() + found;
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for (int distance = 1; distance < 4; distance *= 2) {
      const float score = __shfl_xor_sync(kAllLanes, best[half], distance);
      const int label = __shfl_xor_sync(kAllLanes, labels[half], distance);
      if (score > best[half] || (score == best[half] && label < labels[half])) {
        best[half] = score, labels[half] = label;
      }
    }
    const int point = first + Scores::row(half);
    if (Scores::first_column() == 0 && point < p.points) p.labels[at][point] = labels[half];
  }
}

}  // namespace jaxkern
