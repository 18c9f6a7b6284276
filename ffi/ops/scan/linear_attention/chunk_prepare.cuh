// The part of the chunked algorithm that does not depend on the state, for all chunks in parallel.
// With G the cumulative log decay in a chunk, and <a_i, b_j> the dot product of two rows decayed by
// exp(G_i - G_j):
//
//   scores   A = scale <q_i, k_j> for j <= i
//   solve    N = (I + M diag(beta))^-1 M,   M = <k_i, k_j> for j < i
//
// N is stored transposed. With one decay a head, the products are one GEMM and an exponential for
// each pair. channel_decay.cuh has the other case.
//
// A block is one warpgroup. Shared memory has q and k, and then the solver and the results.
#pragma once

#include "ops/scan/linear_attention/channel_decay.cuh"
#include "ops/scan/linear_attention/chunk_solve.cuh"

namespace jaxkern {

// Without the solve, a block reuses its GEMM for this many heads of a group.
constexpr int kMaxPreparedHeads = 8;

template <class T>
struct ChunkPrepare {
  TileArray<T> matrices;  // [heads, chunks, ChunkMatrix, 64, 64]
  TileArray<T> decayed;   // [steps, heads, DecayedOperand, key_width]
  LinearAttentionSizes sizes;
  float scale;
  int block_heads;
  LinearAttentionInputs<T> in;
  Items<float> gates;  // ChunkGates [heads, chunks]
};

// The work of one block.
template <class T>
struct PreparedChunk {
  const ChunkPrepare<T>& p;
  Position at;
  int first_head, chunk, steps, key_tiles;

  __device__ explicit PreparedChunk(const ChunkPrepare<T>& p) : p(p) {
    const LinearAttentionSizes& n = p.sizes;
    const unsigned head_blocks = n.heads / p.block_heads;
    first_head = blockIdx.x % head_blocks * p.block_heads;
    chunk = blockIdx.x / head_blocks % n.chunks();
    at = n.batch.locate(blockIdx.x / head_blocks / n.chunks());
    steps = min(kChunkSteps, n.steps - chunk * kChunkSteps);
    key_tiles = tiles_for(n.key_width);
  }

  // A step past the end reads the last one, so that loads need no branch.
  __device__ int64_t gate(int step, int head) const {
    return (int64_t{chunk} * kChunkSteps + min(step, steps - 1)) * p.sizes.heads + head;
  }
  __device__ ChunkGates& gates(int head) const {
    return reinterpret_cast<ChunkGates*>(p.gates[at])[int64_t{head} * p.sizes.chunks() + chunk];
  }

  __device__ void load_async(SquareTile<T>* query, SquareTile<T>* key) const {
    const LinearAttentionSizes& n = p.sizes;
    const int64_t stride = int64_t{n.key_heads} * n.key_width;
    const int64_t first = chunk * kChunkSteps * stride + first_head / n.group_size() * n.key_width;
#pragma unroll 1
    for (int i = 0; i < 2 * key_tiles; ++i) {
      const int tile = i / 2, column = tile * kTileSize;
      const T* const from = (i % 2 ? p.in.key : p.in.query)[at] + first + column;
      (i % 2 ? key : query)[tile].template load_async<kWarpgroupSize>(from, stride, steps,
                                                                      n.key_width - column);
    }
  }

  __device__ void store_matrices(const SquareTile<T>* matrices, int head, int count) const {
    store_tiles([&] {
      for (int m = 0; m < count; ++m) {
        store_tile(matrices[m], p.matrices,
                   {at, (head * p.sizes.chunks() + chunk) * count + m, 0, 0});
      }
    });
  }
};

template <class T>
struct HeadDecayMemory {
  union {
    struct {
      SquareTile<T> query[kMaxKeyTiles], key[kMaxKeyTiles];
    } in;
    struct {
      SquareTile<T> matrices[2];
      ChunkSolver<T> solver;
    } out;
  };
  float log2_decay[kMaxPreparedHeads][kChunkSteps], beta[kChunkSteps];
};

template <class T, bool kDelta>
__global__ void __launch_bounds__(kWarpgroupSize, 4)
    prepare_head_decay_kernel(const __grid_constant__ ChunkPrepare<T> p) {
  auto& shared = *dynamic_shared_memory<HeadDecayMemory<T>>();
  const PreparedChunk<T> work(p);
  const int heads = kDelta ? 1 : p.block_heads, lane = threadIdx.x % kWarpSize;
  work.load_async(shared.in.query, shared.in.key);

  // A warp sums a head's log decays, two steps a lane.
#pragma unroll 1
  for (int i = threadIdx.x / kWarpSize; i < heads; i += kWarpgroupSize / kWarpSize) {
    Values<float, 2> terms, betas;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int64_t gate = work.gate(2 * lane + j, work.first_head + i);
      const float log_decay = p.in.log_decay[work.at][gate];
      betas[j] = kDelta ? p.in.beta[work.at][gate] : 1;
      terms[j] = 2 * lane + j < work.steps ? clamped_log2_decay(log_decay) : 0;
    }
    store_cumulative_sums(terms, shared.log2_decay[i]);
    if (i > 0) continue;
    shared.beta[2 * lane] = betas[0];
    shared.beta[2 * lane + 1] = betas[1];
  }
  cp_async_wait_all();
  fence_async_proxy();
  __syncthreads();

  ChunkAccumulator scores = {}, key_products = {};
#pragma unroll 1
  for (int i = 0; i < work.key_tiles; ++i) {
    ChunkFragment<T> query = load_fragment(shared.in.query[i]);
    gemm_sync([&] { gemm_nt(scores, query, shared.in.key[i]); }, scores, query);
    if constexpr (kDelta) {
      ChunkFragment<T> key = load_fragment(shared.in.key[i]);
      gemm_sync([&] { gemm_nt(key_products, key, shared.in.key[i]); }, key_products, key);
    }
  }

#pragma unroll 1
  for (int i = 0; i < heads; ++i) {
    const auto of_column = load_by_column(shared.log2_decay[i]);
    const RowPair of_row = load_by_row(shared.log2_decay[i]);
    const auto decayed_scores = ChunkFragment<T>::of([&](int half, int j) {
      // The products of keys are symmetric, so the other triangle gives M^T.
      const bool is_lower = column_of(j) <= row_of(half);
      const float difference = of_row[half] - of_column[j];
      const float decay = exp2_approx(is_lower ? difference : -difference);
      key_products.at(half, j) *= decay;
      return is_lower ? p.scale * scores.at(half, j) * decay : 0;
    });
    wait_for_stores();
    store_fragment(shared.out.matrices[kScoreMatrix], decayed_scores);
    if constexpr (kDelta) {
      shared.out.solver.solve(key_products, shared.beta);
      store_fragment(shared.out.matrices[kSolveMatrix], rounded<T>(key_products));
    }
    work.store_matrices(shared.out.matrices, work.first_head + i, kDelta ? 2 : 1);
  }

  // Last, since the fences above would wait for these stores.
#pragma unroll 1
  for (int i = 0; i < heads; ++i) {
    ChunkGates& gates = work.gates(work.first_head + i);
    const float total = shared.log2_decay[i][kChunkSteps - 1];
    gates.state_decay[threadIdx.x] = exp2_approx(total);
    if (threadIdx.x >= kChunkSteps) continue;
    const float own = gates.log2_decay[threadIdx.x] = shared.log2_decay[i][threadIdx.x];
    gates.beta[threadIdx.x] = shared.beta[threadIdx.x];
    gates.from_start[threadIdx.x] = exp2_approx(own);
    gates.to_end[threadIdx.x] = exp2_approx(total - own);
  }
  wait_for_stores();
}

template <class T>
struct ChannelDecayMemory {
  union {
    struct {
      SquareTile<T> query[kMaxKeyTiles], key[kMaxKeyTiles];
    } in;
    ChunkSolver<T> solver;
  };
  SquareTile<T> staging[2];
  ChannelDecay<kMaxChunkedKeyWidth> decay;
  float beta[kChunkSteps];
};

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize, 2)
    prepare_channel_decay_kernel(const __grid_constant__ ChunkPrepare<T> p) {
  auto& shared = *dynamic_shared_memory<ChannelDecayMemory<T>>();
  const PreparedChunk<T> work(p);
  const int head = work.first_head, width = p.sizes.key_width;
  const bool is_delta = bool(p.in.beta);
  work.load_async(shared.in.query, shared.in.key);
  shared.decay.load_async(p.in.log_decay[work.at] + work.gate(0, head) * width,
                          int64_t{p.sizes.heads} * width, work.steps, width);
  if (threadIdx.x < kChunkSteps) {
    shared.beta[threadIdx.x] = is_delta ? p.in.beta[work.at][work.gate(threadIdx.x, head)] : 1;
  }
  shared.decay.accumulate();

  const int operands = is_delta ? 3 : 2;
#pragma unroll 1
  for (int tile = 0; tile < work.key_tiles; ++tile) {
#pragma unroll 1
    for (int operand = 0; operand < operands; ++operand) {
      ChunkAccumulator factors = shared.decay.to_edge(tile, operand == kUpdateKey);
      const auto x =
          decayed((operand == kDecayedQuery ? shared.in.query : shared.in.key)[tile], factors);
      wait_for_stores();
      store_fragment(shared.staging[0], x);
      const TileIndex index = {work.at, head * operands + operand, work.chunk * kChunkSteps,
                               tile * kTileSize};
      store_tiles([&] { store_tile(shared.staging[0], p.decayed, index); });
    }
  }

  // A takes the lower triangle of one matrix, and M^T the upper.
  ChunkAccumulator products = {};
#pragma unroll 1
  for (ChunkLevel level = {ChunkLevel::kFirst}; level.level < ChunkLevel::kEnd; ++level.level) {
    ChunkAccumulator scores = {}, key_products = {};
#pragma unroll 1
    for (int tile = 0; tile < work.key_tiles; ++tile) {
      ChunkAccumulator factors = shared.decay.to_cut(tile, level);
      ChunkFragment<T> query = decayed(shared.in.query[tile], factors);
      ChunkFragment<T> key = decayed(shared.in.key[tile], factors);
      wait_for_stores();
      store_fragment(shared.staging[0], key);
      fence_async_proxy();
      __syncthreads();
      gemm_sync(
          [&] {
            gemm_nt(scores, query, shared.staging[0]);
            gemm_nt(key_products, key, shared.staging[0]);
          },
          scores, key_products, query, key);
    }
    for_each_element([&](int half, int i) {
      if (!level.has_pair(row_of(half), column_of(i))) return;
      // Both steps of a pair are on opposite sides of the cut, so the row's side gives the
      // triangle.
      const float score = scores.at(half, i), key_product = key_products.at(half, i);
      products.at(half, i) = level.sign(row_of(half)) < 0 ? key_product : score;
    });
  }

  __syncthreads();
  store_fragment(shared.staging[kScoreMatrix], ChunkFragment<T>::of([&](int half, int i) {
                   return column_of(i) <= row_of(half) ? p.scale * products.at(half, i) : 0;
                 }));
  if (is_delta) {
    shared.solver.solve(products, shared.beta);
    store_fragment(shared.staging[kSolveMatrix], rounded<T>(products));
  }
  work.store_matrices(shared.staging, head, is_delta ? 2 : 1);

  static_assert(kMaxChunkedKeyWidth == kWarpgroupSize);
  ChunkGates& gates = work.gates(head);
  gates.state_decay[threadIdx.x] = exp2_approx(shared.decay.sums[kChunkSteps - 1][threadIdx.x]);
  if (threadIdx.x < kChunkSteps) {
    gates.beta[threadIdx.x] = shared.beta[threadIdx.x];
    gates.log2_decay[threadIdx.x] = 0;
    gates.from_start[threadIdx.x] = gates.to_end[threadIdx.x] = 1;
  }
  wait_for_stores();
}

}  // namespace jaxkern
