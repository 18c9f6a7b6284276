// The tangent, for one decay a head. The state's tangent obeys the same recurrence as the state,
// with three additions to each chunk. This kernel finds them for all chunks in parallel, from the
// forward scan's E and S, and chunk_scan.cuh then runs on them. With u = beta e, and d for the
// tangent of a product in which e and S are held fixed:
//
//   values          d_v_i - d(exp(G_i) k_i S) - sum over j < i of d(<k_i, k_j> u_j)
//   added outputs   scale (d(exp(G_i) q_i S) + sum over j <= i of d(<q_i, k_j> u_j))
//   added state     d(exp(G[last]) S) + sum over j of d(exp(G[last] - G_j) k_j^T u_j)
//
// A block is one warpgroup, which takes one chunk of one head. Shared memory has Q, K and their
// tangents, which become the matrices that multiply S and E; and 64 value columns of E, d_V and S,
// which become the three results.
#pragma once

#include "ops/scan/linear_attention/chunk.cuh"

namespace jaxkern::scan {

template <class Config>
struct ChunkTangentMemory {
  // The first two tiles of `query` are used again for the two matrices of pairs.
  static constexpr int kTiles = Config::kKeyTiles;
  using Tile = SquareTile<typename Config::T>;
  Tile query[kTiles < 2 ? 2 : kTiles], key[kTiles], d_query[kTiles], d_key[kTiles];
  Tile errors, d_value, state[kTiles];
  ChunkGates gates;
  float d_decay[kChunkSteps], d_beta[kChunkSteps];  // The first is the tangent of G.
  PipelineBarriers<> barriers;
};

template <class Config>
constexpr Block kChunkTangentBlock = {kWarpgroupSize, sizeof(ChunkTangentMemory<Config>), 2};

template <class Config>
JAXKERN_KERNEL chunk_tangent(const ChunkTangent<typename Config::T>& p) {
  using T = typename Config::T;
  using Tile = SquareTile<T>;
  using Fragment = ChunkFragment<T>;
  auto& shared = *dynamic_shared_memory<ChunkTangentMemory<Config>>();
  const ChunkGates& gates = shared.gates;
  const LinearAttentionSizes& n = p.sizes;
  const int head = blockIdx.x % n.heads, chunk = blockIdx.x / n.heads % n.chunks();
  const int matrix = head * n.chunks() + chunk, first_step = chunk * kChunkSteps;
  const Position at = n.batch.locate(blockIdx.x / n.heads / n.chunks());
  constexpr int kKeyTiles = Config::kKeyTiles;
  constexpr bool kDelta = Config::kIsDelta;

  if (threadIdx.x == 0) shared.barriers.init(1);
  __syncthreads();
  Pipeline producer(shared.barriers, 1), consumer(shared.barriers, 1);
  const auto load_columns = [&](int column) {
    if (threadIdx.x < kProducerThreads) {
      producer.produce([&](MBarrier& full) {
        load_tile(shared.errors, p.errors, {at, head, first_step, column}, full);
        if (kDelta) load_tile(shared.d_value, p.d_value, {at, head, first_step, column}, full);
        if (column == 0) {
          load_struct(shared.gates, reinterpret_cast<const ChunkGates*>(p.gates[at])[matrix], full);
        }
#pragma unroll 1
        for (int j = 0; j < kKeyTiles; ++j) {
          load_tile(shared.state[j], p.checkpoints, {at, matrix, column, j * kTileSize}, full);
          if (column > 0) continue;
          const TileIndex keys = {at, head / n.group_size(), first_step, j * kTileSize};
          load_tile(shared.query[j], p.query, keys, full);
          load_tile(shared.key[j], p.key, keys, full);
          load_tile(shared.d_query[j], p.d_query, keys, full);
          load_tile(shared.d_key[j], p.d_key, keys, full);
        }
      });
    }
    __syncwarp();
  };
  load_columns(0);

  if (threadIdx.x < kWarpSize) {
    Values<float, 2> terms;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int step = 2 * threadIdx.x + j;
      const int64_t gate = int64_t{min(first_step + step, n.steps - 1)} * n.heads + head;
      const float d_log_decay = p.d_log_decay[at][gate];
      shared.d_beta[step] = kDelta ? p.d_beta[at][gate] : 0;
      terms[j] = first_step + step < n.steps ? d_log_decay : 0;
    }
    store(shared.d_decay + 2 * threadIdx.x, cumulative_sums(terms));
  }
  __syncthreads();
  consumer.wait();

  const RowPair d_decay = load_by_row(shared.d_decay);
  // The matrix that multiplies E in the sum over pairs, up to `diagonal`.
  const auto pair_tangents = [&](const Tile* rows, const Tile* d_rows, float scale, int diagonal) {
    ChunkAccumulator products = {}, d_products = {};
#pragma unroll 1
    for (int j = 0; j < kKeyTiles; ++j) {
      Fragment left = load_fragment(rows[j]), d_left = load_fragment(d_rows[j]);
      gemm_sync(
          [&] {
            gemm_nt(products, left, shared.key[j]);
            gemm_nt(d_products, left, shared.d_key[j]);
            gemm_nt(d_products, d_left, shared.key[j]);
          },
          products, d_products, left, d_left);
    }
    const RowPair row_decay = load_by_row(gates.log2_decay);
    const auto column_decay = load_by_column(gates.log2_decay), beta = load_by_column(gates.beta);
    const auto column_d_decay = load_by_column(shared.d_decay),
               d_beta = load_by_column(shared.d_beta);
    return Fragment::of([&](int half, int i) {
      const float d_weight = beta[i] * (d_decay[half] - column_d_decay[i]) + d_beta[i];
      const float sum = beta[i] * d_products.at(half, i) + d_weight * products.at(half, i);
      const float decay = exp2_approx(row_decay[half] - column_decay[i]);
      return column_of(i) <= row_of(half) + diagonal ? scale * decay * sum : 0;
    });
  };
  Fragment for_outputs = pair_tangents(shared.query, shared.d_query, p.scale, 0), for_values = {};
  if (kDelta) for_values = pair_tangents(shared.key, shared.d_key, -1, -1);
  __syncthreads();

  const float last_d_decay = shared.d_decay[kChunkSteps - 1];
  Tile *const output_rows = shared.d_query, *const value_rows = shared.d_key,
              *const update_keys = shared.key;
#pragma unroll 1
  for (int j = 0; j < kKeyTiles; ++j) {
    const RowPair from_start = load_by_row(gates.from_start), to_end = load_by_row(gates.to_end);
    const RowPair beta = load_by_row(gates.beta), d_beta = load_by_row(shared.d_beta);
    const Fragment query = load_fragment(shared.query[j]),
                   d_query = load_fragment(shared.d_query[j]);
    const Fragment key = load_fragment(shared.key[j]), d_key = load_fragment(shared.d_key[j]);
    __syncwarp();  // A warp overwrites only the rows that it has just read.
    const auto reading = [&](const Fragment& x, const Fragment& d_x, float scale) {
      return Fragment::of([&](int half, int i) {
        return scale * from_start[half] * (d_x.at(half, i) + d_decay[half] * x.at(half, i));
      });
    };
    store_fragment(output_rows[j], reading(query, d_query, p.scale));
    store_fragment(value_rows[j], reading(key, d_key, -1));
    store_fragment(
        update_keys[j], Fragment::of([&](int half, int i) {
          const float d_weight = beta[half] * (last_d_decay - d_decay[half]) + d_beta[half];
          return to_end[half] * (beta[half] * d_key.at(half, i) + d_weight * key.at(half, i));
        }));
  }
  // These cannot stay in registers through the loop: see gemm.cuh.
  Tile &output_pairs = shared.query[0], &value_pairs = shared.query[1];
  store_fragment(output_pairs, for_outputs);
  store_fragment(value_pairs, for_values);
  fence_async_proxy();
  __syncthreads();

#pragma unroll 1
  for (int column = 0;;) {
    // sum += pairs E + rows S
    const auto add_products = [&](ChunkAccumulator& sum, const Tile& pair_tile, const Tile* rows) {
      Fragment pairs = load_fragment(pair_tile);
      gemm_sync([&] { gemm_nn(sum, pairs, shared.errors); }, sum, pairs);
#pragma unroll 1
      for (int j = 0; j < kKeyTiles; ++j) {
        Fragment left = load_fragment(rows[j]);
        gemm_sync([&] { gemm_nt(sum, left, shared.state[j]); }, sum, left);
      }
    };
    const auto widened = [](const Tile& tile, float scale) {
      const Fragment x = load_fragment(tile);
      __syncwarp();  // The sum goes back to the same rows.
      ChunkAccumulator result;
      for_each_element([&](int half, int i) { result.at(half, i) = scale * x.at(half, i); });
      return result;
    };
    ChunkAccumulator outputs = {};
    add_products(outputs, output_pairs, output_rows);
    if (kDelta) {
      ChunkAccumulator values = widened(shared.d_value, 1);
      add_products(values, value_pairs, value_rows);
      store_fragment(shared.d_value, rounded<T>(values));
    }
    Fragment errors = load_fragment<true>(shared.errors);
    __syncthreads();
    store_fragment(shared.errors, rounded<T>(outputs));
#pragma unroll 1
    for (int j = 0; j < kKeyTiles; ++j) {
      ChunkAccumulator added = widened(shared.state[j], gates.state_decay[0] * last_d_decay);
      gemm_sync([&] { gemm_nn(added, errors, update_keys[j]); }, added, errors);
      store_fragment(shared.state[j], rounded<T>(added));
    }
    store_tiles([&] {
      store_tile(shared.errors, p.added_outputs, {at, head, first_step, column});
      if (kDelta) store_tile(shared.d_value, p.values, {at, head, first_step, column});
      for (int j = 0; j < kKeyTiles; ++j) {
        store_tile(shared.state[j], p.added_states, {at, matrix, column, j * kTileSize});
      }
    });
    wait_for_stores();
    if ((column += kTileSize) >= n.value_width) break;
    consumer.release();
    load_columns(column);
    consumer.wait();
  }
}

}  // namespace jaxkern::scan
