// What a block of chunk_scan.cuh works on, and where its tiles are.
//
// Shared memory: for each consumer, tiles on their way out. Then two rings. A stage of the first
// has a chunk's Q and K, and a stage of the second its A, N and V. The first may be one stage
// longer, so that a chunk's keys arrive while A and N are found from those of the chunk before.
// Then the barriers, the gates of each stage of keys, and the solver if the block has to find N.
#pragma once

#include "ops/scan/linear_attention/chunk_solve.cuh"

namespace jaxkern {

// The reverse scan takes d_out as `value`, and the state's cotangent as `initial`.
template <class T>
struct ChunkScan {
  // With a decay for each channel, `key` has every DecayedOperand, and `query` is the same array.
  TileArray<T> query, key, value;            // A missing value is zeros.
  TileArray<T> matrices;                     // Only with a decay for each channel.
  TileArray<T> solves, saved_solves;         // Each chunk's N, from one scan for later ones.
  TileArray<T> out;                          // The output; or E if there is no query; or Y.
  TileArray<T> checkpoints;                  // [heads, chunks, value_width, key_width]
  TileArray<T> added_outputs, added_states;  // From chunk_tangent.cuh, and shaped as those two.
  LinearAttentionSizes sizes;
  float scale;
  bool is_delta;
  int segments, segment_chunks;
  Items<const float> gates, initial;  // Each segment has its own `initial` and `state`.
  Items<float> state;

  // Whether the scan needs A. The delta rule in reverse always does, for its state.
  template <bool kReverse>
  __device__ bool has_output() const {
    return kReverse ? is_delta || out : bool(query);
  }
};

struct ScanBarriers {
  PipelineBarriers<> keys, values;
};

// How a block's consumers divide the work, and where their tiles are. Offsets count tiles.
struct ScanLayout {
  int consumers, key_tiles, value_tiles;
  bool shares_head;  // Else each consumer has its own head.
  int heads;         // In a block.
  int blocks;        // For each segment of an item.
  int staging_tiles;
  int read_key, update_key, key_stage_tiles;    // The query is at 0.
  int matrix_count, values, value_stage_tiles;  // The matrices are at 0.
  int value_count;                              // A consumer's additions follow its value.
  int key_stages, value_stages;
  bool has_solver;

  template <class T>
  ScanLayout(const ChunkScan<T>& p, int consumers, size_t available_bytes) : consumers(consumers) {
    const LinearAttentionSizes& n = p.sizes;
    key_tiles = tiles_for(n.key_width);
    value_tiles = tiles_for(n.value_width);
    shares_head = value_tiles > 1 || n.has_channel_decay || n.group_size() == 1;
    heads = shares_head ? 1 : consumers;
    blocks =
        shares_head ? n.heads * blocks_for(value_tiles) : n.key_heads * blocks_for(n.group_size());
    staging_tiles = 1 + (p.checkpoints ? key_tiles : 0);
    update_key = p.query ? key_tiles : 0;
    read_key = update_key + (n.has_channel_decay && p.is_delta ? key_tiles : 0);
    key_stage_tiles = read_key + key_tiles;
    matrix_count = p.is_delta ? 2 : 1;
    values = heads * matrix_count;
    value_count = p.added_states ? 2 + key_tiles : 1;
    value_stage_tiles = values + consumers * value_count;
    has_solver = p.is_delta && !p.matrices && !p.solves;
    key_stages = value_stages = kDefaultStages;
    while (key_stages > 1 && shared_bytes() > available_bytes) {
      --(key_stages > value_stages ? key_stages : value_stages);
    }
  }

  JAXKERN_INLINE int blocks_for(int units) const { return (units + consumers - 1) / consumers; }
  JAXKERN_INLINE int key_stage(int index) const {
    return consumers * staging_tiles + index * key_stage_tiles;
  }
  JAXKERN_INLINE int value_stage(int index) const {
    return key_stage(key_stages) + index * value_stage_tiles;
  }
  size_t shared_bytes() const {
    return value_stage(value_stages) * sizeof(SquareTile<BFloat16>) + sizeof(ScanBarriers) +
           key_stages * heads * sizeof(ChunkGates) + (has_solver ? sizeof(ChunkSolver) : 0);
  }
};

// One thread's view of its block.
template <class T>
struct ScanBlock {
  using Tile = SquareTile<T>;

  const ChunkScan<T>& p;
  const ScanLayout& layout;
  Tile* const tiles;
  ScanBarriers& barriers;
  Pipeline keys, values;
  Position at;
  int segment, first_chunk, chunks;
  int first_head, first_tile;  // Of the first consumer.
  int consumers;               // Those that have work.

  __device__ ScanBlock(const ChunkScan<T>& p, const ScanLayout& layout)
      : p(p),
        layout(layout),
        tiles(dynamic_shared_memory<Tile>()),
        barriers(*reinterpret_cast<ScanBarriers*>(tiles + layout.value_stage(layout.value_stages))),
        keys(barriers.keys, layout.key_stages),
        values(barriers.values, layout.value_stages) {
    const int block = blockIdx.x % layout.blocks;
    segment = blockIdx.x / layout.blocks % p.segments;
    at = p.sizes.batch.locate(blockIdx.x / layout.blocks / p.segments);
    first_chunk = segment * p.segment_chunks;
    chunks = min(p.segment_chunks, p.sizes.chunks() - first_chunk);
    // A unit is a tile of one head's columns, or a head of one group.
    const int units = layout.shares_head ? layout.value_tiles : p.sizes.group_size();
    const int owner = block / layout.blocks_for(units);
    const int first_unit = block % layout.blocks_for(units) * layout.consumers;
    first_head = layout.shares_head ? owner : owner * units + first_unit;
    first_tile = layout.shares_head ? first_unit : 0;
    consumers = min(layout.consumers, units - first_unit);
  }

  __device__ int heads() const { return layout.shares_head ? 1 : consumers; }
  __device__ int head_slot(int consumer) const { return layout.shares_head ? 0 : consumer; }
  __device__ int first_column(int consumer) const {
    return layout.shares_head ? (first_tile + consumer) * kTileSize : 0;
  }
  template <bool kReverse>
  __device__ int chunk(int done) const {
    return first_chunk + (kReverse ? chunks - 1 - done : done);
  }

  __device__ ChunkGates* all_gates() const { return reinterpret_cast<ChunkGates*>(&barriers + 1); }
  __device__ ChunkSolver& solver() const {
    return *reinterpret_cast<ChunkSolver*>(all_gates() + layout.key_stages * layout.heads);
  }

  // In the current stages.
  __device__ Tile* query() const { return tiles + layout.key_stage(keys.stage()); }
  __device__ Tile* update_key() const { return query() + layout.update_key; }
  __device__ Tile* read_key() const { return query() + layout.read_key; }
  __device__ ChunkGates& gates(int slot) const {
    return all_gates()[keys.stage() * layout.heads + slot];
  }
  __device__ Tile* matrices(int slot) const {
    return tiles + layout.value_stage(values.stage()) + slot * layout.matrix_count;
  }
  __device__ Tile* value(int consumer) const {
    return matrices(0) + layout.values + consumer * layout.value_count;
  }
};

}  // namespace jaxkern
