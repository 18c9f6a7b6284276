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

namespace jaxkern {

template <class T, int kKeyTiles>
class ScanConsumer {
  using Tile = SquareTile<T>;
  using Fragment = ChunkFragment<T>;

 public:
  __device__ ScanConsumer(const ScanBlock<T>& block, int index)
      : block_(block), p(block.p), index_(index), slot_(block.head_slot(index)) {}

  template <bool kReverse>
  __device__ void run() {
    if (p.initial) {
      for_state(p.initial, [](float& x, const float& stored) { x = stored; });
    }
    // Each case has its own loop, since ptxas serialises GEMMs that are in flight across a branch.
    const bool has_output = p.template has_output<kReverse>();
    if (p.is_delta) {
      kReverse || has_output ? scan<kReverse, true, true>() : scan<kReverse, true, false>();
    } else {
      has_output ? scan<kReverse, false, true>() : scan<kReverse, false, false>();
    }
    for_state(p.state, [](float x, float& stored) { stored = x; });
    wait_for_stores();
  }

 private:
  template <bool kReverse, bool kDelta, bool kOutput>
  __device__ void scan() {
    for (int done = 0; done < block_.chunks; ++done) {
      const int chunk = block_.template chunk<kReverse>(done);
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) rounded_state_[j] = rounded<T>(state_[j]);
      if (p.checkpoints) store_checkpoint(chunk);
      block_.keys.wait();
      if constexpr (kReverse) {
        step_back<kDelta, kOutput>(chunk);
      } else {
        step<kDelta, kOutput>(chunk);
      }
      block_.keys.release();
      block_.values.release();
    }
  }

  // The order keeps at most 144 registers in use by GEMMs. With 160, ptxas spills.
  template <bool kDelta, bool kOutput>
  __device__ void step(int chunk) {
    decay_state();
    ChunkAccumulator x;
    if constexpr (kDelta) start_read(x, block_.read_key());
    block_.values.wait();
    const Fragment value = load_value();
    const bool saves = kDelta && !kOutput && p.saved_solves && block_.first_column(index_) == 0;
    if constexpr (kDelta) {
      gemm_wait<0>(x, rounded_state_);
      if (saves) save_solve(chunk);
      const auto from_start = load_by_column(gates().from_start);
      for_each_element([&](int half, int i) {
        x.at(half, i) = value.at(half, i) - from_start[i] * x.at(half, i);
      });
      Fragment left = scaled(x, gates().beta, -1);
      gemm_sync([&] { gemm_nn(x, left, matrix(kSolveMatrix)); }, x, left);
      if (!kOutput && p.out) store_out(rounded<T>(x), chunk);
      multiply(x, gates().beta);
    } else {
      for_each_element([&](int half, int i) { x.at(half, i) = value.at(half, i); });
    }
    Fragment update = kDelta ? rounded<T>(x) : value, decayed = scaled(x, gates().to_end, 1);
    gemm_sync([&] { add_to_state(decayed, block_.update_key()); }, state_, decayed);
    if constexpr (kOutput) {
      ChunkAccumulator out;
      start_read(out, block_.query());
      gemm_wait<0>(out, rounded_state_);
      multiply(out, gates().from_start, p.scale);
      gemm_sync([&] { gemm_nt(out, update, matrix(kScoreMatrix)); }, out, update);
      if (p.added_outputs) add(out, load_fragment<true>(block_.value(index_)[1]));
      store_out(rounded<T>(out), chunk);
    }
    if (saves) wait_for_stores();  // Before the stage is released.
    if (p.added_states) {
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j) {
        add(state_[j], load_fragment(block_.value(index_)[2 + j]));
      }
    }
  }

  template <bool kDelta, bool kOutput>
  __device__ void step_back(int chunk) {
    decay_state();
    ChunkAccumulator x;
    if constexpr (kOutput) start_read(x, block_.update_key());
    block_.values.wait();
    Fragment d_out = load_value();
    if constexpr (kOutput) {
      gemm_wait<0>(x, rounded_state_);
      multiply(x, gates().to_end);
    }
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
      if (p.out) store_out(rounded<T>(x), chunk);
      multiply(x, gates().beta);
      left = scaled(x, gates().from_start, -1);
      gemm_sync([&] { add_to_state(left, block_.read_key()); }, state_, left);
    } else if constexpr (kOutput) {
      store_out(rounded<T>(x), chunk);
    }
  }

  __device__ const ChunkGates& gates() const { return block_.gates(slot_); }
  __device__ const Tile& matrix(ChunkMatrix which) const { return block_.matrices(slot_)[which]; }
  __device__ Tile* staging() const { return block_.tiles + index_ * block_.layout.staging_tiles; }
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
  __device__ void start_read(ChunkAccumulator& x, const Tile* keys) {
    gemm_commit(
        [&] {
#pragma unroll
          for (int j = 0; j < kKeyTiles; ++j) gemm_nt(x, rounded_state_[j], keys[j], j > 0);
        },
        rounded_state_);
  }

  __device__ void add_to_state(const Fragment& rows, const Tile* keys) {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) gemm_nn(state_[j], rows, keys[j]);
  }

  __device__ void decay_state() {
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) multiply(state_[j], gates().state_decay + j * kTileSize);
  }

  __device__ void store_checkpoint(int chunk) {
    wait_for_stores();
#pragma unroll
    for (int j = 0; j < kKeyTiles; ++j) store_fragment(staging()[1 + j], rounded_state_[j]);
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
    if (!p.checkpoints) wait_for_stores();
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

  ScanBlock<T> block_;
  const ChunkScan<T>& p;
  const int index_, slot_;
  ChunkAccumulator state_[kKeyTiles] = {};
  Fragment rounded_state_[kKeyTiles];
};

template <class T, int kKeyTiles, bool kReverse>
__global__ void __launch_bounds__(kPipelineThreads + kWarpgroupSize, 1)
    chunk_scan_kernel(const __grid_constant__ ChunkScan<T> p,
                      const __grid_constant__ ScanLayout layout) {
  if (threadIdx.x == 0) {
    const ScanBlock<T> block(p, layout);
    block.barriers.keys.init(block.consumers);
    block.barriers.values.init(kProducerThreads + (p.matrices ? 0 : kWarpgroupSize),
                               block.consumers * kWarpgroupSize);
  }
  __syncthreads();
  specialize_warps_with_helper(
      [&] { load_chunks<kKeyTiles, kReverse>(ScanBlock<T>(p, layout)); },
      [&] {
        if (!p.matrices) find_matrices<kKeyTiles, kReverse>(ScanBlock<T>(p, layout));
      },
      [&](int index) {
        const ScanBlock<T> block(p, layout);
        if (index < block.consumers)
          ScanConsumer<T, kKeyTiles>(block, index).template run<kReverse>();
      });
}

}  // namespace jaxkern
