// The last step of problem.h's gradient on tensor cores, for one decay a head. With B = diag(beta),
// U = B E, d_V = B Y, and L = exp(G_i - G_j):
//
//   W = scale L * (d_out U^T) for j <= i,      Z = -L * (d_V U^T) for j < i
//   d_Q = W K + scale exp(G) d_out S^T
//   d_K = W^T Q + (Z + Z^T) K - exp(G) d_V S^T + exp(G[last] - G) U D^T
//
// Each product has a factor exp(G_i), or exp(-G_i), for its row i. Its dot product with q_i or k_i
// is therefore a term of d_G_i. Terms that cancel come from the same rounded W and Z, so they do.
//
// Blocks are persistent. A task is one chunk of some heads of a group, and a consumer takes 64 key
// channels of it. Shared memory: Q and K for two tasks; two tiles for each consumer, which hold W
// and Z and then the results; and the stages, each with 64 value columns of d_out, E, Y, S and D.
#pragma once

#include "ops/scan/linear_attention/chunk.cuh"

namespace jaxkern::scan {

// One consumer's terms of d_log_decay.
struct DecayTerms {
  float from_step[kChunkSteps];   // They count for that step's decay and the earlier ones.
  float after_step[kChunkSteps];  // They count for the later ones.
  float whole_chunk[kWarpgroupSize / kWarpSize];

  // Called by one warp, which takes two steps a lane.
  __device__ Values<float, 2> d_log_decay() const {
    const int lane = threadIdx.x % kWarpSize, step = 2 * lane;
    float later = from_step[step] + from_step[step + 1];
    float earlier = lane ? after_step[step - 2] + after_step[step - 1] : 0;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float above = __shfl_down_sync(kFullMask, later, distance);
      const float below = __shfl_up_sync(kFullMask, earlier, distance);
      if (lane + distance < kWarpSize) later += above;
      if (lane >= distance) earlier += below;
    }
    float first = later + earlier;
    for (const float term : whole_chunk) first += term;
    return {first, first - from_step[step] + after_step[step]};
  }
};

// Offsets count tiles.
struct GradientLayout {
  static constexpr int kTaskBuffers = 2;
  int consumers, rows;  // `rows` is how many of d_out, E and Y there are.

  constexpr int query(int buffer, int consumer) const {
    return 2 * (buffer * consumers + consumer);
  }
  constexpr int scratch(int consumer) const { return query(kTaskBuffers, consumer); }
  constexpr int stage(int index) const { return scratch(consumers) + index * state(consumers); }
  constexpr int state(int consumer) const { return rows + 2 * consumer; }  // In a stage.
  constexpr size_t shared_bytes(int stages) const {
    return stage(stages) * kTileBytes + 2 * sizeof(PipelineBarriers<>) +
           stages * sizeof(ChunkGates) + consumers * sizeof(DecayTerms);
  }
};

template <class Config>
constexpr GradientLayout kGradientLayout = {Config::kConsumers, Config::kIsDelta ? 3 : 2};
template <class Config>
constexpr int kGradientStages = stages_for(
    [](int stages) { return GradientLayout(kGradientLayout<Config>).shared_bytes(stages); },
    Config::kSharedBytes);

template <class Config>
constexpr Block kChunkGradientBlock = {
    pipeline_threads(Config::kConsumers),
    kGradientLayout<Config>.shared_bytes(kGradientStages<Config>), 1};

template <class Config>
JAXKERN_KERNEL chunk_gradient(const ChunkGradient<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr bool kDelta = Config::kIsDelta;
  constexpr int kKeyTiles = Config::kKeyTiles, kStages = kGradientStages<Config>;
  using Tile = SquareTile<T>;
  using Fragment = ChunkFragment<T>;
  enum { kCotangents, kErrors, kUpdateCotangents };
  const LinearAttentionSizes& n = p.sizes;
  constexpr GradientLayout layout = kGradientLayout<Config>;
  Tile* const tiles = dynamic_shared_memory<Tile>();
  auto* const barriers = reinterpret_cast<PipelineBarriers<>*>(tiles + layout.stage(kStages));
  auto* const all_gates = reinterpret_cast<ChunkGates*>(barriers + 2);
  auto* const all_terms = reinterpret_cast<DecayTerms*>(all_gates + kStages);

  // The consumers that have work. They take the tiles of the keys in equal rounds.
  constexpr int kActive = kKeyTiles % layout.consumers ? 1 : layout.consumers;
  const int part_heads = n.group_size() / p.parts;
  if (threadIdx.x < 2) barriers[threadIdx.x].init(kActive);
  __syncthreads();
  Pipeline pipeline(barriers[0], kStages), operands(barriers[1], GradientLayout::kTaskBuffers);

  const auto for_each_task = [&](auto run) {
    const unsigned all_parts = n.key_heads * p.parts, chunks = n.chunks();
    const unsigned tasks = n.batch.size() * chunks * all_parts;
    for (unsigned task = blockIdx.x; task < tasks; task += gridDim.x) {
      const unsigned item = task / all_parts / chunks, items = n.batch.items;
      const Position at = {item / items, item % items};
      const int part = task % all_parts;
      if (p.needs_repair[at][part / p.parts]) continue;
      // With a constant bound, ptxas spills several times as much.
      for (int first_tile = 0; first_tile < tiles_for(n.key_width); first_tile += kActive) {
        run(at, int(task / all_parts % chunks), part, first_tile);
      }
    }
  };

  const auto produce = [&] {
    for_each_task([&](Position at, int chunk, int part, int first_tile) {
      const int row = chunk * kChunkSteps;
      operands.produce([&](MBarrier& full) {
#pragma unroll 1
        for (int c = 0; c < kActive; ++c) {
          const TileIndex index = {at, part / p.parts, row, (first_tile + c) * kTileSize};
          load_tile(tiles[layout.query(operands.stage(), c)], p.query, index, full);
          load_tile(tiles[layout.query(operands.stage(), c) + 1], p.key, index, full);
        }
      });
      for (int head = part * part_heads; head < (part + 1) * part_heads; ++head) {
        for (int column = 0; column < n.value_width; column += kTileSize) {
          pipeline.produce([&](MBarrier& full) {
            Tile* const stage = tiles + layout.stage(pipeline.stage());
            const TileIndex index = {at, head, row, column};
            const int matrix = head * n.chunks() + chunk;
            load_struct(all_gates[pipeline.stage()],
                        reinterpret_cast<const ChunkGates*>(p.gates[at])[matrix], full);
            load_tile(stage[kCotangents], p.d_out, index, full);
            load_tile(stage[kErrors], p.errors, index, full);
            if (kDelta) load_tile(stage[kUpdateCotangents], p.d_updates, index, full);
#pragma unroll 1
            for (int c = 0; c < kActive; ++c) {
              const TileIndex state = {at, matrix, column, (first_tile + c) * kTileSize};
              load_tile(stage[layout.state(c)], p.checkpoints, state, full);
              load_tile(stage[layout.state(c) + 1], p.d_checkpoints, state, full);
            }
          });
        }
      }
    });
  };

  const auto consume = [&](int consumer) {
    if (consumer >= kActive) return;
    Tile* const scratch = tiles + layout.scratch(consumer);
    DecayTerms& terms = all_terms[consumer];
    const auto times = [](RowPair a, RowPair b) { return RowPair{a[0] * b[0], a[1] * b[1]}; };

    // total += factor * (left right), and dots += the row sums of that times `weights`.
    const auto add_product = [](ChunkAccumulator& total, RowPair factor, Fragment left,
                                const Tile& right, const Tile& weights, RowPair& dots) {
      ChunkAccumulator product = {};
      gemm_sync([&] { gemm_nn(product, left, right); }, product, left);
      const Fragment x = load_fragment(weights);
      RowPair sums = {};
      for_each_element([&](int half, int i) {
        sums[half] = fmaf(x.at(half, i), product.at(half, i), sums[half]);
        total.at(half, i) = fmaf(factor[half], product.at(half, i), total.at(half, i));
      });
      dots = {fmaf(factor[0], sums[0], dots[0]), fmaf(factor[1], sums[1], dots[1])};
    };

    for_each_task([&](Position at, int chunk, int part, int first_tile) {
      const int key_tile = first_tile + consumer, first_step = chunk * kChunkSteps;
      const Tile& query = tiles[layout.query(operands.stage(), consumer)];
      const Tile& key = (&query)[1];
      const auto gate = [&](int step, int head) {
        return int64_t{first_step + step} * n.heads + head;
      };
      operands.wait();
      ChunkAccumulator d_query = {}, d_key = {};

      for (int head = part * part_heads; head < (part + 1) * part_heads; ++head) {
        ChunkAccumulator d_scores = {}, d_products = {};
        RowPair from_step = {}, after_step = {}, as_column = {};
        float whole_chunk = 0;
        for (int column = 0;; column += kTileSize) {
          const Tile* const stage = tiles + layout.stage(pipeline.stage());
          const Tile &state = stage[layout.state(consumer)], &d_state = (&state)[1];
          const ChunkGates& gates = all_gates[pipeline.stage()];
          pipeline.wait();

          Fragment left = load_fragment(stage[kCotangents]);
          gemm_sync([&] { gemm_nt(d_scores, left, stage[kErrors]); }, d_scores, left);
          add_product(d_query, load_by_row(gates.from_start, p.scale), left, state, query,
                      from_step);
          if constexpr (kDelta) {
            left = load_fragment(stage[kUpdateCotangents]);
            gemm_sync([&] { gemm_nt(d_products, left, stage[kErrors]); }, d_products, left);
            add_product(d_key, times(load_by_row(gates.from_start, -1), load_by_row(gates.beta)),
                        left, state, key, from_step);
          }
          add_product(d_key, times(load_by_row(gates.to_end), load_by_row(gates.beta)),
                      load_fragment(stage[kErrors]), d_state, key, after_step);

          const Fragment x = load_fragment(state), y = load_fragment(d_state);
          float sum = 0;
          for_each_element([&](int half, int i) { sum = fmaf(x.at(half, i), y.at(half, i), sum); });
          whole_chunk = fmaf(gates.state_decay[0], sum, whole_chunk);

          // Y is overwritten only once nothing will load it again.
          if (kDelta && key_tile == kKeyTiles - 1) {
            store_d_value(stage[kUpdateCotangents], gates.beta, p.d_value,
                          {at, head, first_step, column});
          }
          // The last stage is kept for its gates.
          if (column + kTileSize >= n.value_width) break;
          pipeline.release();
        }

        const ChunkGates& gates = all_gates[pipeline.stage()];
        const auto column_decay = load_by_column(gates.log2_decay);
        const auto column_beta = load_by_column(gates.beta);
        const RowPair row_decay = load_by_row(gates.log2_decay);
        const RowPair row_factor = load_by_row(gates.beta, -1);
        RowPair d_beta = {};
        for_each_element([&](int half, int i) {
          const int column = column_of(i);
          const float exponent =
              column <= row_of(half) ? row_decay[half] - column_decay[i] : -INFINITY;
          const float factor = exp2_approx(exponent) * column_beta[i];
          d_scores.at(half, i) *= p.scale * factor;
          if (column == row_of(half)) d_beta[half] = d_products.at(half, i);
          d_products.at(half, i) *= column == row_of(half) ? 0 : row_factor[half] * factor;
        });
        pipeline.release();

        const Fragment w = rounded<T>(d_scores);
        const Fragment z = rounded<T>(d_products);
        if (head == part * part_heads) wait_for_stores();
        store_fragment(scratch[0], w);
        if (kDelta) store_fragment(scratch[1], z);
        add_product(d_query, {1, 1}, w, key, query, from_step);
        if constexpr (kDelta) add_product(d_key, {1, 1}, z, key, key, from_step);
        warpgroup_sync();
        add_product(d_key, {1, 1}, load_fragment<true>(scratch[0]), query, key, as_column);
        if constexpr (kDelta) {
          add_product(d_key, {1, 1}, load_fragment<true>(scratch[1]), key, key, as_column);
        }

#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float from = quad_sum(from_step[half] - as_column[half]);
          const float after = quad_sum(after_step[half]);
          const float of_beta = kDelta ? quad_sum(d_beta[half]) : 0;
          if (threadIdx.x % 4) continue;
          terms.from_step[row_of(half)] = from;
          terms.after_step[row_of(half)] = after;
          if (kDelta && key_tile == 0 && first_step + row_of(half) < n.steps) {
            p.d_beta[at][gate(row_of(half), head)] = of_beta;
          }
        }
#pragma unroll
        for (int distance = 1; distance < kWarpSize; distance *= 2) {
          whole_chunk += __shfl_xor_sync(kFullMask, whole_chunk, distance);
        }
        if (threadIdx.x % kWarpSize == 0) {
          terms.whole_chunk[thread_in_warpgroup() / kWarpSize] = whole_chunk;
        }
        warpgroup_sync();
        if (thread_in_warpgroup() < kWarpSize) {
          const RowPair both = terms.d_log_decay();
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int step = 2 * thread_in_warpgroup() + i;
            if (first_step + step < n.steps) {
              p.d_log_decay[at][gate(step, head) * kKeyTiles + key_tile] = both[i];
            }
          }
        }
      }

      operands.release();
      store_fragment(scratch[0], rounded<T>(d_query));
      store_fragment(scratch[1], rounded<T>(d_key));
      store_tiles([&] {
        const TileIndex index = {at, part, first_step, key_tile * kTileSize};
        store_tile(scratch[0], p.d_query, index);
        store_tile(scratch[1], p.d_key, index);
      });
    });
    wait_for_stores();
  };
  specialize_warps(produce, consume);
}

}  // namespace jaxkern::scan
