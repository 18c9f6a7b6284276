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
// keys. chunk_scan_inputs.cuh has the other warpgroups, and chunk_scan_block.cuh the shared memory.
#pragma once

#include "ops/scan/linear_attention/chunk_scan_inputs.cuh"

namespace jaxkern::scan {

template <class Config>
class ScanConsumer {
  using T = typename Config::T;
  using Tile = SquareTile<T>;
  using Fragment = ChunkFragment<T>;
  using Layout = ScanLayout<Config>;
  static constexpr int kKeyTiles = Config::kKeyTiles;
  static constexpr bool kDelta = Config::kIsDelta, kOutput = Layout::kHasOutput;
  // A wide state leaves no registers for its rounded copy, so each tile is rounded where it is
  // used. The state must then decay only after its last such use.
  static constexpr bool kIsWide = kKeyTiles > kNarrowKeyTiles;

 public:
  __device__ ScanConsumer(const ScanBlock<Config>& block, int index)
      : block_(block), p(block.p), index_(index), slot_(block.head_slot(index)) {}

  __device__ void run() {
    if (p.initial) {
      for_state(p.initial, [](float& x, const float& stored) { x = stored; });
    }
    for (int done = 0; done < block_.chunks; ++done) {
      const int chunk = block_.chunk(done);
      if constexpr (Config::kSavesCheckpoints) store_checkpoint(chunk);
      if constexpr (!kIsWide) {
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j) rounded_state_[j] = rounded<T>(state_[j]);
      }
      block_.keys.wait();
      if constexpr (Config::kIsReverse) {
        step_back(chunk);
      } else {
        step(chunk);
      }
      block_.keys.release();
      block_.values.release();
    }
    for_state(p.state, [](float x, float& stored) { stored = x; });
    wait_for_stores();
  }

 private:
  // The order keeps at most 144 registers in use by GEMMs. With 160, ptxas spills.
  __device__ void step(int chunk) {
    if constexpr (!kIsWide) decay_state();
    ChunkAccumulator x;
    // With one sign for both reads of a wide state, ptxas would keep its whole rounded copy.
    constexpr float kSign = kIsWide ? -1 : 1;
    if constexpr (kDelta) start_read(x, block_.read_key(), kSign);
    block_.values.wait();
    const Fragment value = load_value();
    const bool saves = Config::kSavesSolves && block_.first_column(index_) == 0;
    if constexpr (kDelta) {
      gemm_wait<0>(x, rounded_state_);
      if (saves) save_solve(chunk);
      const auto from_start = load_by_column(gates().from_start);
      for_each_element([&](int half, int i) {
        x.at(half, i) = value.at(half, i) - kSign * from_start[i] * x.at(half, i);
      });
      Fragment left = scaled(x, gates().beta, -1);
      gemm_sync([&] { gemm_nn(x, left, matrix(kSolveMatrix)); }, x, left);
      if (!kOutput && Config::kStoresOut) store_out(rounded<T>(x), chunk);
      multiply(x, gates().beta);
    } else {
      for_each_element([&](int half, int i) { x.at(half, i) = value.at(half, i); });
    }
    Fragment update = kDelta ? rounded<T>(x) : value, decayed = scaled(x, gates().to_end, 1);
    if constexpr (!kIsWide) update_state(decayed);
    if constexpr (kOutput) {
      ChunkAccumulator out;
      start_read(out, block_.query());
      gemm_wait<0>(out, rounded_state_);
      multiply(out, gates().from_start, p.scale);
      gemm_sync([&] { gemm_nt(out, update, matrix(kScoreMatrix)); }, out, update);
      if (Config::kAddsStates && p.added_outputs) {
        add(out, load_fragment<true>(block_.value(index_)[1]));
      }
      store_out(rounded<T>(out), chunk);
    }
    if constexpr (kIsWide) {
      decay_state();
      decayed = scaled(update, gates().to_end, 1);  // No registers held it until now.
      update_state(decayed);
    }
    if (saves) wait_for_stores();  // Before the stage is released.
    if constexpr (Config::kAddsStates) {
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        add(state_[j], load_fragment(block_.value(index_)[2 + j]));
      }
    }
  }

  __device__ void step_back(int chunk) {
    if constexpr (!kIsWide) decay_state();
    ChunkAccumulator x = {};  // If it is left undefined, ptxas 13.5 serialises the GEMMs.
    if constexpr (kOutput) start_read(x, block_.update_key());
    block_.values.wait();
    Fragment d_out = load_value();
    if constexpr (kOutput) {
      gemm_wait<0>(x, rounded_state_);
      multiply(x, gates().to_end);
    }
    if constexpr (kIsWide) decay_state();
    Fragment decayed = scaled(d_out, gates().from_start, p.scale);
    if constexpr (kOutput) {
      gemm_sync(
          [&] {
            gemm_nn(x, d_out, matrix(kScoreMatrix));
            add_to_state(decayed, block_.query());
          },
          x, d_out, state_, decayed);
    } else {
      gemm_sync([&] { add_to_state(decayed, block_.query()); }, state_, decayed);
    }
    if constexpr (kDelta) {
      Fragment left = scaled(x, gates().beta, -1);
      gemm_sync([&] { gemm_nt(x, left, matrix(kSolveMatrix)); }, x, left);
      if (Config::kStoresOut) store_out(rounded<T>(x), chunk);
      multiply(x, gates().beta);
      left = scaled(x, gates().from_start, -1);
      gemm_sync([&] { add_to_state(left, block_.read_key()); }, state_, left);
    } else if constexpr (kOutput) {
      store_out(rounded<T>(x), chunk);
    }
  }

  __device__ const ChunkGates& gates() const { return block_.gates(slot_); }
  __device__ const Tile& matrix(ChunkMatrix which) const { return block_.matrices(slot_)[which]; }
  __device__ Tile* staging() const { return block_.tiles + index_ * Layout::kStagingTiles; }
  __device__ int head() const { return block_.first_head + slot_; }

  __device__ Fragment load_value() const {
    return p.value ? load_fragment<true>(*block_.value(index_)) : Fragment{};
  }

  // Each column is a step, and has its own factor.
  __device__ static void multiply(ChunkAccumulator& x, const float* factors, float scale = 1) {
    const auto by_step = load_by_column(factors);
    for_each_element([&](int half, int i) { x.at(half, i) *= scale * by_step[i]; });
  }
  __device__ static Fragment scaled(auto& x, const float* factors, float scale) {
    const auto by_step = load_by_column(factors);
    return Fragment::of([&](int half, int i) { return x.at(half, i) * (scale * by_step[i]); });
  }
  __device__ static void add(ChunkAccumulator& sum, const Fragment& term) {
    for_each_element([&](int half, int i) { sum.at(half, i) += term.at(half, i); });
  }

  // x = the transpose of `keys` times the state.
  __device__ void start_read(ChunkAccumulator& x, const Tile* keys, float wide_sign = 1) {
    if constexpr (kIsWide) {
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        if (j > 0) gemm_wait<0>(x, rounded_state_);
        rounded_state_[0] = rounded<T>(state_[j], wide_sign);
        gemm_commit([&] { gemm_nt(x, rounded_state_[0], keys[j], j > 0); }, rounded_state_);
      }
    } else {
      gemm_commit(
          [&] {
#pragma unroll
            for (int j = 0; j < kKeyTiles; ++j) gemm_nt(x, rounded_state_[j], keys[j], j > 0);
          },
          rounded_state_);
    }
  }

  __device__ void update_state(Fragment& rows) {
    gemm_sync([&] { add_to_state(rows, block_.update_key()); }, state_, rows);
  }

  __device__ void add_to_state(const Fragment& rows, const Tile* keys) {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) gemm_nn(state_[j], rows, keys[j]);
  }

  __device__ void decay_state() {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      multiply(state_[j], gates().state_decay + j % kNarrowKeyTiles * kTileSize);
    }
  }

  __device__ void store_checkpoint(int chunk) {
    wait_for_stores();
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      store_fragment(staging()[1 + j], rounded<T>(state_[j]));
    }
    store_tiles([&] {
      for (int j = 0; j < kKeyTiles; ++j) {
        store_tile(staging()[1 + j], p.checkpoints,
                   {block_.at, head() * p.sizes.chunks() + chunk, block_.first_column(index_),
                    j * kTileSize});
      }
    });
  }

  __device__ void save_solve(int chunk) {
    const TileIndex index = {block_.at, head() * p.sizes.chunks() + chunk, 0, 0};
    store_tiles([&] { store_tile(matrix(kSolveMatrix), p.saved_solves, index); });
  }

  __device__ void store_out(const Fragment& x, int chunk) {
    // With checkpoints, their wait covered the last chunk's store of this tile.
    if (!Config::kSavesCheckpoints) wait_for_stores();
    store_fragment<true>(*staging(), x);
    store_tiles([&] {
      const TileIndex index = {block_.at, head(), chunk * kChunkSteps, block_.first_column(index_)};
      store_tile(*staging(), p.out, index);
    });
  }

  // Calls visit(register, element) for this thread's part of a segment's state in `states`.
  template <class U, class Visit>
  __device__ void for_state(const Items<U>& states, Visit visit) {
    const LinearAttentionSizes& n = p.sizes;
    const int64_t matrix = int64_t{block_.segment} * n.heads + head();
    U* const first = keep_in_register(states[block_.at] + matrix * n.key_width * n.value_width);
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) {
      for_each_element([&](int half, int i) {
        const int column = block_.first_column(index_) + row_of(half);
        const int row = j * kTileSize + column_of(i);
        if (row < n.key_width && column < n.value_width) {
          visit(state_[j].at(half, i), first[row * n.value_width + column]);
        }
      });
    }
  }

  ScanBlock<Config> block_;
  const ChunkScan<T>& p;
  const int index_, slot_;
  ChunkAccumulator state_[kKeyTiles] = {};
  Fragment rounded_state_[kIsWide ? 1 : kKeyTiles];
};

template <class Config>
constexpr Block kChunkScanBlock = {pipeline_threads(Config::kConsumers) + kWarpgroupSize,
                                   ScanLayout<Config>::bytes(ScanLayout<Config>::kStages), 1};

template <class Config>
JAXKERN_KERNEL chunk_scan(const ChunkScan<typename Config::T>& p) {
  constexpr bool kHasHelper = !Config::kHasChannelDecay;
  if (threadIdx.x == 0) {
    const ScanBlock<Config> block(p);
    block.barriers.keys.init(block.consumers);
    block.barriers.values.init(kProducerThreads + (kHasHelper ? kWarpgroupSize : 0),
                               block.consumers * kWarpgroupSize);
  }
  __syncthreads();
  specialize_warps_with_helper<Config::kConsumers>([&] { load_chunks(ScanBlock<Config>(p)); },
                                                   [&] {
                                                     if constexpr (kHasHelper)
                                                       find_matrices(ScanBlock<Config>(p));
                                                   },
                                                   [&](int index) {
                                                     const ScanBlock<Config> block(p);
                                                     if (index < block.consumers)
                                                       ScanConsumer<Config>(block, index).run();
                                                   });
}

}  // namespace jaxkern::scan
