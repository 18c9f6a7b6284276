// The search of wide.cuh as a persistent, warp-specialised kernel, for many 16-bit points.
//
// A consumer takes two tiles of 64 points through all the centroids, so L2 serves those half as
// often. It searches one tile's scores while the GEMMs of the other's run.
//
// Shared memory: a ring of the consumers' points, a ring in which each stage is 64 columns of 128
// centroids, and the barriers of both.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/cluster/nearest_centroid/scores.cuh"

namespace jaxkern::cluster {

constexpr int kMaxPointStages = 2, kMaxCentroidStages = 8;
constexpr int kTilesPerStage = kCentroidTile / kTileSize;

struct SearchBarriers {
  PipelineBarriers<kMaxPointStages> points;
  PipelineBarriers<kMaxCentroidStages> centroids;
};

// Offsets count tiles.
struct SearchLayout {
  int consumers, chunks, point_stages = kMaxPointStages, centroid_stages = 0;

  constexpr SearchLayout(int consumers, int chunks, size_t available_bytes)
      : consumers(consumers), chunks(chunks) {
    if (shared_bytes(2 * chunks) > available_bytes) point_stages = 1;
    centroid_stages = stages_for([&](int stages) { return shared_bytes(stages); }, available_bytes,
                                 kMaxCentroidStages);
  }

  constexpr int points(int stage, int consumer = 0) const {
    return (stage * consumers + consumer) * kConsumerTiles * chunks;
  }
  constexpr int centroids(int stage) const { return points(point_stages) + stage * kTilesPerStage; }
  constexpr size_t shared_bytes(int stages) const {
    return centroids(stages) * kTileBytes + sizeof(SearchBarriers);
  }
};

template <class Config>
constexpr SearchLayout kSearchLayout = {Config::kConsumers, Config::kChunks, Config::kSharedBytes};

template <class Config>
constexpr Block kPipelinedSearchBlock = {
    pipeline_threads(Config::kConsumers),
    kSearchLayout<Config>.shared_bytes(kSearchLayout<Config>.centroid_stages), 1};

template <class Config>
JAXKERN_KERNEL pipelined_search(const PipelinedSearch<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kChunks = Config::kChunks;
  constexpr SearchLayout layout = kSearchLayout<Config>;
  SquareTile<T>* const tiles = dynamic_shared_memory<SquareTile<T>>();
  auto& barriers =
      *reinterpret_cast<SearchBarriers*>(tiles + layout.centroids(layout.centroid_stages));
  if (threadIdx.x == 0) {
    barriers.points.init(layout.consumers);
    barriers.centroids.init(layout.consumers);
  }
  __syncthreads();
  Pipeline points(barriers.points, layout.point_stages);
  Pipeline centroids(barriers.centroids, layout.centroid_stages);
  const auto for_tasks = [&](auto run) {
    for (int64_t task = blockIdx.x; task < p.batch.size() * p.tasks; task += gridDim.x) {
      const Position in_item = Batch{p.batch.size(), p.tasks}.locate(task);
      run(p.batch.locate(in_item.group), int(in_item.item) * Config::kConsumers * kConsumerPoints);
    }
  };

  const auto produce = [&](Position at, int first) {
    points.produce([&](MBarrier& full) {
      for (int i = 0; i < layout.points(1); ++i) {
        load_tile(tiles[layout.points(points.stage()) + i], p.points,
                  {at, 0, first + i / kChunks * kTileSize, i % kChunks * kTileSize}, full);
      }
    });
    for (int tile = 0; tile < p.centroids.rows; tile += kCentroidTile) {
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        centroids.produce([&](MBarrier& full) {
          for (int i = 0; i < kTilesPerStage; ++i) {
            load_tile(tiles[layout.centroids(centroids.stage()) + i], p.centroids,
                      {at, 0, tile + i * kTileSize, chunk * kTileSize}, full);
          }
        });
      }
    }
  };

  const auto consume = [&](int consumer, Position at, int first) {
    points.wait();
    const SquareTile<T>* const own = tiles + layout.points(points.stage(), consumer);
    // Starts the GEMMs of one tile of points.
    const auto multiply = [&](Scores& scores, int which, int tile) {
      Pipeline position = centroids;
      start_from_bias(scores, p.bias[at] + tile);
      const SquareTile<T>* chunks[kChunks];
#pragma unroll
      for (int i = 0; i < kChunks; ++i, position.advance()) {
        if (which == 0) position.wait();
        chunks[i] = tiles + layout.centroids(position.stage());
      }
      gemm_commit(
          [&] {
#pragma unroll
            for (int i = 0; i < kChunks; ++i) {
              gemm<Major::kK, Major::kK>(scores, own + which * kChunks + i, chunks[i], true);
            }
          },
          scores);
    };

    Scores scores[kConsumerTiles];
    BestScores best[kConsumerTiles];
    const int last = p.centroids.rows - kCentroidTile;
    const auto release_centroids = [&] {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) centroids.release();
    };
    multiply(scores[0], 0, 0);
    gemm_wait<0>(scores[0]);
    for (int tile = 0;; tile += kCentroidTile) {
      multiply(scores[1], 1, tile);
      best[0].update(scores[0], tile);
      gemm_wait_here<0>(scores[1]);
      release_centroids();
      if (tile == last) break;
      multiply(scores[0], 0, tile + kCentroidTile);
      best[1].update(scores[1], tile);
      gemm_wait_here<0>(scores[0]);
    }
    points.release();
    best[1].update(scores[1], last);
#pragma unroll
    for (int i = 0; i < kConsumerTiles; ++i) {
      best[i].write(p.labels[at], first + (consumer * kConsumerTiles + i) * kTileSize,
                    p.points.rows);
    }
  };

  specialize_warps([&] { for_tasks(produce); },
                   [&](int consumer) {
                     for_tasks([&](Position at, int first) { consume(consumer, at, first); });
                   });
}

}  // namespace jaxkern::cluster
