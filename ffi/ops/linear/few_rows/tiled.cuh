// The layer of problem.h, whose time is that of reading the weight. It computes y^T = weight^T x^T.
//
// A block has up to kRows rows and 64 kFeatureTiles features, over its split of the inner axis. It
// has kSlices warpgroups for each tile of features, which take turns along that axis. In a step, a
// warpgroup brings one square of weights into registers, and multiplies it by a tile of x. Every
// thread copies too, by cp.async, into a ring of stages that hold kSteps for each slice.
//
// Shared memory: the tiles of x, and then the squares. At the end it holds the slices' sums, which
// the blocks of a cluster read from one another.
#pragma once

#include "cuda/template.cuh"
#include "ops/linear/few_rows/dense_square.cuh"
#include "ops/linear/few_rows/epilogue.cuh"
#include "ops/quantized/matmul/square.cuh"

namespace jaxkern::linear {

using quantized::Format;

template <class Config>
using Square = std::conditional_t<Config::kIsDense, DenseSquare<Config>, quantized::Square<Config>>;

template <class Config, class T>
__device__ const auto& weights_of(const Part<T>& part) {
  if constexpr (Config::kIsDense)
    return part;
  else
    return part.packed;
}

template <class Config>
struct TiledMemory {
  static constexpr int kWarpgroups = Config::kFeatureTiles * Config::kSlices;

  union {
    struct {
      typename RowCopier<Config>::Tile x[Config::kStages][Config::kSlices][Config::kSteps];
      Square<Config> weights[Config::kStages][kWarpgroups][Config::kSteps];
    } stages;
    Sums<Config> sums;
    RowTile found;
  };
};

template <class Config>
constexpr Block kTiledRowsBlock = {TiledMemory<Config>::kWarpgroups * kWarpgroupSize,
                                   sizeof(TiledMemory<Config>), Config::kResident};

template <class Config>
JAXKERN_KERNEL tiled_rows(const FewRows<typename Config::T>& p) {
  using Memory = TiledMemory<Config>;
  constexpr int kRows = Config::kRows, kStages = Config::kStages, kSlices = Config::kSlices;
  constexpr int kFeatureTiles = Config::kFeatureTiles, kSteps = Config::kSteps;
  constexpr bool kIsRouted = Config::kRouting != Routing::kNone;
  constexpr bool kHasHalves = Config::kGating == Gating::kHalves;
  // With many rows the last GEMM of a stage is left running, so its tile is not free yet.
  constexpr int kBusyStages = kAreGemmsAsynchronous && kRows >= kTileSize ? 2 : 1;
  static_assert(kBusyStages == 1 || kSteps % 2 == 0, "that GEMM's registers would be written too");
  constexpr int kLoading = kStages - kBusyStages;
  static_assert(kLoading > 0 && (!kHasHalves || kFeatureTiles == 2));
  Memory& shared = *dynamic_shared_memory<Memory>();

  constexpr unsigned kSplits = Config::kSplits;
  const unsigned split = blockIdx.x % kSplits;
  const auto [item, row_tile, feature_block] = place_of<Config>(p, blockIdx.x / kSplits);
  const Position at = Config::kIsOneTile ? Position{} : p.batch.locate(item);
  const RowTile rows = find_rows<Config>(p, at, row_tile, shared.found);
  if (kIsRouted && rows.size <= 0) return;

  const auto& part = part_of<Config>(p, feature_block);
  const int first_feature = (feature_block - part.first_block) * kBlockFeatures<Config>;
  const int warpgroup = Memory::kWarpgroups == 1 ? 0 : warpgroup_index();
  const int own_tile = unsigned(warpgroup) % kFeatureTiles,
            slice = unsigned(warpgroup) / kFeatureTiles;
  const auto& own_part = kHasHalves ? p.parts[own_tile] : part;
  const int64_t matrix = (p.has_sets ? at.group : 0) * p.matrices + rows.matrix;
  const typename Square<Config>::template Line<Config::kTransposed> line(
      weights_of<Config>(own_part), matrix,
      own_part.first + first_feature + (kHasHalves ? 0 : own_tile * kTileSize));

  constexpr unsigned kAllStages = ceil_div(Config::kInner, kSlices * kSteps * kTileSize);
  const int first = split * kAllStages / kSplits;
  const bool has_matrix = !kIsRouted || unsigned(rows.matrix) < p.matrices;
  const int own_stages =
      kAllStages % kSplits ? (split + 1) * kAllStages / kSplits - first : kAllStages / kSplits;
  const int stages = has_matrix ? own_stages : 0;
  const auto first_step = [&](int stage) { return ((first + stage) * kSlices + slice) * kSteps; };
  const RowCopier<Config> copier(p, at, rows);
  const auto load = [&](int stage, int slot) {
#pragma unroll
    for (int i = 0; i < kSteps && stage < stages; ++i) {
      line.load_async(shared.stages.weights[slot][warpgroup][i], first_step(stage) + i);
      copier.load_async(shared.stages.x[slot][slice][i], first_step(stage) + i);
    }
    cp_async_commit();
  };

  std::conditional_t<kHasNorm<Config>, FoldedNorm<Config>, bool> norm;
  if constexpr (kHasNorm<Config>) {
    norm.load(p.norm, copier, first_step(0));
    norm.prefetch(p.norm);
  }
#pragma unroll 1
  for (int stage = 0; stage < kLoading; ++stage) load(stage, stage);
  const int64_t partial = Config::kCluster > 1 ? item : int64_t{item} * kSplits + split;
  Epilogue<Config> epilogue(p, part, has_matrix ? matrix : -1, partial * p.rows + rows.start,
                            rows.size, first_feature);
  epilogue.load_early();

  const typename Square<Config>::Table table = {};
  Accumulator<kRows> sums = {};
  fence_operands(sums);
#pragma unroll 1
  for (int stage = 0, slot = 0, free = kLoading; stage < stages; ++stage) {
    cp_async_wait<kLoading - 1>();
    if constexpr (kHasNorm<Config>) {
      norm.apply(copier, shared.stages.x[slot][slice]);
      norm.load(p.norm, copier, first_step(stage + 1));
    }
    fence_async_proxy();
    __syncthreads();
    load(stage + kLoading, free);
#pragma unroll
    for (int j = 0; j < kSteps * Config::kTerms; ++j) {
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
  if constexpr (kHasNorm<Config>) {
    norm.finish(
        [&](int row, float sum) { shared.sums[slice][row][kFeatureTiles * kTileSize] = sum; });
  }
  cluster_sync<Config::kCluster>();
  epilogue.write(shared.sums);
  cluster_finish<Config::kCluster>();
}

}  // namespace jaxkern::linear
