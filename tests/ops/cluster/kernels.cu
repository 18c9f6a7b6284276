// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/cluster/nearest_centroid/narrow.cuh"
#include "ops/cluster/nearest_centroid/pipelined.cuh"
#include "ops/cluster/nearest_centroid/second_look.cuh"
#include "ops/cluster/nearest_centroid/wide.cuh"

using namespace jaxkern;

__global__ void nearest(const float* x, const float* centroids, const float* bias,
                        const float* center, int* labels, int n, int d, int k, int padded,
                        int slots) {
  nearest_wide_kernel<float>(
      {{1, 1}, n, d, k, padded / 32, {x}, {centroids}, {bias}, {center}, {labels}}, gridDim.x,
      slots, {d % 4 == 0, d % 4 == 0});
}

__global__ void pipelined(const __half* x, const __half* centroids, const float* bias, int* labels,
                          int n, int d, int k, int point_stages, int centroid_stages) {
  const auto tiled = [](const __half* data, int rows, int columns) {
    return TileArray<Float16>{{}, {(Float16*)data}, columns, columns, 1, rows, columns};
  };
  const int tasks = ceil_div(n, consumers_in(blockDim.x) * kConsumerPoints);
  nearest_pipelined_kernel<Float16, 2>({tiled(x, n, d),
                                        tiled(centroids, k, 2 * kTileSize),
                                        {bias},
                                        {labels},
                                        {1, 1},
                                        tasks,
                                        point_stages,
                                        centroid_stages});
}

__global__ void second_look(const float* x, const float* centroids, const bool* is_crowded,
                            int* labels, int n, int d, int k) {
  second_look_kernel<float>({{1, 1}, n, d, k, {x}, {centroids}, {is_crowded}, {labels}}, gridDim.x);
}

__global__ void nearest_narrow(const float* x, const float* centroids, int* labels, int n, int d,
                               int k) {
  nearest_narrow_kernel<float, 4, 3>({{1, 1}, n, d, k, {x}, {centroids}, {labels}}, gridDim.x);
}
