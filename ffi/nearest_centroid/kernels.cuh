// Both kernels keep a running best for each point, so no distance is ever stored.
#pragma once

#include <limits>

#include "nearest_centroid/problem.h"
#include "support/shared_tile.cuh"

namespace jaxkern {

constexpr int kNearestThreads = 128;
constexpr int kNarrowPoints = 4;  // A thread's, which share each load of a centroid.

// Tracking an index costs as much as a distance. So it is tracked for runs of centroids, and the
// best run is measured again. kUsed is how many of the kWidth columns need to be compared.
template <class T, int kWidth, int kUsed>
__global__ void __launch_bounds__(kNearestThreads)
    nearest_narrow_kernel(const NearestNarrow<T, kWidth> p, unsigned blocks) {
  using A = Wide<T>;
  constexpr A kFar = std::numeric_limits<A>::infinity();
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kNearestThreads * kNarrowPoints + threadIdx.x;
  const A* const centroids = p.centroids[at];

  A x[kNarrowPoints][kUsed], best[kNarrowPoints];
  int best_run[kNarrowPoints] = {};
#pragma unroll
  for (int i = 0; i < kNarrowPoints; ++i) {
    const T* const point =
        p.x[at] + int64_t{min(first + i * kNearestThreads, p.points - 1)} * p.width;
#pragma unroll
    for (int c = 0; c < kUsed; ++c) x[i][c] = c < p.width ? widen(point[c]) : 0;
    best[i] = kFar;
  }
  const auto distance = [&](int i, const Pack<A, kWidth>& centroid) {
    A sum = 0;
#pragma unroll
    for (int c = 0; c < kUsed; ++c) {
      const A difference = x[i][c] - centroid.words[c];
      sum = c ? fma(difference, difference, sum) : difference * difference;
    }
    return sum;
  };

  for (int run = 0; run < p.count; run += kCentroidRun) {
    A least[kNarrowPoints];
#pragma unroll
    for (int j = 0; j < kCentroidRun; ++j) {
      const auto centroid = load<kWidth>(centroids + int64_t{run} * kWidth + j * kWidth);
#pragma unroll
      for (int i = 0; i < kNarrowPoints; ++i) {
        least[i] = j ? fmin(least[i], distance(i, centroid)) : distance(i, centroid);
      }
    }
#pragma unroll
    for (int i = 0; i < kNarrowPoints; ++i) {
      if (least[i] < best[i]) best[i] = least[i], best_run[i] = run;
    }
  }
#pragma unroll
  for (int i = 0; i < kNarrowPoints; ++i) {
    int label = 0;
    A least = kFar;
#pragma unroll
    for (int j = 0; j < kCentroidRun; ++j) {
      const A found =
          distance(i, load<kWidth>(centroids + int64_t{best_run[i]} * kWidth + j * kWidth));
      if (found < least) least = found, label = best_run[i] + j;
    }
    if (first + i * kNearestThreads < p.points) p.labels[at][first + i * kNearestThreads] = label;
  }
}

constexpr int kPointTile = 128;  // Each warp has 32 points, and all centroids of a tile.

template <class T>
using Chunk = SharedTile<T, kCentroidTile, kChunkBytes / kPackBytes>;

// Shared memory has two chunks of centroids, then `point_slots` of points. If those are all of the
// points' chunks they are read once, and otherwise again for each tile of centroids.
template <class T>
__global__ void __launch_bounds__(kNearestThreads, 2)
    nearest_wide_kernel(const NearestWide<T> p, unsigned blocks, int point_slots, bool is_aligned) {
  static_assert(kPointTile == kCentroidTile);
  constexpr int kColumns = Chunk<T>::kColumns, kBands = 2, kGroups = kCentroidTile / 8;
  extern __shared__ uint4 chunk_memory[];
  Chunk<T>* const chunks = reinterpret_cast<Chunk<T>*>(chunk_memory);
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kPointTile, lane = threadIdx.x % kWarp;
  const int own_row = threadIdx.x / kWarp * kBands * 16;
  const bool points_stay = point_slots >= p.chunks;
  const auto points_at = [&](int chunk, int turn) {
    return chunks + 2 + (points_stay ? chunk : turn);
  };

  const auto request = [&](int tile, int chunk, int turn) {
    const int64_t padded = int64_t{p.chunks} * kColumns;
    chunks[turn].template request<kNearestThreads>(
        p.centroids[at] + tile * padded + chunk * kColumns, padded, kCentroidTile, kColumns);
    if (tile && points_stay) return;
    const T* const from = p.x[at] + int64_t{first} * p.width + chunk * kColumns;
    const int rows = p.points - first, columns = p.width - chunk * kColumns;
    is_aligned
        ? points_at(chunk, turn)->template request<kNearestThreads>(from, p.width, rows, columns)
        : points_at(chunk, turn)->template fill<kNearestThreads>(from, p.width, rows, columns);
  };

  float best[2 * kBands];
  int labels[2 * kBands] = {}, turn = 0;
  for (float& score : best) score = -std::numeric_limits<float>::infinity();
  request(0, 0, turn);
  for (int tile = 0; tile < p.count; tile += kCentroidTile) {
    Values<float, 4> scores[kBands][kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto bias = load<2>(p.bias[at] + tile + group * 8 + lane % 4 * 2).values();
      for (auto& band : scores) band[group] = {bias[0], bias[1], bias[0], bias[1]};
    }
    for (int chunk = 0; chunk < p.chunks; ++chunk, turn ^= 1) {
      Chunk<T>& points = *points_at(chunk, turn);
      await_copies();
      if constexpr (std::is_same_v<T, float>) {
        if (tile == 0 || !points_stay) {
          Chunk<T>::template for_own_packs<kNearestThreads>([&](int row, int pack) {
            const auto centre = load<4>(p.centre[at] + chunk * kColumns + pack * 4);
            auto x = points.packs[row][pack];
#pragma unroll
            for (int i = 0; i < 4; ++i) x.words[i] = nearest_tf32(x.words[i] - centre.words[i]);
            points.packs[row][pack] = x;
          });
        }
      }
      __syncthreads();
      const bool is_last = chunk + 1 == p.chunks;
      if (!is_last || tile + kCentroidTile < p.count) {
        request(is_last ? tile + kCentroidTile : tile, is_last ? 0 : chunk + 1, turn ^ 1);
      }
#pragma unroll
      for (int pack = 0; pack < kChunkBytes / kPackBytes; pack += 2) {
        const Values<uint32_t, 4> a[kBands] = {points.left(own_row, pack),
                                               points.left(own_row + 16, pack)};
#pragma unroll
        for (int group = 0; group < kGroups; group += 2) {
          const auto b = chunks[turn].right(group * 8, pack);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            multiply_add<T>(scores[band][group], a[band], b[0], b[1]);
            multiply_add<T>(scores[band][group + 1], a[band], b[2], b[3]);
          }
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * kBands; ++row) {
      int found = -1;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float score = scores[row / 2][i / 2][row % 2 * 2 + i % 2];
        if (score > best[row]) best[row] = score, found = i / 2 * 8 + i % 2;
      }
      if (found >= 0) labels[row] = tile + found + lane % 4 * 2;
    }
  }

#pragma unroll
  for (int row = 0; row < 2 * kBands; ++row) {
    for (int distance = 1; distance < 4; distance *= 2) {
      const float score = __shfl_xor_sync(kAllLanes, best[row], distance);
      const int label = __shfl_xor_sync(kAllLanes, labels[row], distance);
      if (score > best[row] || (score == best[row] && label < labels[row])) {
        best[row] = score, labels[row] = label;
      }
    }
    const int point = first + own_row + row * 8 + lane / 4;
    if (lane % 4 == 0 && point < p.points) p.labels[at][point] = labels[row];
  }
}

}  // namespace jaxkern
