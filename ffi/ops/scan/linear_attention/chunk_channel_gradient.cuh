// chunk_gradient.cuh's formulas, for a decay on each key channel.
//
// The decay then stays out of W and Z. Their products with Q and K are taken level by level, as in
// channel_decay.cuh, and each gives d_G for every channel and not only its sum.
//
// A block is one warpgroup, which takes one chunk of one head, 64 channels at a time. Shared
// memory: those channels of Q, K, G and of one term of d_G; and five tiles that first hold 64 value
// columns of d_out, E, Y, S and D, then W, Z and the decayed Q and K, and last the results.
#pragma once

#include "ops/scan/linear_attention/channel_decay.cuh"
#include "ops/scan/linear_attention/chunk_gradient.cuh"

namespace jaxkern::scan {

template <class T>
struct ChannelGradientMemory {
  SquareTile<T> query, key;
  union {
    struct {
      SquareTile<T> d_out, errors, d_updates, state, d_state;
    } in;
    struct {
      SquareTile<T> w, z, query, key;
    } level;
  };
  ChannelDecay<kTileSize> decay;                 // And in the end the terms that count from a step.
  float after_step[kChunkSteps][kTileSize + 8];  // As in DecayTerms.
  float whole_chunk[kTileSize], beta[kChunkSteps];
  PipelineBarriers<> barriers;
};

template <class Config>
constexpr Block kChannelGradientBlock = {kWarpgroupSize,
                                         sizeof(ChannelGradientMemory<typename Config::T>), 2};

template <class Config>
JAXKERN_KERNEL channel_gradient(const ChunkGradient<typename Config::T>& p) {
  using T = typename Config::T;
  using Fragment = ChunkFragment<T>;
  auto& shared = *dynamic_shared_memory<ChannelGradientMemory<T>>();
  const LinearAttentionSizes& n = p.sizes;
  const int head = blockIdx.x % n.heads, chunk = blockIdx.x / n.heads % n.chunks();
  const int key_head = head / n.group_size(), matrix = head * n.chunks() + chunk;
  const Position at = n.batch.locate(blockIdx.x / n.heads / n.chunks());
  if (p.needs_repair[at][key_head]) return;
  constexpr bool kDelta = Config::kIsDelta;
  const int first_step = chunk * kChunkSteps, steps = min(kChunkSteps, n.steps - first_step);
  const int64_t first_gate = int64_t{first_step} * n.heads + head;
  const int64_t stride = int64_t{n.heads} * n.key_width;

  if (threadIdx.x == 0) shared.barriers.init(1);
  if (threadIdx.x < kChunkSteps) {
    shared.beta[threadIdx.x] =
        reinterpret_cast<const ChunkGates*>(p.gates[at])[matrix].beta[threadIdx.x];
  }
  __syncthreads();
  Pipeline producer(shared.barriers, 1), consumer(shared.barriers, 1);
  const RowPair beta = load_by_row(shared.beta);

#pragma unroll 1
  for (int channel = 0; channel < n.key_width; channel += kTileSize) {
    const int64_t first_decay = first_gate * n.key_width + channel;
    shared.decay.load_async(p.log_decay[at] + first_decay, stride, steps, n.key_width - channel);

    ChunkAccumulator d_query = {}, d_key = {}, d_update_key = {}, d_scores = {}, d_products = {};
    RowPair whole_chunk = {};
    uint64_t is_raised;
#pragma unroll 1
    for (int column = 0; column < n.value_width; column += kTileSize) {
      auto& in = shared.in;
      const TileIndex rows = {at, head, first_step, column}, state = {at, matrix, column, channel};
      if (threadIdx.x < kProducerThreads) {
        producer.produce([&](MBarrier& full) {
          if (column == 0) {
            load_tile(shared.query, p.query, {at, key_head, first_step, channel}, full);
            load_tile(shared.key, p.key, {at, key_head, first_step, channel}, full);
          }
          load_tile(in.d_out, p.d_out, rows, full);
          load_tile(in.errors, p.errors, rows, full);
          if (kDelta) load_tile(in.d_updates, p.d_updates, rows, full);
          load_tile(in.state, p.checkpoints, state, full);
          load_tile(in.d_state, p.d_checkpoints, state, full);
        });
      }
      __syncwarp();
      if (column == 0) is_raised = shared.decay.accumulate();
      consumer.wait();

      const auto add_products = [&](const SquareTile<T>& tile, ChunkAccumulator& by_step,
                                    ChunkAccumulator& by_channel) {
        Fragment left = load_fragment(tile);
        gemm_sync(
            [&] {
              gemm_nt(by_step, left, in.errors);
              gemm_nn(by_channel, left, in.state);
            },
            by_step, by_channel, left);
      };
      add_products(in.d_out, d_scores, d_query);
      if (kDelta) add_products(in.d_updates, d_products, d_key);
      Fragment errors = load_fragment(in.errors);
      gemm_sync([&] { gemm_nn(d_update_key, errors, in.d_state); }, d_update_key, errors);
      const Fragment x = load_fragment<true>(in.state), y = load_fragment<true>(in.d_state);
      for_each_element(
          [&](int half, int i) { whole_chunk[half] += x.at(half, i) * y.at(half, i); });
      // Y is overwritten only once nothing will load it again.
      if (kDelta && channel + kTileSize >= n.key_width) {
        store_d_value(in.d_updates, shared.beta, p.d_value, rows);
      }
      consumer.release();
    }

    __syncthreads();
    const auto column_beta = load_by_column(shared.beta);
    RowPair d_beta = {};
    store_fragment(shared.level.w, Fragment::of([&](int half, int i) {
                     const float w = p.scale * d_scores.at(half, i) * column_beta[i];
                     return column_of(i) <= row_of(half) ? w : 0;
                   }));
    store_fragment(shared.level.z, Fragment::of([&](int half, int i) {
                     if (column_of(i) == row_of(half)) d_beta[half] = d_products.at(half, i);
                     const float z = -beta[half] * d_products.at(half, i) * column_beta[i];
                     return column_of(i) < row_of(half) ? z : 0;
                   }));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      const float of_beta = quad_sum(d_beta[half]), of_state = quad_sum(whole_chunk[half]);
      if (threadIdx.x % 4) continue;
      if (kDelta && channel == 0 && row < steps) {
        p.d_beta[at][first_gate + row * n.heads] = of_beta;
      }
      shared.whole_chunk[row] = exp2_approx(shared.decay.sums[kChunkSteps - 1][row]) * of_state;
    }

    ChunkAccumulator from_step, factors = shared.decay.to_edge(0, false);
    const Fragment query = load_fragment(shared.query), key = load_fragment(shared.key);
    for_each_element([&](int half, int i) {
      d_query.at(half, i) *= p.scale * factors.at(half, i);
      d_key.at(half, i) *= -beta[half] * factors.at(half, i);
      from_step.at(half, i) =
          query.at(half, i) * d_query.at(half, i) + key.at(half, i) * d_key.at(half, i);
    });
    factors = shared.decay.to_edge(0, true);
    for_each_element([&](int half, int i) {
      const float term = beta[half] * factors.at(half, i) * d_update_key.at(half, i);
      d_key.at(half, i) += term;
      shared.after_step[row_of(half)][column_of(i)] = key.at(half, i) * term;
    });

#pragma unroll 1
    for (ChunkLevel level = {ChunkLevel::kFirst}; level.level < ChunkLevel::kEnd; ++level.level) {
      factors = shared.decay.to_cut(0, level);
      store_fragment(shared.level.query, decayed(shared.query, factors));
      store_fragment(shared.level.key, decayed(shared.key, factors));
      fence_async_proxy();
      __syncthreads();

      const auto of_level = [&](Fragment x) {
#pragma unroll
        for (int i = 0; i < ChunkAccumulator::kCount; i += 2) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto kept = [&](int j) { return level.has_pair(row_of(half), column_of(j)); };
            x.pair(half, i) &= (kept(i) ? 0xffffu : 0) | (kept(i + 1) ? 0xffff0000u : 0);
          }
        }
        return x;
      };
      const auto add_product = [&](ChunkAccumulator& product, Fragment matrix,
                                   const SquareTile<T>& right) {
        Fragment left = of_level(matrix);
        gemm_sync([&] { gemm_nn(product, left, right); }, product, left);
      };
      const auto finish = [&](ChunkAccumulator& gradient, ChunkAccumulator& product,
                              const SquareTile<T>& decayed_rows) {
        const Fragment x = load_fragment(decayed_rows);
        for_each_element([&](int half, int i) {
          gradient.at(half, i) += factors.at(half, i) * product.at(half, i);
          from_step.at(half, i) += level.sign(row_of(half)) * x.at(half, i) * product.at(half, i);
        });
      };
      ChunkAccumulator for_query = {};
      add_product(for_query, load_fragment(shared.level.w), shared.level.key);
      finish(d_query, for_query, shared.level.query);
      ChunkAccumulator for_key = {};
      add_product(for_key, load_fragment<true>(shared.level.w), shared.level.query);
      if (kDelta) {
        // Z + Z^T. One of the two has no bit set in each element.
        Fragment sum = load_fragment(shared.level.z);
        const Fragment transposed = load_fragment<true>(shared.level.z);
#pragma unroll
        for (int i = 0; i < kTileSize / 4; ++i) {
          sum.steps[i / 4][i % 4] |= transposed.steps[i / 4][i % 4];
        }
        add_product(for_key, sum, shared.level.key);
      }
      finish(d_key, for_key, shared.level.key);
      __syncthreads();
    }

    store_fragment(shared.level.query, rounded<T>(d_query));
    store_fragment(shared.level.key, rounded<T>(d_key));
    auto& later = shared.decay.sums;
    for_each_element(
        [&](int half, int i) { later[row_of(half)][column_of(i)] = from_step.at(half, i); });
    store_tiles([&] {
      store_tile(shared.level.query, p.d_query, {at, head, first_step, channel});
      store_tile(shared.level.key, p.d_key, {at, head, first_step, channel});
    });

    // Half of the threads each sum one kind of term along time.
    const int own = threadIdx.x % kTileSize;
    if (threadIdx.x < kTileSize) {
      float sum = 0;
#pragma unroll 8
      for (int step = kChunkSteps - 1; step >= 0; --step) {
        later[step][own] = sum += later[step][own];
      }
    } else {
      float sum = shared.whole_chunk[own];
#pragma unroll 8
      for (int step = 0; step < kChunkSteps; ++step) {
        const float term = shared.after_step[step][own];
        shared.after_step[step][own] = sum;
        sum += term;
      }
    }
    __syncthreads();
    float* const d_log_decay = p.d_log_decay[at] + first_decay + own;
#pragma unroll 4
    for (int step = threadIdx.x / kTileSize; step < steps && channel + own < n.key_width;
         step += 2) {
      const float sum = later[step][own] + shared.after_step[step][own];
      d_log_decay[step * stride] = is_raised >> step & 1 ? 0 : sum;
    }
    wait_for_stores();
  }
}

}  // namespace jaxkern::scan
