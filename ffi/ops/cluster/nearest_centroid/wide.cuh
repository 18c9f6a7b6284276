// label = argmax over centroids of (point - center) . centroid + bias, on tensor cores.
//
// A block takes 128 points, and each of its two warpgroups 64. It multiplies them by each tile of
// 128 centroids, a chunk of columns at a time in a three-stage cp.async pipeline, and keeps each
// point's best score in registers.
//
// Shared memory: kStages chunks of centroids, then kPointSlots chunks of points. If all of the
// points' chunks fit, they are read once. Otherwise they are read again for each tile of centroids.
#pragma once

#include "ops/cluster/nearest_centroid/scores.cuh"

namespace jaxkern::cluster {

constexpr int kPointTile = kCentroidTile,
              kWideThreads = kPointTile / kWarpgroupRows * kWarpgroupSize;

template <class T>
using Chunk = SmemTile<T, kCentroidTile>;
static_assert(kChunkBytes == kPacksPerTileRow * kPackBytes);

template <class Config>
constexpr Block kWideSearchBlock = {
    kWideThreads, (kStages + Config::kPointSlots) * sizeof(Chunk<typename Config::T>), 2};

template <class Config>
JAXKERN_KERNEL wide_search(const NearestWide<typename Config::T>& p) {
  using T = typename Config::T;
  const unsigned blocks = (p.points + kPointTile - 1) / kPointTile;
  constexpr int kColumns = Chunk<T>::kColumns;
  Chunk<T>* const chunks = dynamic_shared_memory<Chunk<T>>();
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kPointTile;
  const bool points_are_resident = Config::kPointSlots >= p.chunks;

  struct Step {
    int tile = 0, chunk = 0, stage = 0;
  } now, ahead;
  const auto advance = [&](Step& step) {
    step.stage = step.stage + 1 < kStages ? step.stage + 1 : 0;
    if (++step.chunk == p.chunks) {
      step.chunk = 0;
      step.tile += kCentroidTile;
    }
  };
  const auto points_of = [&](Step step) {
    return chunks + kStages + (points_are_resident ? step.chunk : step.stage);
  };
  const auto load_chunk = [](Chunk<T>& to, const T* from, int64_t stride, int rows, int columns,
                             bool is_aligned) {
    if (is_aligned) {
      to.template load_async<kWideThreads>(from, stride, rows, columns);
    } else {
      to.template load_unaligned<kWideThreads>(from, stride, rows, columns);
    }
  };
  const auto load_next_chunk = [&] {
    const int64_t padded = int64_t{p.chunks} * kColumns;
    const int column = ahead.chunk * kColumns;
    if (ahead.tile < p.count) {
      load_chunk(chunks[ahead.stage], p.centroids[at] + ahead.tile * padded + column, padded,
                 kCentroidTile, kColumns, p.are_centroids_aligned);
      if (ahead.tile == 0 || !points_are_resident) {
        load_chunk(*points_of(ahead), p.x[at] + int64_t{first} * p.width + column, p.width,
                   p.points - first, p.width - column, p.are_points_aligned);
      }
    }
    cp_async_commit();
    advance(ahead);
  };

  BestScores best;
#pragma unroll 1
  for (int i = 1; i < kStages; ++i) load_next_chunk();
  for (int tile = 0; tile < p.count; tile += kCentroidTile) {
    Scores scores;
    start_from_bias(scores, p.bias[at] + tile);
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, advance(now)) {
      cp_async_wait<kStages - 2>();
      if constexpr (std::is_same_v<T, float>) {
        if (tile == 0 || !points_are_resident) {
          const auto center = load<4>(p.center[at] + chunk * kColumns + Chunk<T>::thread_column());
          points_of(now)->template for_thread_packs<kWideThreads>([&](auto& part, int) {
            auto x = part;
#pragma unroll
            for (int i = 0; i < 4; ++i) x.words[i] = round_to_tf32(x.words[i] - center.words[i]);
            part = x;
          });
        }
      }
      fence_async_proxy();
      __syncthreads();
      gemm_commit([&] { gemm_nt(scores, *points_of(now), chunks[now.stage], true); }, scores);
      load_next_chunk();
      gemm_wait<0>(scores);
    }
    best.update(scores, tile);
  }
  best.write(p.labels[at], first + warpgroup_index() * kWarpgroupRows, p.points);
}

}  // namespace jaxkern::cluster
