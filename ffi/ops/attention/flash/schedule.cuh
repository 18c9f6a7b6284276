// Finds the range of columns that each tile of rows can see, and sorts the tiles by its length.
//
// With ids, a first kernel summarises each 64 of them. A tile of columns is outside the range only
// if the summaries rule out a common id. That is exact for sorted ids, and safe for any.
// Under a mask, the range then becomes a list of the steps that the mask does not hide.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/attention/flash/ranges.cuh"

namespace jaxkern::attention {

// A warp has 64 positions. The padding repeats the last id.
template <class Config>
constexpr Block kSummarizeIdsBlock = {.threads = 128};

template <class Config>
JAXKERN_KERNEL summarize_ids(const SummarizeIds& p) {
  const Batch batch = p.batch;
  int64_t tile = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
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
  summarize(p.queries);
  summarize(p.keys);
}

// The summary of `count` ids from `first` on, which are one or two tiles of 64.
__device__ inline IdSummary summary_of(const IdSummary* summaries, int first, int count) {
  const IdSummary a = summaries[first / kTileSize], b = summaries[(first + count - 1) / kTileSize];
  return {min(a.low, b.low), max(a.high, b.high), a.residues | b.residues};
}

template <class Combine>
__device__ int across_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kTileLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

__device__ inline int sum_across_lanes(int value) {
  return across_lanes(value, [](int a, int b) { return a + b; });
}

__device__ inline void narrow_by_ids(const Schedule& p, int64_t item, TileRange& tile) {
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

// The lanes of a tile look at eight steps at a time, and keep their order.
__device__ inline void list_visits(const Schedule& p, int item, int head, bool is_spare,
                                   TileRange& tile) {
  const int64_t row_tile =
      (int64_t{item} * p.heads + head) * p.row_tiles() + tile.first_row / p.tile_rows;
  Visit* const visits = p.visits + row_tile * p.column_tiles();
  const int steps = (tile.end - tile.begin) / p.tile_columns, lane = threadIdx.x % kTileLanes;
  const int most_steps = __reduce_max_sync(kFullMask, steps);
  int count = 0;
  for (int step = lane; step - lane < most_steps; step += kTileLanes) {
    const int column = tile.begin + step * p.tile_columns;
    const Visit visit = step < steps ? visit_of(p, item, head, tile.first_row, column) : Visit{};
    const unsigned kept =
        __ballot_sync(kFullMask, !visit.is_empty()) >> (threadIdx.x % kWarpSize - lane);
    if (!visit.is_empty() && !is_spare) visits[count + __popc(kept & ((1 << lane) - 1))] = visit;
    count += __popc(kept & ((1 << kTileLanes) - 1));
  }
  tile.begin = 0, tile.end = count * p.tile_columns, tile.visits = visits;
}

// Shared memory holds each tile's cost.
template <class Config>
constexpr Block kScheduleTilesBlock = {kSectionTiles * kTileLanes, kSectionTiles * sizeof(int)};

template <class Config>
JAXKERN_KERNEL schedule_tiles(const Schedule& p) {
  int* const costs = dynamic_shared_memory<int>();
  const int tiles = p.row_tiles(), sections = (tiles + kSectionTiles - 1) / kSectionTiles;
  const int owner = blockIdx.x / sections, item = owner / p.heads;
  const int first = blockIdx.x % sections * kSectionTiles;
  const int count = min(tiles - first, kSectionTiles), lane = threadIdx.x % kTileLanes;
  // Spare threads repeat the last tile, so that every lane takes part in the shuffles.
  const int own = min(int(threadIdx.x) / kTileLanes, count - 1);
  const bool writes = threadIdx.x == own * kTileLanes;
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.next_ticket = 0;

  // Under a causal mask, the last queries and the first keys cost most.
  const int index = p.visibility.is_transposed ? first + own : tiles - 1 - first - own;
  TileRange tile =
      range_in_window(p, p.visibility.window(p.batch.locate(item)), index * p.tile_rows);
  if (p.row_ids.ids) narrow_by_ids(p, item, tile);
  if (p.mask.states) list_visits(p, item, owner % p.heads, threadIdx.x / kTileLanes != own, tile);
  const int cost = tile.end - tile.begin;
  if (writes) costs[own] = cost;
  __syncthreads();
  int rank = 0;
  for (int i = lane; i < count; i += kTileLanes) {
    rank += costs[i] > cost || (costs[i] == cost && i < own);
  }
  rank = sum_across_lanes(rank);
  if (writes) p.tiles[int64_t{owner} * tiles + first + (p.is_sorted ? rank : own)] = tile;
}

}  // namespace jaxkern::attention
