// The part of the chunked algorithm that does not depend on the state, for all chunks in parallel.
// With G the cumulative log decay in a chunk, and <a_i, b_j> the dot product of two rows decayed by
// exp(G_i - G_j):
//
//   scores   A = scale <q_i, k_j> for j <= i
//   solve    N = (I + M diag(beta))^-1 M,   M = <k_i, k_j> for j < i
//
// N is stored transposed. With one decay a head, the products are one GEMM and an exponential for
// each pair. The scan then finds A and N itself, and only the gates are prepared here.
//
// With a decay for each channel, the products are those of channel_decay.cuh. A block is one
// warpgroup. Shared memory has q and k, the sums of the decays, and the results.
#pragma once

#include "ops/scan/linear_attention/channel_decay.cuh"
#include "ops/scan/linear_attention/chunk_solve.cuh"

namespace jaxkern::scan {

// One chunk of one head.
template <class T>
struct PreparedChunk {
  const ChunkPrepare<T>& p;
  Position at;
  int head, chunk, steps, key_tiles;

  __device__ PreparedChunk(const ChunkPrepare<T>& p, unsigned index) : p(p) {
    const LinearAttentionSizes& n = p.sizes;
    head = index % n.heads;
    chunk = index / n.heads % n.chunks();
    at = n.batch.locate(index / n.heads / n.chunks());
    steps = min(kChunkSteps, n.steps - chunk * kChunkSteps);
    key_tiles = tiles_for(n.key_width);
  }

  // A step past the end reads the last one, so that loads need no branch.
  __device__ int64_t gate(int step) const {
    return (int64_t{chunk} * kChunkSteps + min(step, steps - 1)) * p.sizes.heads + head;
  }
  __device__ ChunkGates& gates() const {
    return reinterpret_cast<ChunkGates*>(p.gates[at])[int64_t{head} * p.sizes.chunks() + chunk];
  }

  __device__ void load_async(SquareTile<T>* query, SquareTile<T>* key) const {
    const LinearAttentionSizes& n = p.sizes;
    const int64_t stride = int64_t{n.key_heads} * n.key_width;
    const int64_t first = chunk * kChunkSteps * stride + head / n.group_size() * n.key_width;
#pragma unroll 1
    for (int i = 0; i < 2 * key_tiles; ++i) {
      const int tile = i / 2, column = tile * kTileSize;
      const T* const from = (i % 2 ? p.in.key : p.in.query)[at] + first + column;
      (i % 2 ? key : query)[tile].template load_async<kWarpgroupSize>(from, stride, steps,
                                                                      n.key_width - column);
    }
  }

  __device__ void store_matrices(const SquareTile<T>* matrices, int count) const {
    store_tiles([&] {
      for (int m = 0; m < count; ++m) {
        store_tile(matrices[m], p.matrices,
                   {at, (head * p.sizes.chunks() + chunk) * count + m, 0, 0});
      }
    });
  }
};

// With one decay a head. A warp takes one chunk of one head, and a lane two steps.
template <class Config>
constexpr Block kPrepareGatesBlock = {.threads = kWarpgroupSize};

template <class Config>
JAXKERN_KERNEL prepare_gates(const ChunkPrepare<typename Config::T>& p) {
  using T = typename Config::T;
  const int64_t index = (int64_t{blockIdx.x} * kWarpgroupSize + threadIdx.x) / kWarpSize;
  if (index >= p.chunk_count()) return;
  const PreparedChunk<T> work(p, index);
  const int step = 2 * (threadIdx.x % kWarpSize);
  Values<float, 2> terms, beta;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float log_decay = p.in.log_decay[work.at][work.gate(step + i)];
    beta[i] = p.in.beta ? p.in.beta[work.at][work.gate(step + i)] : 1;
    terms[i] = step + i < work.steps ? clamped_log2_decay(log_decay) : 0;
  }
  const Values<float, 2> sums = cumulative_sums(terms);
  const float total = __shfl_sync(kFullMask, sums[1], kWarpSize - 1), decay = exp2_approx(total);
  ChunkGates& gates = work.gates();
  store(gates.log2_decay + step, sums);
  store(gates.beta + step, beta);
  store<float, 2>(gates.from_start + step, {exp2_approx(sums[0]), exp2_approx(sums[1])});
  store<float, 2>(gates.to_end + step,
                  {exp2_approx(total - sums[0]), exp2_approx(total - sums[1])});
  store<float, 4>(gates.state_decay + 2 * step, {decay, decay, decay, decay});
}

template <class T>
struct ChannelDecayMemory {
  union {
    SquareTile<T> query[kNarrowKeyTiles];
    ChunkSolver solver;
  };
  SquareTile<T> key[kNarrowKeyTiles];
  SquareTile<T> staging[2];
  ChannelDecay<kNarrowKeyWidth> decay;
  float beta[kChunkSteps];
};

template <class Config>
constexpr Block kPrepareChannelDecayBlock = {kWarpgroupSize,
                                             sizeof(ChannelDecayMemory<typename Config::T>), 2};

template <class Config>
JAXKERN_KERNEL prepare_channel_decay(const ChunkPrepare<typename Config::T>& p) {
  using T = typename Config::T;
  auto& shared = *dynamic_shared_memory<ChannelDecayMemory<T>>();
  const PreparedChunk<T> work(p, blockIdx.x);
  const int head = work.head, width = p.sizes.key_width;
  constexpr bool kDelta = Config::kIsDelta;
  work.load_async(shared.query, shared.key);
  shared.decay.load_async(p.in.log_decay[work.at] + work.gate(0) * width,
                          int64_t{p.sizes.heads} * width, work.steps, width);
  if (threadIdx.x < kChunkSteps) {
    shared.beta[threadIdx.x] = kDelta ? p.in.beta[work.at][work.gate(threadIdx.x)] : 1;
  }
  shared.decay.accumulate();

  const int operands = kDelta ? 3 : 2;
#pragma unroll 1
  for (int tile = 0; tile < work.key_tiles; ++tile) {
#pragma unroll 1
    for (int operand = 0; operand < operands; ++operand) {
      ChunkAccumulator factors = shared.decay.to_edge(tile, operand == kUpdateKey);
      const auto x = decayed((operand == kDecayedQuery ? shared.query : shared.key)[tile], factors);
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
      ChunkFragment<T> query = decayed(shared.query[tile], factors);
      ChunkFragment<T> key = decayed(shared.key[tile], factors);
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
                   return is_lower(half, i) ? p.scale * products.at(half, i) : 0;
                 }));
  if (kDelta) {
    shared.solver.solve(products, shared.beta, shared.key);
    store_fragment(shared.staging[kSolveMatrix], rounded<T>(products));
  }
  work.store_matrices(shared.staging, kDelta ? 2 : 1);

  static_assert(kNarrowKeyWidth == kWarpgroupSize);
  ChunkGates& gates = work.gates();
  gates.state_decay[threadIdx.x] = exp2_approx(shared.decay.sums[kChunkSteps - 1][threadIdx.x]);
  if (threadIdx.x < kChunkSteps) {
    gates.beta[threadIdx.x] = shared.beta[threadIdx.x];
    gates.log2_decay[threadIdx.x] = 0;
    gates.from_start[threadIdx.x] = gates.to_end[threadIdx.x] = 1;
  }
  wait_for_stores();
}

}  // namespace jaxkern::scan
