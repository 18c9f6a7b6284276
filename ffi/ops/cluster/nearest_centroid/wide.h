// What the kernels of the search on tensor cores take.
#pragma once

#include "cuda/mma/tile_array.h"
#include "ops/cluster/nearest_centroid/problem.h"

namespace jaxkern::cluster {

constexpr int kCentroidTile = 128, kChunkBytes = 128;
constexpr int kStages = 3;  // The chunks of centroids that wide.cuh keeps in flight.

// The centroids are [count, chunks * kChunkBytes]. Only float32 points have a centre.
template <class T>
struct NearestWide {
  Batch batch;
  int points, width, count, chunks;
  Items<const T> x, centroids;
  Items<const float> bias, center;
  Items<int32_t> labels;
  bool are_points_aligned, are_centroids_aligned;  // Whether their rows are whole packs.
};

constexpr int kConsumerTiles = 2, kConsumerPoints = kConsumerTiles * kTileSize;

template <class T>
struct PipelinedSearch {
  TileArray<T> points, centroids;
  Items<const float> bias;
  Items<int32_t> labels;
  Batch batch;
  int tasks;  // For each item. A task is the points that a block holds at once.
};

template <class T>
struct SecondLook {
  Batch batch;
  int points, width, centroid_count;
  Items<const T> x;
  Items<const float> centroids;  // Neither rounded nor padded.
  Items<const bool> is_crowded;
  Items<int32_t> labels;
  unsigned blocks;  // For each item.
};

}  // namespace jaxkern::cluster
