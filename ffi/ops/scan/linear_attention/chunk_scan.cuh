// The scans of problem.h, a chunk at a time, on tensor cores. With chunk_prepare.cuh's A and N, B
// for diag(beta), Q' = Q exp(G), K' = K exp(G) and K" = K exp(G[last] - G):
//
//   forward   R = V - K' S,         E = R - N B R,     out = scale Q' S + A B E,
//             S = exp(G[last]) S + K"^T B E
//   reverse   X = K" D + A^T d_out, Y = X - N^T B X,
//             D = exp(G[last]) D + scale Q'^T d_out - K'^T B Y
//
// Everything is computed transposed, so each result is the next GEMM's left operand and never
// leaves the registers. A consumer holds 64 columns of one head's state for a whole segment of
// time, and waits for no other consumer. Two consumers take one head, or two heads with the same
// keys.
//
// Shared memory: for each consumer, tiles on their way out. Then the stages, each with a chunk's
// Q, K, A, N and V. Then the barriers, and each stage's gates.
#pragma once

#include "ops/scan/linear_attention/chunk.cuh"

namespace jaxkern {

// The reverse scan takes d_out as `value`, and the state's cotangent as `initial`.
template <class T>
struct ChunkScan {
  // With a decay for each channel, `key` has every DecayedOperand, and `query` is the same array.
  TileArray<T> query, key, matrices, value;  // A missing value is zeros.
  TileArray<T> out;                          // The output; or E if there is no query; or Y.
  TileArray<T> checkpoints;                  // [heads, chunks, value_width, key_width]
  TileArray<T> added_outputs, added_states;  // From chunk_tangent.cuh, and shaped as those two.
  LinearAttentionSizes sizes;
  float scale;
  bool is_delta;
  int segments, segment_chunks, stages;
  Items<const float> gates, initial;  // Each segment has its own `initial` and `state`.
  Items<float> state;
};

// How a block's consumers divide the work, and where their tiles are. Offsets count tiles.
struct ScanLayout {
  int consumers, key_tiles, value_tiles;
  bool shares_head;                                         // Else each consumer has its own head.
  int blocks;                                               // For each segment of an item.
  int read_key, update_key, matrices, values, stage_tiles;  // The query is at 0.
  int matrix_count, value_count, staging_tiles;  // A consumer's additions follow its value.

  template <class T>
  JAXKERN_INLINE ScanLayout(const ChunkScan<T>& p, int consumers) : consumers(consumers) {
    const LinearAttentionSizes& n = p.sizes;
    key_tiles = tiles_for(n.key_width);
    value_tiles = tiles_for(n.value_width);
    shares_head = value_tiles > 1 || n.has_channel_decay || n.group_size() == 1;
    blocks =
        shares_head ? n.heads * blocks_for(value_tiles) : n.key_heads * blocks_for(n.group_size());
    matrix_count = p.is_delta ? 2 : 1;
    update_key = p.query ? key_tiles : 0;
    read_key = update_key + (n.has_channel_decay && p.is_delta ? key_tiles : 0);
    matrices = read_key + key_tiles;
    values = matrices + matrix_count * (shares_head ? 1 : consumers);
    value_count = p.added_states ? 2 + key_tiles : 1;
    stage_tiles = values + consumers * value_count;
    staging_tiles = 1 + (p.checkpoints ? key_tiles : 0);
  }

  JAXKERN_INLINE int blocks_for(int units) const { return (units + consumers - 1) / consumers; }
  JAXKERN_INLINE int tiles(int stages) const {
    return consumers * staging_tiles + stages * stage_tiles;
  }
  size_t shared_bytes(int stages) const {
    return tiles(stages) * sizeof(SquareTile<BFloat16>) + sizeof(PipelineBarriers<>) +
           stages * consumers * sizeof(ChunkGates);
  }
};

template <class T, int kKeyTiles, bool kReverse>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    chunk_scan_kernel(const __grid_constant__ ChunkScan<T> p) {
  using Tile = SquareTile<T>;
  using Fragment = ChunkFragment<T>;
  const LinearAttentionSizes& n = p.sizes;
  const ScanLayout layout(p, consumers_in(blockDim.x));
  Tile* const tiles = dynamic_shared_memory<Tile>();
  auto& barriers = *reinterpret_cast<PipelineBarriers<>*>(tiles + layout.tiles(p.stages));
  ChunkGates* const all_gates = reinterpret_cast<ChunkGates*>(&barriers + 1);

  const int block = blockIdx.x % layout.blocks, segment = blockIdx.x / layout.blocks % p.segments;
  const Position at = n.batch.locate(blockIdx.x / layout.blocks / p.segments);
  // A unit is a tile of one head's columns, or a head of one group.
  const int units = layout.shares_head ? layout.value_tiles : n.group_size();
  const int owner = block / layout.blocks_for(units);
  const int first_unit = block % layout.blocks_for(units) * layout.consumers;
  const int active = min(layout.consumers, units - first_unit);
  const auto head_of = [&](int c) {
    return layout.shares_head ? owner : owner * units + first_unit + c;
  };
  const auto first_column_of = [&](int c) {
    return layout.shares_head ? (first_unit + c) * kTileSize : 0;
  };
  const int first_chunk = segment * p.segment_chunks;
  const int chunks = min(p.segment_chunks, n.chunks() - first_chunk);
  const auto chunk_at = [&](int i) { return first_chunk + (kReverse ? chunks - 1 - i : i); };
  const bool has_scores = bool(p.query);

  if (threadIdx.x == 0) barriers.init(active);
  __syncthreads();
  Pipeline pipeline(barriers, p.stages);

  const auto produce = [&] {
    const int operands = p.is_delta ? 3 : 2;
    const auto key_head = [&](DecayedOperand which) {
      return n.has_channel_decay ? head_of(0) * operands + which : head_of(0) / n.group_size();
    };
    for (int i = 0; i < chunks; ++i) {
      const int chunk = chunk_at(i), row = chunk * kChunkSteps;
      Tile* const stage = tiles + layout.tiles(pipeline.stage());
      ChunkGates* const gates = all_gates + pipeline.stage() * layout.consumers;
      pipeline.produce([&](MBarrier& full) {
        const auto load_keys = [&](int offset, const TileArray<T>& from, DecayedOperand which) {
#pragma unroll
          for (int j = 0; j < kKeyTiles; ++j) {
            load_tile(stage[offset + j], from, {at, key_head(which), row, j * kTileSize}, full);
          }
        };
        load_keys(layout.update_key, p.key, kUpdateKey);
        if (layout.read_key != layout.update_key) load_keys(layout.read_key, p.key, kReadKey);
        if (p.query) load_keys(0, p.query, kDecayedQuery);
#pragma unroll 1
        for (int c = 0; c < active; ++c) {
          Tile* const values = stage + layout.values + c * layout.value_count;
          const TileIndex rows = {at, head_of(c), row, first_column_of(c)};
          const int index = head_of(c) * n.chunks() + chunk;
          if (p.value) load_tile(values[0], p.value, rows, full);
          if (!kReverse && p.added_outputs) load_tile(values[1], p.added_outputs, rows, full);
          for (int j = 0; j < kKeyTiles && !kReverse && p.added_states; ++j) {
            load_tile(values[2 + j], p.added_states, {at, index, rows.column, j * kTileSize}, full);
          }
          if (c && layout.shares_head) continue;
          load_struct(gates[c], reinterpret_cast<const ChunkGates*>(p.gates[at])[index], full);
#pragma unroll 1
          for (int m = has_scores ? kScoreMatrix : kSolveMatrix; m < layout.matrix_count; ++m) {
            load_tile(stage[layout.matrices + c * layout.matrix_count + m], p.matrices,
                      {at, index * layout.matrix_count + m, 0, 0}, full);
          }
        }
      });
    }
  };

  const auto consume = [&](int consumer) {
    if (consumer >= active) return;
    const int head = head_of(consumer), first_column = first_column_of(consumer);
    const int head_slot = layout.shares_head ? 0 : consumer;
    Tile* const staging = tiles + consumer * layout.staging_tiles;

    ChunkAccumulator state[kKeyTiles] = {};
    const int64_t state_offset = (int64_t{segment} * n.heads + head) * n.key_width * n.value_width;
    const auto for_state = [&](auto visit) {
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        for_each_element([&](int half, int i) {
          const int column = first_column + row_of(half);
          const int row = j * kTileSize + column_of(i);
          visit(state[j].at(half, i), row * n.value_width + column,
                row < n.key_width && column < n.value_width);
        });
      }
    };
    if (p.initial) {
      const float* const initial = keep_in_register(p.initial[at] + state_offset);
      for_state([&](float& x, int offset, bool exists) {
        if (exists) x = initial[offset];
      });
    }

    for (int done = 0; done < chunks; ++done) {
      const int chunk = chunk_at(done);
      const Tile* const stage = tiles + layout.tiles(pipeline.stage());
      const Tile* const matrices = stage + layout.matrices + head_slot * layout.matrix_count;
      const ChunkGates& gates = all_gates[pipeline.stage() * layout.consumers + head_slot];

      Fragment rounded_state[kKeyTiles];
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        rounded_state[j] = rounded<T>(state[j]);
      }
      if (p.checkpoints) {
        wait_for_stores();
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j) store_fragment(staging[1 + j], rounded_state[j]);
        store_tiles([&] {
          for (int j = 0; j < kKeyTiles; ++j) {
            store_tile(staging[1 + j], p.checkpoints,
                       {at, head * n.chunks() + chunk, first_column, j * kTileSize});
          }
        });
      }

      // The transpose of `keys` times the state, with each step times its entry of `factors`.
      const auto read_state = [&](const Tile* keys, const float* factors, float scale) {
        ChunkAccumulator x = {};
        gemm_sync(
            [&] {
#pragma unroll
              for (int j = 0; j < kKeyTiles; ++j) gemm_nt(x, rounded_state[j], keys[j]);
            },
            x, rounded_state);
        const auto by_step = load_by_column(factors);
        for_each_element([&](int half, int i) { x.at(half, i) *= scale * by_step[i]; });
        return x;
      };
      const auto add_to_state = [&](Fragment rows, const Tile* keys) {
        gemm_sync(
            [&] {
#pragma unroll
              for (int j = 0; j < kKeyTiles; ++j) gemm_nn(state[j], rows, keys[j]);
            },
            state, rows);
      };
      const auto decay_state = [&] {
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j) {
          const auto decay = load_by_column(gates.state_decay + j * kTileSize);
          for_each_element([&](int half, int i) { state[j].at(half, i) *= decay[i]; });
        }
      };
      const auto scaled = [](auto& x, const float* factors, float scale) {
        const auto by_step = load_by_column(factors);
        return Fragment::of([&](int half, int i) { return x.at(half, i) * (scale * by_step[i]); });
      };
      const auto times_beta = [&](ChunkAccumulator& x) {
        const auto beta = load_by_column(gates.beta);
        for_each_element([&](int half, int i) { x.at(half, i) *= beta[i]; });
      };
      const auto store_out = [&](ChunkAccumulator& x) {
        // With checkpoints, the wait above covered the last chunk's store of this tile.
        if (!p.checkpoints) wait_for_stores();
        store_fragment<true>(staging[0], rounded<T>(x));
        store_tiles(
            [&] { store_tile(staging[0], p.out, {at, head, chunk * kChunkSteps, first_column}); });
      };

      pipeline.wait();
      const Tile* const values = stage + layout.values + consumer * layout.value_count;
      const auto add = [](ChunkAccumulator& sum, const Fragment& term) {
        for_each_element([&](int half, int i) { sum.at(half, i) += term.at(half, i); });
      };
      Fragment value = {};
      if (p.value) value = load_fragment<true>(values[0]);
      ChunkAccumulator x = {};
      if constexpr (kReverse) {
        if (p.is_delta || p.out) {
          x = read_state(stage + layout.update_key, gates.to_end, 1);
          gemm_sync([&] { gemm_nn(x, value, matrices[kScoreMatrix]); }, x, value);
        }
        decay_state();
        add_to_state(scaled(value, gates.from_start, p.scale), stage);
        if (p.is_delta) {
          Fragment left = scaled(x, gates.beta, -1);
          gemm_sync([&] { gemm_nt(x, left, matrices[kSolveMatrix]); }, x, left);
        }
        if (p.out) store_out(x);
        if (p.is_delta) {
          times_beta(x);
          add_to_state(scaled(x, gates.from_start, -1), stage + layout.read_key);
        }
      } else {
        if (p.is_delta) x = read_state(stage + layout.read_key, gates.from_start, -1);
        add(x, value);
        if (p.is_delta) {
          Fragment left = scaled(x, gates.beta, -1);
          gemm_sync([&] { gemm_nn(x, left, matrices[kSolveMatrix]); }, x, left);
          if (p.out && !p.query) store_out(x);
          times_beta(x);
        }
        Fragment update = rounded<T>(x);
        const Fragment decayed_update = scaled(x, gates.to_end, 1);
        if (p.query) {
          x = read_state(stage, gates.from_start, p.scale);
          gemm_sync([&] { gemm_nt(x, update, matrices[kScoreMatrix]); }, x, update);
          if (p.added_outputs) add(x, load_fragment<true>(values[1]));
          store_out(x);
        }
        decay_state();
        add_to_state(decayed_update, stage + layout.update_key);
        if (p.added_states) {
#pragma unroll
          for (int j = 0; j < kKeyTiles; ++j) add(state[j], load_fragment(values[2 + j]));
        }
      }
      pipeline.release();
    }

    float* const last_state = keep_in_register(p.state[at] + state_offset);
    for_state([&](float x, int offset, bool exists) {
      if (exists) last_state[offset] = x;
    });
    wait_for_stores();
  };
  specialize_warps(produce, consume);
}

}  // namespace jaxkern
