// Fits a grouped GEMM to the card, and launches its two kernels.
#pragma once

#include <algorithm>

#include "cuda/mma/tensor_map.cuh"
#include "ops/experts/grouped_gemm/kernels.cuh"

namespace jaxkern {

// Enough for every form. Each group has at most one tile that is not full.
inline int64_t plan_capacity(int64_t items, int64_t groups, int64_t rows) {
  return items * (groups + rows / kTileSize);
}

inline int64_t plan_words(int64_t capacity) {
  return (sizeof(PlanHeader) + capacity * sizeof(PlanEntry)) / sizeof(int32_t);
}

// `p` lacks its schedule and its stages. With `fills_gaps`, rows outside all groups become zeros.
template <GemmForm kForm, class T>
void launch_grouped_gemm(GroupedGemm<T> p, GroupBounds groups, int32_t* workspace, bool fills_gaps,
                         cudaStream_t stream) {
  const auto kernel = grouped_gemm_kernel<T, kForm>;
  const unsigned threads = max_block_threads(kernel);
  const GemmLayout layout = {consumers_in(threads)};
  p.stages = stages_for(layout, max_shared_bytes());
  const size_t shared_bytes = layout.shared_bytes(p.stages);
  // Only the build for Hopper has two consumers, and only it can multicast.
  const int pairs = layout.consumers > 1 ? resident_clusters(kernel, threads, shared_bytes, 2) : 0;
  const int cluster = pairs ? 2 : 1, block_rows = layout.consumers * kTileSize;

  const int64_t capacity = plan_capacity(groups.batch.size(), groups.groups, groups.rows);
  const int64_t column_tiles = ceil_div(p.out.columns, kBlockColumns);
  const int64_t row_tiles = ceil_div(p.out.rows, block_rows * cluster);
  const int64_t tickets =
      column_tiles * (kForm == GemmForm::kRhs ? groups.batch.groups * groups.groups * row_tiles
                                              : ceil_div(capacity, cluster));
  if (std::max(tickets, capacity) > INT32_MAX - 2 * kMaxClusters) {
    throw std::invalid_argument("the batch is too large; split it");
  }
  p.schedule = {
      .groups = groups,
      .header = reinterpret_cast<PlanHeader*>(workspace),
      .capacity = int(capacity),
      .block_rows = block_rows,
      .cluster = cluster,
      .column_tiles = int(column_tiles),
      .column_step = p.out.column_step(),
      .band = (kForm != GemmForm::kRhs && column_tiles <= kMaxLowBandColumnTiles ? kLowBandTiles
                                                                                 : kBandTiles) /
              cluster,
      .steps = int(ceil_div(p.a.columns, kTileSize)),
      .row_tiles = int(row_tiles)};

  const Gaps gaps = {
      p.out.wide ? reinterpret_cast<uint4*>(p.out.wide) : reinterpret_cast<uint4*>(p.out.narrow),
      p.out.destinations, p.out.columns / (p.out.wide ? kPackSize<float> : kPackSize<T>)};
  const int64_t gap_blocks =
      fills_gaps && gaps.out ? groups.batch.size() * ceil_div(groups.rows, kGapRows) : 0;
  launch(plan_gemm_kernel, {1 + gap_blocks, kPlanThreads, 2 * sizeof(int)}, stream, p.schedule,
         kForm, gaps);
  const int64_t clusters =
      std::min<int64_t>({tickets, pairs ? pairs : multiprocessor_count(), kMaxClusters});
  launch(kernel, {clusters * cluster, threads, shared_bytes, unsigned(cluster)}, stream, p);
}

}  // namespace jaxkern
