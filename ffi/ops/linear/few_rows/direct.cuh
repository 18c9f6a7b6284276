// The layer of problem.h for a 16-bit weight that is stored as [outputs, inputs].
//
// A block reads a few whole rows of the weight, so it needs no other block, and its reads are
// contiguous. Its warps take runs of the inner axis in turn, and load them from global memory
// straight into mma.sync fragments, 16 bytes a lane. That permutes the inputs, but in the same way
// for the weight and for x. Shared memory has only each warp's sums.
#pragma once

#include "cuda/template.cuh"
#include "ops/experts/activation.cuh"
#include "ops/linear/few_rows/rows.cuh"

namespace jaxkern::linear {

using experts::Gating;
using Words = Values<uint32_t, 4>;

// The diagonal of `squares` gets the sums of the squares of the rows.
template <class T>
__device__ void add_squares(Values<float, 4>& squares, const Pack<T, 8>& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    mma_sync<T>(squares, {x.words[i], 0, x.words[i + 1], 0}, x.words[i], x.words[i + 1]);
}

template <class Config>
constexpr Block kDirectRowsBlock = {Config::kWarps * kWarpSize, 0, Config::kResident};

// A lane has one row of the weight in each of kBands bands of eight. With a gated activation, the
// two bands are its arguments.
template <class Config>
JAXKERN_KERNEL direct_rows(const FewRows<typename Config::T>& p) {
  using T = typename Config::T;
  using Result = typename Config::Result;
  constexpr int kWarps = Config::kWarps, kLoads = Config::kLoads, kInner = Config::kInner;
  constexpr int kBands = Config::kBands, kRows = Config::kRows, kGroups = ceil_div(kRows, 8);
  constexpr bool kIsGated = Config::kGating != Gating::kNone;
  constexpr int kWidth = kIsGated ? 8 : 8 * kBands, kRun = 32 * kLoads;
  constexpr bool kIsRouted = Config::kRouting != Routing::kNone;
  alignas(8) __shared__ float sums[kWarps][16 + 1][8 * kGroups];  // The last are the squares.

  const auto [item, row_tile, feature_block] = place_of<Config>(p, blockIdx.x);
  const Position at = Config::kIsOneTile ? Position{} : p.batch.locate(item);
  RowTile unused;
  const RowTile rows = find_rows<Config>(p, at, row_tile, unused);
  const bool has_matrix = !kIsRouted || unsigned(rows.matrix) < p.matrices;
  const Part<T>& part = part_of<Config>(p, feature_block);
  const int first_column = (feature_block - part.first_block) * kWidth;
  const int width = Config::kGating == Gating::kInterleaved ? part.features / 2 : part.features;
  // The weight's row for one argument of the result in this column.
  const auto locate = [&](int column, int argument, auto address) {
    const Part<T>& own = Config::kGating == Gating::kHalves ? p.parts[argument] : part;
    const int feature = Config::kGating == Gating::kInterleaved ? 2 * column + argument : column;
    return address(own, int64_t{rows.matrix} * own.outputs + own.first + feature);
  };

  const int warp = threadIdx.x / kWarpSize, group = threadIdx.x % kWarpSize / 4;
  const int first_input = warp * kRun + threadIdx.x % 4 * 8;
  const T *weights[kBands], *x[kGroups];
#pragma unroll
  for (int i = 0; i < kBands; ++i) {
    const int column = min(first_column + group + (kIsGated ? 0 : 8 * i), width - 1);
    weights[i] =
        locate(column, i, [&](auto& own, int64_t row) { return own.dense + row * kInner; });
  }
#pragma unroll
  for (int i = 0; i < kGroups; ++i)
    x[i] = p.x[at] + int64_t{rows.source + min(8 * i + group, rows.size - 1)} * kInner;
  const auto exists = [&](int input) { return kInner % (kWarps * kRun) == 0 || input < kInner; };

  // Each thread finishes one result, and loads what that needs now.
  const int own_row = threadIdx.x / kWidth, own_column = threadIdx.x % kWidth;
  static_assert(kRows * kWidth <= kWarps * kWarpSize);
  const bool has_result = own_row < rows.size && first_column + own_column < width;
  const int64_t index =
      (int64_t{item} * p.rows + rows.start + own_row) * width + first_column + own_column;
  RawElement<Result> residual = {};
  RawElement<T> biases[2] = {};
  if (Config::kHasResidual && has_result)
    residual = residual.of(static_cast<const Result*>(p.residual)[index]);
#pragma unroll
  for (int i = 0; i < Config::kHasBias * (1 + kIsGated) && has_result && has_matrix; ++i) {
    biases[i] = locate(first_column + own_column, i,
                       [](auto& own, int64_t row) { return RawElement<T>::of(own.bias[row]); });
  }

  Values<float, 4> products[kGroups] = {}, squares[kGroups] = {};
#pragma unroll 1
  for (int run = 0; has_matrix && run < kInner; run += kWarps * kRun) {
    Words w[kLoads][2] = {};
#pragma unroll
    for (int i = 0; i < kLoads * kBands; ++i) {
      const int input = run + first_input + i / kBands * 32;
      w[i / kBands][i % kBands] =
          load_words<Config::kIsAligned>(weights[i % kBands] + input, exists(input));
    }
    // Without these, ptxas would delay some loads until others have arrived.
    __syncwarp();
    Words inputs[kLoads][kGroups];
#pragma unroll
    for (int i = 0; i < kLoads * kGroups; ++i) {
      const int input = run + first_input + i / kGroups * 32;
      auto pack = exists(input) ? pack_at(x[i % kGroups] + input) : Pack<T, 8>{};
      if constexpr (kHasNorm<Config>) {
        using Norm = typename Config::Norm;
        const auto norm =
            exists(input) ? pack_at(static_cast<const Norm*>(p.norm) + input) : Pack<Norm, 8>{};
        add_squares(squares[i % kGroups], pack);
        pack = times(pack, norm);
      }
      inputs[i / kGroups][i % kGroups] = bit_cast<Words>(pack);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kLoads * kGroups; ++i) {
      const int load = i / 2 / kGroups, g = i / 2 % kGroups, j = i % 2 * 2;
      const Words left = {w[load][0][j], w[load][1][j], w[load][0][j + 1], w[load][1][j + 1]};
      mma_sync<T>(products[g], left, inputs[load][g][j], inputs[load][g][j + 1]);
    }
  }

#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      store(&sums[warp][8 * band + group][8 * i + threadIdx.x % 4 * 2],
            Values<float, 2>{products[i][2 * band], products[i][2 * band + 1]});
    }
    if (kHasNorm<Config> && group / 2 == threadIdx.x % 4)
      sums[warp][16][8 * i + group] = group % 2 ? squares[i][1] : squares[i][0];
  }
  __syncthreads();
  if (!has_result) return;
  const auto total = [&](int column) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sum += sums[i][column][own_row];
    return sum;
  };
  const float scale = kHasNorm<Config> ? rsqrtf(total(16) * (1.0f / kInner) + p.eps) : 1;
  float y = total(own_column) * scale + widen(biases[0]);
  if constexpr (experts::kHasActivation<Config>) {
    y = experts::activate<Config>(y,
                                  kIsGated ? total(8 + own_column) * scale + widen(biases[1]) : y)
            .value;
  }
  static_cast<Result*>(part.y)[index] = narrow<Result>(y + widen(residual));
}

}  // namespace jaxkern::linear
