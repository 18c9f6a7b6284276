// Writes out the transpose of a weight in 16 bits, for a matmul of many rows.
//
// A block is one warpgroup. It copies a few squares that follow each other along the inputs into
// shared memory, and each warp writes its 16 outputs of them.
#pragma once

#include "cuda/template.cuh"
#include "ops/quantized/matmul/square.cuh"

namespace jaxkern::quantized {

template <class Config>
constexpr Block kWidenWeightsBlock = {kWarpgroupSize, kWidenedSquares * sizeof(Square<Config>)};

template <class Config>
JAXKERN_KERNEL widen_weights(const Widen<typename Config::T>& p) {
  const PackedWeights& weights = p.weights;
  auto* const squares = dynamic_shared_memory<Square<Config>>();
  const unsigned runs = ceil_div(weights.input_tiles, kWidenedSquares);
  const unsigned columns = ceil_div(weights.output_tiles, kSquareTiles);
  const int first = blockIdx.x % runs * kWidenedSquares;
  const int output_tile = blockIdx.x / runs % columns * kSquareTiles;
  const int64_t matrix = blockIdx.x / runs / columns;
  const typename Square<Config>::template Line<false> line(weights, matrix,
                                                           output_tile * kTileOutputs);
#pragma unroll
  for (int i = 0; i < kWidenedSquares; ++i) line.load_async(squares[i], first + i);
  const typename Square<Config>::Table table = {};
  cp_async_wait_all();
  __syncthreads();

  const int own_tile = output_tile + threadIdx.x / kWarpSize;
  if (own_tile >= weights.output_tiles) return;
  const int64_t inputs = int64_t{weights.input_tiles} * kTileInputs;
  const int64_t row =
      (matrix * weights.output_tiles + own_tile) * kTileOutputs + threadIdx.x % kWarpSize / 4;
  for (int i = 0; i < min(kWidenedSquares, weights.input_tiles - first); ++i) {
    const auto steps = squares[i].by_output(table);
    auto* const to = p.out + row * inputs + (first + i) * kTileInputs + threadIdx.x % 4 * 8;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int half = j / 2, step = j % 2 * 2;
      const Pairs &a = steps.steps[step], &b = steps.steps[step + 1];
      *reinterpret_cast<uint4*>(to + 8 * half * inputs + 16 * step) =
          bit_cast<uint4>(quad_transpose({a[half], a[half + 2], b[half], b[half + 2]}));
    }
  }
}

}  // namespace jaxkern::quantized
