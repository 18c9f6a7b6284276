// What a block of chunk_scan.cuh works on, and where its tiles are.
//
// Shared memory: for each consumer, tiles on their way out. Then two rings. A stage of the first
// has a chunk's Q and K, and a stage of the second its A, N and V. The first may be one stage
// longer, so that a chunk's keys arrive while A and N are found from those of the chunk before.
// Then the barriers, the gates of each stage of keys, and the solver if the block has to find N.
#pragma once

#include "ops/scan/linear_attention/chunk_solve.cuh"

namespace jaxkern::scan {

struct ScanBarriers {
  PipelineBarriers<> keys, values;
};

// Where a block's tiles are. Offsets count tiles. Consumers either share one head, or each have
// their own head, with the same keys.
template <class Config>
struct ScanLayout {
  static constexpr int kConsumers = Config::kConsumers, kKeyTiles = Config::kKeyTiles;
  static constexpr int kHeads = Config::kSharesHead ? 1 : kConsumers;
  static constexpr int kStagingTiles = 1 + (Config::kSavesCheckpoints ? kKeyTiles : 0);

  // In a stage of keys, the query is at 0.
  static constexpr int kUpdateKeyOffset = Config::kHasQuery ? kKeyTiles : 0;
  static constexpr int kReadKeyOffset =
      kUpdateKeyOffset + (Config::kHasChannelDecay && Config::kIsDelta ? kKeyTiles : 0);
  static constexpr int kKeyStageTiles = kReadKeyOffset + kKeyTiles;

  // In a stage of values, the matrices are at 0, and a consumer's additions follow its value.
  static constexpr int kMatrices = Config::kIsDelta ? 2 : 1;
  static constexpr int kValueOffset = kHeads * kMatrices;
  static constexpr int kConsumerTiles = Config::kAddsStates ? 2 + kKeyTiles : 1;
  static constexpr int kValueStageTiles = kValueOffset + kConsumers * kConsumerTiles;

  static constexpr bool kHasSolver =
      Config::kIsDelta && !Config::kHasChannelDecay && !Config::kLoadsSolves;
  // Whether the scan needs A. The delta rule in reverse always does, for its state.
  static constexpr bool kHasOutput =
      Config::kIsReverse ? Config::kIsDelta || Config::kStoresOut : Config::kHasQuery;

  // The first ring gets the odd one of `stages`.
  static constexpr size_t bytes(int stages) {
    const int key_stages = (stages + 1) / 2;
    const int tiles =
        kConsumers * kStagingTiles + key_stages * kKeyStageTiles + stages / 2 * kValueStageTiles;
    return tiles * kTileBytes + sizeof(ScanBarriers) + key_stages * kHeads * sizeof(ChunkGates) +
           (kHasSolver ? sizeof(ChunkSolver) : 0);
  }
  static constexpr int kStages = stages_for(bytes, Config::kSharedBytes, 2 * kDefaultStages);
  static_assert(kStages >= 2, "each ring needs a stage");
  static constexpr int kKeyStages = (kStages + 1) / 2, kValueStages = kStages / 2;

  static constexpr int key_stage(int index) {
    return kConsumers * kStagingTiles + index * kKeyStageTiles;
  }
  static constexpr int value_stage(int index) {
    return key_stage(kKeyStages) + index * kValueStageTiles;
  }
};

// One thread's view of its block.
template <class Config>
struct ScanBlock {
  using T = typename Config::T;
  using Tile = SquareTile<T>;
  using Layout = ScanLayout<Config>;

  const ChunkScan<T>& p;
  Tile* const tiles;
  ScanBarriers& barriers;
  Pipeline keys, values;
  Position at;
  int segment, first_chunk, chunks;
  int first_head, first_tile;  // Where the first consumer works.
  int consumers;               // Those that have work.

  __device__ explicit ScanBlock(const ChunkScan<T>& p)
      : p(p),
        tiles(dynamic_shared_memory<Tile>()),
        barriers(
            *reinterpret_cast<ScanBarriers*>(tiles + Layout::value_stage(Layout::kValueStages))),
        keys(barriers.keys, Layout::kKeyStages),
        values(barriers.values, Layout::kValueStages) {
    const int block = blockIdx.x % p.blocks;
    segment = blockIdx.x / p.blocks % p.segments;
    at = p.sizes.batch.locate(blockIdx.x / p.blocks / p.segments);
    first_chunk = segment * p.segment_chunks;
    chunks = min(p.segment_chunks, p.sizes.chunks() - first_chunk);
    // A unit is a tile of one head's columns, or a head of one group.
    const int units = Config::kSharesHead ? tiles_for(p.sizes.value_width) : p.sizes.group_size();
    const int owner = block / blocks_for(units);
    const int first_unit = block % blocks_for(units) * Config::kConsumers;
    first_head = Config::kSharesHead ? owner : owner * units + first_unit;
    first_tile = Config::kSharesHead ? first_unit : 0;
    consumers = min(Config::kConsumers, units - first_unit);
  }

  __device__ static int blocks_for(int units) {
    return (units + Config::kConsumers - 1) / Config::kConsumers;
  }
  __device__ int heads() const { return Config::kSharesHead ? 1 : consumers; }
  __device__ int head_slot(int consumer) const { return Config::kSharesHead ? 0 : consumer; }
  __device__ int first_column(int consumer) const {
    return Config::kSharesHead ? (first_tile + consumer) * kTileSize : 0;
  }
  __device__ int chunk(int done) const {
    return first_chunk + (Config::kIsReverse ? chunks - 1 - done : done);
  }

  __device__ ChunkGates* all_gates() const { return reinterpret_cast<ChunkGates*>(&barriers + 1); }
  __device__ ChunkSolver& solver() const {
    return *reinterpret_cast<ChunkSolver*>(all_gates() + Layout::kKeyStages * Layout::kHeads);
  }

  // In the current stages.
  __device__ Tile* query() const { return tiles + Layout::key_stage(keys.stage()); }
  __device__ Tile* update_key() const { return query() + Layout::kUpdateKeyOffset; }
  __device__ Tile* read_key() const { return query() + Layout::kReadKeyOffset; }
  __device__ ChunkGates& gates(int slot) const {
    return all_gates()[keys.stage() * Layout::kHeads + slot];
  }
  __device__ Tile* matrices(int slot) const {
    return tiles + Layout::value_stage(values.stage()) + slot * Layout::kMatrices;
  }
  __device__ Tile* value(int consumer) const {
    return matrices(0) + Layout::kValueOffset + consumer * Layout::kConsumerTiles;
  }
};

}  // namespace jaxkern::scan
