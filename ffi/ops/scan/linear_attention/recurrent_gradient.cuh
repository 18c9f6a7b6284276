// The last step of problem.h's gradient, a step at a time. Given u and d_v, the rows of a state are
// independent, and a chunk is swept once in each direction:
//
//   forward    d_k = -P d_v,   S = P + k^T u,   d_q = scale S d_out
//   backward   d_k += D u
//
// d_log_decay[t] is the sum of P * (D - k^T d_v) along a row. It is found at the chunk's end, and
// each step back adds q d_q - k (P d_v + D u).
//
// A block takes one chunk of some heads of a group, 32 rows at a time. kLanes lanes hold four rows,
// 16 columns a lane. Shared memory has a few steps of the operands, and the 32 rows' gradients.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/scan/linear_attention/problem.h"
#include "ops/scan/linear_attention/recurrent_math.cuh"

namespace jaxkern::scan {

constexpr int kGradientRows = 32;

template <int kLanes>
struct alignas(kPackBytes) RecurrentGradientTile {
  static constexpr int kThreads = kGradientRows / kThreadLines * kLanes;
  static constexpr int kColumns = kLaneElements * kLanes;
  static constexpr int kSteps = 4;  // Their loads must fit in registers.

  float d_out[kSteps][kColumns], errors[kSteps][kColumns], d_updates[kSteps][kColumns];
  float query[kSteps][kGradientRows], key[kSteps][kGradientRows], decay[kSteps][kGradientRows];
  float d_query[kChunkSteps][kGradientRows], d_key[kChunkSteps][kGradientRows];
  float d_log_decay[kChunkSteps][kGradientRows + 1], beta[kSteps];
};

template <class Config>
constexpr Block kRecurrentGradientBlock = {RecurrentGradientTile<Config::kLanes>::kThreads,
                                           sizeof(RecurrentGradientTile<Config::kLanes>)};

template <class Config>
JAXKERN_KERNEL recurrent_gradient(const RecurrentGradient<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kLanes = Config::kLanes;
  using Tile = RecurrentGradientTile<kLanes>;
  using Lanes = LaneGroup<float, kLanes>;
  using Line = Values<float, kThreadLines>;
  using Matrix = Values<Line, kLaneElements>;
  Tile& tile = *dynamic_shared_memory<Tile>();
  const LinearAttentionSizes& n = p.sizes;

  const int all_parts = n.key_heads * p.parts, part = blockIdx.x % all_parts;
  const int key_head = part / p.parts, chunk = blockIdx.x / all_parts % n.chunks();
  const Position at = n.batch.locate(blockIdx.x / all_parts / n.chunks());
  if (p.needs_repair && !p.needs_repair[at][key_head]) return;
  const int part_heads = n.group_size() / p.parts, first_head = part * part_heads;
  const int64_t first_step = chunk * kChunkSteps;
  const int steps = min(kChunkSteps, n.steps - chunk * kChunkSteps);
  const int tile_row = threadIdx.x / kLanes * kThreadLines, own_row = tile_row + Lanes::lane();
  const bool has_own_row = Lanes::lane() < kThreadLines;
  const auto gate_of = [&](int step, int head) { return (first_step + step) * n.heads + head; };
  const auto for_matrix = [](auto visit) {
#pragma unroll
    for (int i = 0; i < kLaneElements * kThreadLines; ++i) {
      visit(i / kThreadLines, i % kThreadLines);
    }
  };

  for (int first_row = 0; first_row < n.key_width; first_row += kGradientRows) {
    __syncthreads();
    for (int i = threadIdx.x; i < kChunkSteps * kGradientRows; i += Tile::kThreads) {
      tile.d_query[i / kGradientRows][i % kGradientRows] = 0;
      tile.d_key[i / kGradientRows][i % kGradientRows] = 0;
    }
    for (int head = first_head; head < first_head + part_heads; ++head) {
      const auto load_checkpoint = [&](const Items<const T>& from) {
        const int64_t index = int64_t{head} * n.chunks() + chunk;
        const T* const first =
            from[at] + index * n.value_width * n.key_width + first_row + tile_row;
        Matrix matrix;
        for_matrix([&](int i, int j) {
          const int column = Lanes::index(i);
          const bool exists = column < n.value_width && first_row + tile_row + j < n.key_width;
          matrix[i][j] = exists ? widen(first[column * n.key_width + j]) : 0;
        });
        return matrix;
      };
      // Returns whether any of the steps is a reset.
      const auto load_steps = [&](int first) {
        const int count = min(Tile::kSteps, steps - first);
        using Rows = StepLoad<T, Tile::kThreads, Tile::kSteps, Tile::kColumns>;
        using Keys = StepLoad<T, Tile::kThreads, Tile::kSteps, kGradientRows>;
        using Decays = StepLoad<float, Tile::kThreads, Tile::kSteps, kGradientRows>;
        const int64_t heads = n.heads, gate = gate_of(first, head);
        const void* const stand_in = p.in.log_decay.data;
        const auto rows = [&](const Items<const T>& x) {
          return Rows(x, at, gate * n.value_width, heads * n.value_width, count, n.value_width,
                      stand_in);
        };
        const auto keys = [&](const Items<const T>& x) {
          const int64_t stride = int64_t{n.key_heads} * n.key_width;
          const int64_t offset = (first_step + first) * stride + key_head * n.key_width + first_row;
          return Keys(x, at, offset, stride, count, n.key_width - first_row, stand_in);
        };
        const int first_channel = n.has_channel_decay ? first_row : 0;
        const Rows d_out = rows(p.d_out), errors = rows(p.errors), d_updates = rows(p.d_updates);
        const Keys query = keys(p.in.query), key = keys(p.in.key);
        const Decays log_decay(p.in.log_decay, at, gate * n.decay_width() + first_channel,
                               heads * n.decay_width(), count, n.decay_width() - first_channel,
                               stand_in);
        const StepLoad<float, Tile::kThreads, Tile::kSteps, 1> beta(p.in.beta, at, gate, heads,
                                                                    count, 1, stand_in);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < Rows::kCount; ++i) {
          const int step = Rows::step(i), column = Rows::column(i);
          tile.d_out[step][column] = p.scale * d_out.or_zero(i);
          tile.errors[step][column] = errors.or_zero(i);
          tile.d_updates[step][column] = d_updates.or_zero(i);
        }
        if (threadIdx.x < Tile::kSteps) tile.beta[threadIdx.x] = p.in.beta ? beta.or_zero(0) : 1;
        bool has_reset = false;
#pragma unroll
        for (int i = 0; i < Keys::kCount; ++i) {
          const int step = Keys::step(i), row = Keys::column(i);
          if (Tile::kSteps * kGradientRows < Tile::kThreads && step >= Tile::kSteps) break;
          tile.query[step][row] = query.or_zero(i);
          tile.key[step][row] = key.or_zero(i);
          has_reset |= is_reset(tile.decay[step][row] = decay_of(log_decay.or_last(i)));
        }
        return __syncthreads_or(has_reset);
      };
      const auto line_of = [&](const float* rows) {
        return bit_cast<Line>(*reinterpret_cast<const float4*>(rows + tile_row));
      };
      Matrix state = load_checkpoint(p.checkpoints);
      const auto apply_decay = [&](int step, bool may_reset) {
        const Line decay = line_of(tile.decay[step]);
        if (may_reset) {
          for_matrix([&](int i, int j) { state[i][j] = is_reset(decay[j]) ? 0 : state[i][j]; });
        }
        for_matrix([&](int i, int j) { state[i][j] *= decay[j]; });
      };
      const auto read_state = [&](const Values<float, kLaneElements>& vector) {
        Line sums = {};
        for_matrix([&](int i, int j) { sums[j] = fmaf(state[i][j], vector[i], sums[j]); });
        return Lanes::own(Lanes::sum(sums));
      };
      const auto add_outer = [&](const float* rows, const float* columns, float factor) {
        const Line line = line_of(rows);
        const auto vector = Lanes::load(columns);
        for_matrix(
            [&](int i, int j) { state[i][j] = fmaf(factor * line[j], vector[i], state[i][j]); });
      };

      for (int first = 0; first < steps; first += Tile::kSteps) {
        const bool may_reset = load_steps(first);
#pragma unroll 1
        for (int step = 0; step < min(Tile::kSteps, steps - first); ++step) {
          apply_decay(step, may_reset);
          const float beta = tile.beta[step];
          const float d_key = p.in.beta ? -beta * read_state(Lanes::load(tile.d_updates[step])) : 0;
          add_outer(tile.key[step], tile.errors[step], beta);
          const float d_query = read_state(Lanes::load(tile.d_out[step]));
          if (!has_own_row) continue;
          tile.d_query[first + step][own_row] += d_query;
          tile.d_key[first + step][own_row] += d_key;
          tile.d_log_decay[first + step][own_row] =
              tile.query[step][own_row] * d_query + tile.key[step][own_row] * d_key;
        }
      }

      const Matrix d_state = load_checkpoint(p.d_checkpoints);
      Line at_end = {};
      for_matrix([&](int i, int j) { at_end[j] += weighted(d_state[i][j], state[i][j]); });
      float d_log_decay = Lanes::own(Lanes::sum(at_end));
      state = d_state;
      for (int first = (steps - 1) / Tile::kSteps * Tile::kSteps; first >= 0;
           first -= Tile::kSteps) {
        const bool may_reset = load_steps(first);
#pragma unroll 1
        for (int step = min(Tile::kSteps, steps - first) - 1; step >= 0; --step) {
          add_outer(tile.query[step], tile.d_out[step], 1);
          const float beta = tile.beta[step];
          const float d_key = beta * read_state(Lanes::load(tile.errors[step]));
          if (p.in.beta) add_outer(tile.key[step], tile.d_updates[step], -beta);
          apply_decay(step, may_reset);
          if (!has_own_row) continue;
          tile.d_key[first + step][own_row] += d_key;
          float& result = tile.d_log_decay[first + step][own_row];
          d_log_decay += result - tile.key[step][own_row] * d_key;
          if (tile.decay[step][own_row] == 0) d_log_decay = 0;
          result = d_log_decay;
        }
      }

      __syncthreads();
      const int rows = min(kGradientRows, n.key_width - first_row);
      const auto d_decay_of = [&](int step) {
        return p.d_log_decay[at] + gate_of(step, head) * n.d_decay_width();
      };
      if (n.has_channel_decay) {
        for (int i = threadIdx.x; i < steps * kGradientRows; i += Tile::kThreads) {
          const int step = i / kGradientRows, row = i % kGradientRows;
          if (row < rows) d_decay_of(step)[first_row + row] = tile.d_log_decay[step][row];
        }
      } else {
        for (int step = threadIdx.x; step < steps; step += Tile::kThreads) {
          float& total = d_decay_of(step)[first_row / 64];
          float sum = first_row % 64 ? total : 0;
          for (int row = 0; row < rows; ++row) sum += tile.d_log_decay[step][row];
          total = sum;
        }
      }
    }

    for (int i = threadIdx.x; i < steps * kGradientRows; i += Tile::kThreads) {
      const int step = i / kGradientRows, row = i % kGradientRows;
      if (first_row + row >= n.key_width) continue;
      const int64_t offset =
          ((first_step + step) * all_parts + part) * n.key_width + first_row + row;
      p.d_query[at][offset] = narrow<T>(tile.d_query[step][row]);
      p.d_key[at][offset] = narrow<T>(tile.d_key[step][row]);
    }
  }

  // Last, since it may overwrite y. A warp takes a step of a head.
  if (!p.in.beta) return;
  for (int i = threadIdx.x / kWarpSize; i < steps * part_heads; i += Tile::kThreads / kWarpSize) {
    const int64_t gate = gate_of(i / part_heads, first_head + i % part_heads);
    const float beta = p.in.beta[at][gate];
    float d_beta = 0;
    for (int column = threadIdx.x % kWarpSize; column < n.value_width; column += kWarpSize) {
      const int64_t offset = gate * n.value_width + column;
      const float d_update = widen(p.d_updates[at][offset]);
      d_beta += d_update * widen(p.errors[at][offset]);
      p.d_value[at][offset] = narrow<T>(beta * d_update);
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      d_beta += __shfl_xor_sync(kFullMask, d_beta, distance);
    }
    if (threadIdx.x % kWarpSize == 0) p.d_beta[at][gate] = d_beta;
  }
}

}  // namespace jaxkern::scan
