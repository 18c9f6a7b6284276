// The two warpgroups that fill the stages of chunk_scan.cuh. The producer copies tiles. With one
// decay a head, a helper finds chunk_prepare.cuh's A and N from the keys, so that they never pass
// through global memory: the scan is bound by its traffic, and they would add two thirds to it.
// Where time is split, several scans need each N, so the first one saves it for the others.
#pragma once

#include "ops/scan/linear_attention/chunk_scan_block.cuh"

namespace jaxkern::scan {

template <class Config>
__device__ void load_chunks(ScanBlock<Config> block) {
  using T = typename Config::T;
  constexpr int kKeyTiles = Config::kKeyTiles;
  const ChunkScan<T>& p = block.p;
  const LinearAttentionSizes& n = p.sizes;
  const Position at = block.at;
  const int key_head = Config::kHasChannelDecay ? block.first_head * (Config::kIsDelta ? 3 : 2)
                                                : block.first_head / n.group_size();
  for (int done = 0; done < block.chunks; ++done) {
    const int chunk = block.chunk(done), row = chunk * kChunkSteps;
    const auto index_of = [&](int slot) { return (block.first_head + slot) * n.chunks() + chunk; };
    block.keys.produce([&](MBarrier& full) {
      const auto load_keys = [&](SquareTile<T>* to, const TileArray<T>& from, int operand) {
        const int head = key_head + (Config::kHasChannelDecay ? operand : 0);
#pragma unroll
        for (int j = 0; j < kKeyTiles; ++j) {
          load_tile(to[j], from, {at, head, row, j * kTileSize}, full);
        }
      };
      load_keys(block.update_key(), p.key, kUpdateKey);
      if (Config::kHasChannelDecay && Config::kIsDelta)
        load_keys(block.read_key(), p.key, kReadKey);
      if (Config::kHasQuery) load_keys(block.query(), p.query, kDecayedQuery);
      const auto* const gates = reinterpret_cast<const ChunkGates*>(p.gates[at]);
#pragma unroll 1
      for (int slot = 0; slot < block.heads(); ++slot) {
        load_struct(block.gates(slot), gates[index_of(slot)], full);
      }
    });
    block.values.produce([&](MBarrier& full) {
#pragma unroll 1
      for (int c = 0; c < block.consumers; ++c) {
        SquareTile<T>* const to = block.value(c);
        const int slot = block.head_slot(c);
        const TileIndex rows = {at, block.first_head + slot, row, block.first_column(c)};
        if (p.value) load_tile(to[0], p.value, rows, full);
        if (!Config::kAddsStates) continue;
        if (p.added_outputs) load_tile(to[1], p.added_outputs, rows, full);
#pragma unroll 1
        for (int j = 0; j < kKeyTiles; ++j) {
          const TileIndex state = {at, index_of(slot), rows.column, j * kTileSize};
          load_tile(to[2 + j], p.added_states, state, full);
        }
      }
      const int count = Config::kHasChannelDecay ? ScanLayout<Config>::kMatrices : 0;
#pragma unroll 1
      for (int m = Config::kHasQuery ? kScoreMatrix : kSolveMatrix; m < count; ++m) {
        load_tile(block.matrices(0)[m], p.matrices, {at, index_of(0) * count + m, 0, 0}, full);
      }
#pragma unroll 1
      for (int slot = 0; slot < (Config::kLoadsSolves ? block.heads() : 0); ++slot) {
        load_tile(block.matrices(slot)[kSolveMatrix], p.solves, {at, index_of(slot), 0, 0}, full);
      }
    });
  }
}

// Calls visit(half, i, exp(-|G_row - G_column|)) for each of this thread's elements.
template <class Visit>
__device__ void for_each_decay(const ChunkGates& gates, Visit visit) {
  const auto of_column = load_by_column(gates.log2_decay);
  const RowPair of_row = load_by_row(gates.log2_decay);
  for_each_element([&](int half, int i) {
    const float difference = of_row[half] - of_column[i];
    visit(half, i, exp2_approx(is_lower(half, i) ? difference : -difference));
  });
}

template <int kKeyTiles, class T>
__device__ void start_products(ChunkAccumulator& x, const SquareTile<T>* rows,
                               const SquareTile<T>* keys) {
  gemm_commit([&] { gemm<Major::kK, Major::kK, kKeyTiles>(x, rows, keys, false); });
}

// N for each of the block's heads, and A too if the scan needs it.
template <class Config>
__device__ void find_solves(const ScanBlock<Config>& block) {
  using T = typename Config::T;
  constexpr int kKeyTiles = Config::kKeyTiles;
  constexpr bool kScores = ScanLayout<Config>::kHasOutput;
#pragma unroll 1
  for (int slot = 0; slot < block.heads(); ++slot) {
    ChunkAccumulator scores = {}, key_products;
    if constexpr (kScores) start_products<kKeyTiles>(scores, block.query(), block.read_key());
    start_products<kKeyTiles>(key_products, block.read_key(), block.read_key());
    kScores ? gemm_wait<0>(scores, key_products) : gemm_wait<0>(key_products);
    // The products of keys are symmetric, so their upper triangle gives M^T.
    for_each_decay(block.gates(slot), [&](int half, int i, float decay) {
      scores.at(half, i) = is_lower(half, i) ? scores.at(half, i) * decay : 0;
      key_products.at(half, i) *= decay;
    });
    const ChunkFragment<T> rounded_scores = rounded<T>(scores, block.p.scale);
    SquareTile<T>* const matrices = block.matrices(slot);
    block.solver().solve(key_products, block.gates(slot).beta, matrices);
    if constexpr (kScores) store_fragment(matrices[kScoreMatrix], rounded_scores);
    store_fragment(matrices[kSolveMatrix], rounded<T>(key_products));
  }
}

template <class Config>
__device__ void find_scores(const ScanBlock<Config>& block) {
  using T = typename Config::T;
  ChunkAccumulator products, scores;
  start_products<Config::kKeyTiles>(products, block.query(), block.read_key());
  gemm_wait<0>(products);
#pragma unroll 1
  for (int slot = 0; slot < block.heads(); ++slot) {
    for_each_decay(block.gates(slot), [&](int half, int i, float decay) {
      scores.at(half, i) = is_lower(half, i) ? products.at(half, i) * decay : 0;
    });
    store_fragment(block.matrices(slot)[kScoreMatrix], rounded<T>(scores, block.p.scale));
  }
}

template <class Config>
__device__ void find_matrices(ScanBlock<Config> block) {
  for (int done = 0; done < block.chunks; ++done) {
    block.keys.wait();
    MBarrier& full = block.values.acquire();
    if constexpr (ScanLayout<Config>::kHasSolver) {
      find_solves(block);
    } else if constexpr (ScanLayout<Config>::kHasOutput) {
      find_scores(block);
    }
    fence_async_proxy();
    full.arrive();
    block.keys.advance();
    block.values.advance();
  }
}

}  // namespace jaxkern::scan
