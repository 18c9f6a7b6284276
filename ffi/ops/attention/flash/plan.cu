// Finds the range of columns that each tile of rows can see, and sorts the tiles by its length.
//
// With ids, a first kernel summarises each 64 of them. A tile of columns is outside the range only
// if the summaries rule out a common id. That is exact for sorted ids, and safe for any.

#include "ops/attention/flash/plan.h"

#include <algorithm>

namespace jaxkern {
namespace {

constexpr int kSummaryThreads = 128;
constexpr int kSectionTiles = 128;  // A block plans and sorts this many.
constexpr int kTileLanes = 8;  // They share a tile's searches, whose latency is all that they cost.

struct IdSide {
  Positions positions;
  PaddedIds padded;
};

// A warp has 64 positions. The padding repeats the last id.
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_ids_kernel(const Batch batch, const IdSide queries, const IdSide keys) {
  int64_t tile = (int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x) / kWarpSize;
  const auto summarize = [&](const IdSide& side) {
    const int tiles = padded_length(side.positions.count) / kTileSize,
              lane = threadIdx.x % kWarpSize;
    if (0 <= tile && tile < batch.size() * tiles) {
      const int32_t* const ids = side.positions.ids[batch.locate(tile / tiles)];
      const int first = tile % tiles * kTileSize + lane, last = side.positions.count - 1;
      const int a = ids[min(first, last)], b = ids[min(first + kWarpSize, last)];
      side.padded.ids[tile * kTileSize + lane] = a;
      side.padded.ids[tile * kTileSize + lane + kWarpSize] = b;
      const IdSummary summary = {__reduce_min_sync(kFullMask, min(a, b)),
                                 __reduce_max_sync(kFullMask, max(a, b)),
                                 __reduce_or_sync(kFullMask, 1u << (a & 31) | 1u << (b & 31))};
      if (lane == 0) side.padded.summaries[tile] = summary;
    }
    tile -= batch.size() * tiles;
  };
  summarize(queries);
  summarize(keys);
}

// Of one or two tiles of 64.
__device__ IdSummary summary_of(const IdSummary* summaries, int first, int count) {
  const IdSummary a = summaries[first / kTileSize], b = summaries[(first + count - 1) / kTileSize];
  return {min(a.low, b.low), max(a.high, b.high), a.residues | b.residues};
}

__device__ TilePlan plan_by_window(const AttentionPlan& p, RowWindow window, int first_row) {
  const int step = p.tile_columns, last_row = min(first_row + p.tile_rows, window.rows) - 1;
  const int begin = window.begin(first_row), end = window.end(last_row);
  if (last_row < first_row || begin >= end) return {.first_row = first_row, .window = window};
  const bool is_full = first_row + p.tile_rows <= window.rows;
  return {.first_row = first_row,
          .begin = begin & -step,
          .end = (end + step - 1) & -step,
          .interior_begin = (window.begin(last_row) + step - 1) & -step,
          .interior_end = is_full ? window.end(first_row) & -step : 0,
          .window = window};
}

template <class Combine>
__device__ int across_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kTileLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

__device__ int sum_across_lanes(int value) {
  return across_lanes(value, [](int a, int b) { return a + b; });
}

__device__ void narrow_by_ids(const AttentionPlan& p, int64_t item, TilePlan& tile) {
  const auto of_item = [&](PaddedIds ids, const Positions& positions) {
    return ids.summaries + item * (padded_length(positions.count) / kTileSize);
  };
  const IdSummary own =
      summary_of(of_item(p.row_ids, p.visibility.rows), tile.first_row, p.tile_rows);
  const IdSummary* const columns = of_item(p.column_ids, p.visibility.columns);
  const int step = p.tile_columns;
  int begin = tile.end, end = 0, interior_begin = tile.end, interior_end = 0, interior_size = 0;
  const int first = tile.begin + threadIdx.x % kTileLanes * step;
#pragma unroll 4
  for (int column = first; column < tile.end; column += kTileLanes * step) {
    const IdSummary other = summary_of(columns, column, step);
    if ((own.residues & other.residues) && other.low <= own.high && own.low <= other.high) {
      begin = min(begin, column);
      end = column + step;
    }
    if (other.low >= own.high && own.low >= other.high) {  // All ids are the same.
      interior_begin = min(interior_begin, column);
      interior_end = column + step;
      interior_size += step;
    }
  }
  const auto least = [](int a, int b) { return min(a, b); };
  const auto greatest = [](int a, int b) { return max(a, b); };
  begin = across_lanes(begin, least), interior_begin = across_lanes(interior_begin, least);
  end = across_lanes(end, greatest), interior_end = across_lanes(interior_end, greatest);
  interior_size = sum_across_lanes(interior_size);
  tile.begin = min(begin, end);
  tile.end = end;
  tile.interior_begin = max(tile.interior_begin, interior_begin);
  const bool is_contiguous = interior_end - interior_begin == interior_size;
  tile.interior_end = is_contiguous ? min(tile.interior_end, interior_end) : 0;
}

// Shared memory holds each tile's cost.
__global__ void __launch_bounds__(kSectionTiles* kTileLanes)
    plan_tiles_kernel(const AttentionPlan p) {
  int* const costs = dynamic_shared_memory<int>();
  const int tiles = p.row_tiles(), sections = (tiles + kSectionTiles - 1) / kSectionTiles;
  const int item = blockIdx.x / sections, first = blockIdx.x % sections * kSectionTiles;
  const int count = min(tiles - first, kSectionTiles), lane = threadIdx.x % kTileLanes;
  // Spare threads repeat the last tile, so that every lane takes part in the shuffles.
  const int own = min(int(threadIdx.x) / kTileLanes, count - 1);
  const bool writes = threadIdx.x == own * kTileLanes;
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.next_ticket = 0;

  // Under a causal mask, the last queries and the first keys cost most.
  const int index = p.visibility.is_transposed ? first + own : tiles - 1 - first - own;
  TilePlan tile = plan_by_window(p, p.visibility.window(p.batch.locate(item)), index * p.tile_rows);
  if (p.row_ids.ids) narrow_by_ids(p, item, tile);
  const int cost = tile.end - tile.begin;
  if (writes) costs[own] = cost;
  __syncthreads();
  int rank = 0;
  for (int i = lane; i < count; i += kTileLanes) {
    rank += costs[i] > cost || (costs[i] == cost && i < own);
  }
  rank = sum_across_lanes(rank);
  if (writes) p.tiles[int64_t{item} * tiles + first + rank] = tile;
}

}  // namespace

void summarize_ids(Batch batch, const Positions& queries, PaddedIds query_ids,
                   const Positions& keys, PaddedIds key_ids, cudaStream_t stream) {
  const int64_t warps =
      batch.size() * (padded_length(queries.count) + padded_length(keys.count)) / kTileSize;
  launch(summarize_ids_kernel, {ceil_div(warps * kWarpSize, kSummaryThreads), kSummaryThreads},
         stream, batch, {queries, query_ids}, {keys, key_ids});
}

void plan_tiles(const AttentionPlan& plan, cudaStream_t stream) {
  const int64_t blocks = plan.batch.size() * ceil_div(plan.row_tiles(), kSectionTiles);
  const int lanes = std::min(plan.row_tiles(), kSectionTiles) * kTileLanes;
  const unsigned threads = ceil_div(lanes, kWarpSize) * kWarpSize;
  launch(plan_tiles_kernel, {blocks, threads, kSectionTiles * sizeof(int)}, stream, plan);
}

}  // namespace jaxkern
