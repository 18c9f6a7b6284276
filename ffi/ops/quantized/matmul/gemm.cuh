// The matmul of problem.h for few rows, whose time is that of reading the codes.
//
// A block computes up to kRows rows and 64 kFeatureTiles features, over its split of the inner
// axis. It has kSlices warpgroups for each tile of features, which take turns along that axis. In a
// step, a warpgroup widens one square of weights into registers, and multiplies it by a tile of x.
// Every thread copies too, by cp.async, into a ring of stages that hold kSteps for each slice.
//
// Shared memory: the tiles of x, and then the squares. At the end it holds the slices' sums, which
// are added up and transposed through it.
#pragma once

#include "cuda/template.cuh"
#include "ops/quantized/matmul/square.cuh"

namespace jaxkern::quantized {

// Rows whose matrix is out of range get zeros.
struct RowTile {
  int matrix, start, size;
};

template <class Config>
struct GemmMemory {
  static constexpr int kWarpgroups = Config::kFeatureTiles * Config::kSlices;
  static constexpr int kFeatures = Config::kFeatureTiles * kTileSize;
  using Rows = SmemTile<typename Config::T, Config::kRows>;

  union {
    struct {
      Rows x[Config::kStages][Config::kSlices][Config::kSteps];
      Square<Config> weights[Config::kStages][kWarpgroups][Config::kSteps];
    } stages;
    float sums[Config::kSlices][Config::kRows][kFeatures + 4];  // The 4 spread a warp over banks.
    RowTile found;
  };
};

// Group g's tiles take the indices from g + start / kRows on, which no other group reaches. The
// rows before the first group, and those after the last, are groups too.
template <class Config, class T>
__device__ RowTile find_rows(const QuantizedGemm<T>& p, Position at, int index, RowTile& found) {
  constexpr int kRows = Config::kRows;
  if (!Config::kIsGrouped) return {0, index * kRows, min(kRows, p.rows - index * kRows)};
  const int matrices = p.weights.matrices;
  const auto edge = [&](int g) {
    if (g == 0 || g == matrices + 2) return g ? p.rows : 0;
    return clamped(p.bounds[at][min(2 * g - 2, 2 * matrices - 1)], 0, p.rows);
  };
  if (threadIdx.x == 0) found = {};
  __syncthreads();
  for (int g = threadIdx.x; g < matrices + 2; g += blockDim.x) {
    const int first = edge(g), end = edge(g + 1), tile = index - g - first / kRows;
    const int start = first + tile * kRows;
    if (tile >= 0 && start < end) found = {g - 1, start, min(kRows, end - start)};
  }
  __syncthreads();
  const RowTile rows = found;
  __syncthreads();
  return rows;
}

template <class Config>
constexpr Block kQuantizedGemmBlock = {GemmMemory<Config>::kWarpgroups * kWarpgroupSize,
                                       sizeof(GemmMemory<Config>), Config::kResident};

template <class Config>
JAXKERN_KERNEL quantized_gemm(const QuantizedGemm<typename Config::T>& p) {
  using T = typename Config::T;
  using Memory = GemmMemory<Config>;
  constexpr int kRows = Config::kRows, kStages = Config::kStages, kSlices = Config::kSlices;
  constexpr int kFeatureTiles = Config::kFeatureTiles, kRowsPerPass = kWarpgroupSize / 8;
  // With many rows the last GEMM of a stage is left running, so its tile is not free yet.
  constexpr int kBusyStages = kAreGemmsAsynchronous && kRows >= kTileSize ? 2 : 1;
  static_assert(kStages > kBusyStages);
  Memory& shared = *dynamic_shared_memory<Memory>();

  // Blocks that read the same weights are neighbours.
  const unsigned row_tile = blockIdx.x % p.row_tiles, column = blockIdx.x / p.row_tiles;
  const unsigned feature_block = column % p.feature_blocks, part = column / p.feature_blocks;
  const Position at = p.batch.locate(part / p.splits);
  const RowTile rows = find_rows<Config>(p, at, row_tile, shared.found);
  if (rows.size <= 0) return;

  const int warpgroup = warpgroup_index();
  const int own_tile = warpgroup % kFeatureTiles, slice = warpgroup / kFeatureTiles;
  const int feature_tile = feature_block * kFeatureTiles + own_tile;
  const int64_t matrix = (p.weights.sets == 1 ? 0 : at.group) * p.weights.matrices + rows.matrix;
  const int all_stages = ceil_div(p.inner, kSlices * Config::kSteps * kTileSize);
  const int split_stages = ceil_div(all_stages, p.splits), first = part % p.splits * split_stages;
  const bool has_matrix = unsigned(rows.matrix) < p.weights.matrices;
  const int stages = has_matrix ? min(split_stages, all_stages - first) : 0;

  const int own_row = own_tile * kRowsPerPass + thread_in_warpgroup() / kPacksPerTileRow;
  const int own_pack = threadIdx.x % kPacksPerTileRow;
  const int own_column = own_pack * kPackSize<T>;
  const T* const x =
      keep_in_register(p.x[at] + int64_t{rows.start + own_row} * p.inner + own_column);
  const typename Square<Config>::template Line<Config::kTransposed> line(p.weights, matrix,
                                                                         feature_tile);
  const int rows_left = pinned(rows.size - own_row);
  const unsigned x_steps = pinned(ceil_div(p.inner - own_column, kTileSize));
  const unsigned x_pack = pinned(own_row * kPacksPerTileRow + (own_pack ^ own_row % 8));
  const auto load = [&](int stage, int slot) {
#pragma unroll
    for (int i = 0; i < Config::kSteps && stage < stages; ++i) {
      const unsigned step = ((first + stage) * kSlices + slice) * Config::kSteps + i;
      line.load_async(shared.stages.weights[slot][warpgroup][i], step);
      // The rows past the last are left as they are, since they reach no result.
      auto* const to = shared.stages.x[slot][slice][i].packs[0] + x_pack;
#pragma unroll
      for (int row = 0; row < kRows; row += kFeatureTiles * kRowsPerPass) {
        if (row >= rows_left) continue;
        cp_async(to + row * kPacksPerTileRow, x + int64_t{row} * p.inner + step * kTileSize,
                 step < x_steps);
      }
    }
    cp_async_commit();
  };

#pragma unroll 1
  for (int stage = 0; stage < kStages - kBusyStages; ++stage) load(stage, stage);
  const typename Square<Config>::Table table = {};
  Accumulator<kRows> sums = {};
  fence_operands(sums);
#pragma unroll 1
  for (int stage = 0, slot = 0, free = kStages - kBusyStages; stage < stages; ++stage) {
    cp_async_wait<kStages - kBusyStages - 1>();
    fence_async_proxy();
    __syncthreads();
    load(stage + kStages - kBusyStages, free);
#pragma unroll
    for (int j = 0; j < Config::kSteps * Config::kTerms; ++j) {
      const int i = j / Config::kTerms, term = j % Config::kTerms;
      const Square<Config>& square = shared.stages.weights[slot][warpgroup][i];
      auto weights =
          Config::kTransposed ? square.by_input(table, term) : square.by_output(table, term);
      gemm_commit([&] { gemm_nt(sums, weights, shared.stages.x[slot][slice][i]); }, weights);
      gemm_wait<1>();
    }
    if (kBusyStages == 1) gemm_wait<0>();
    if (++slot == kStages) slot = 0;
    if (++free == kStages) free = 0;
  }
  gemm_wait<0>(sums);
  cp_async_wait_all();
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    const int feature = own_tile * kTileSize + sums.row_in_warpgroup(i % 2);
    shared.sums[slice][sums.first_column() + sums.offset(i / 2)][feature] = sums.at(i % 2, i / 2);
  }
  __syncthreads();
  constexpr int kQuads = Memory::kFeatures / 4;
  const int own_feature = threadIdx.x % kQuads * 4;
  const int feature = feature_block * Memory::kFeatures + own_feature;
  if (feature >= p.features) return;
  auto* const y = static_cast<typename Config::Result*>(p.y) + feature;
  for (int row = threadIdx.x / kQuads; row < rows.size; row += blockDim.x / kQuads) {
    Values<float, 4> total = {};
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const auto terms = reinterpret_cast<const Pack<float, 4>&>(shared.sums[i][row][own_feature]);
#pragma unroll
      for (int j = 0; j < 4; ++j) total[j] += terms.words[j];
    }
    store(y + (int64_t{part} * p.rows + rows.start + row) * p.features, total);
  }
}

}  // namespace jaxkern::quantized
