// The scans of problem.h, a step at a time, with the state in registers. On dual numbers the
// forward scan gives the tangent.
//
// Columns of the state are independent. kLanes lanes hold four of them, 16 rows a lane, and sum
// over the rows by shuffles. A block takes 128 / kLanes such groups of one head.
//
// Shared memory: q, k, the decay, v and beta for a few steps, widened to float32.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/scan/linear_attention/problem.h"
#include "ops/scan/linear_attention/recurrent_math.cuh"

namespace jaxkern::scan {

constexpr int kRecurrentThreads = 128;

template <class Number, int kLanes>
struct alignas(kPackBytes) RecurrentTile {
  static constexpr int kRows = kLaneElements * kLanes;
  static constexpr int kColumns = kRecurrentThreads / kLanes * kThreadLines;
  static constexpr int kSteps = kLanes > 8 ? 64 / kLanes : 8;  // Their loads must fit in registers.

  Number query[kSteps][kRows], key[kSteps][kRows], decay[kSteps][kRows];
  Number value[kSteps][kColumns], beta[kSteps];
};

template <class Config>
using RecurrentNumber = std::conditional_t<Config::kIsTangent, DualFloat, float>;

template <class Config>
constexpr Block kRecurrentScanBlock = {
    kRecurrentThreads, sizeof(RecurrentTile<RecurrentNumber<Config>, Config::kLanes>),
    Config::kIsTangent ? 2 : 3};

template <class Config>
JAXKERN_KERNEL recurrent_scan(const RecurrentScan<typename Config::T>& p) {
  using T = typename Config::T;
  using Number = RecurrentNumber<Config>;
  constexpr int kLanes = Config::kLanes;
  constexpr bool kTangent = Config::kIsTangent, kReverse = Config::kIsReverse;
  using Tile = RecurrentTile<Number, kLanes>;
  using Lanes = LaneGroup<Number, kLanes>;
  Tile& tile = *dynamic_shared_memory<Tile>();
  const LinearAttentionSizes& n = p.sizes;

  const unsigned column_blocks = (n.value_width + Tile::kColumns - 1) / Tile::kColumns;
  const int block_column = blockIdx.x % column_blocks * Tile::kColumns;
  const int head = blockIdx.x / column_blocks % n.heads, key_head = head / n.group_size();
  const Position at = n.batch.locate(blockIdx.x / column_blocks / n.heads);
  if (p.needs_repair && !p.needs_repair[at][key_head]) return;
  const int tile_column = threadIdx.x / kLanes * kThreadLines, column = block_column + tile_column;
  const auto state_offset = [&](int row) {
    return (int64_t{head} * n.key_width + row) * n.value_width + column;
  };

  Number state[kLaneElements][kThreadLines];
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    const auto read = [&](const Items<const float>& from) {
      Pack<float, kThreadLines> pack = {};
      if (!from || Lanes::index(i) >= n.key_width || column >= n.value_width) return pack;
      const float* const row = from[at] + state_offset(Lanes::index(i));
      if (p.has_aligned_state) {
        const float4 four = *reinterpret_cast<const float4*>(row);
        return Pack<float, kThreadLines>{four.x, four.y, four.z, four.w};
      }
#pragma unroll
      for (int j = 0; j < kThreadLines; ++j) {
        pack.words[j] = column + j < n.value_width ? row[j] : 0;
      }
      return pack;
    };
    const auto values = read(p.in.initial), tangents = kTangent ? read(p.tangent.initial) : values;
#pragma unroll
    for (int j = 0; j < kThreadLines; ++j) {
      state[i][j] = make_number<Number>(values.words[j], tangents.words[j]);
    }
  }
  const auto for_state = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
#pragma unroll
      for (int j = 0; j < kThreadLines; ++j) visit(state[i][j], i, j);
    }
  };

  // Returns whether this thread saw a reset.
  const auto load_steps = [&](int first, int count) {
    using Keys = StepLoad<T, kRecurrentThreads, Tile::kSteps, Tile::kRows>;
    using Decays = StepLoad<float, kRecurrentThreads, Tile::kSteps, Tile::kRows>;
    using Rows = StepLoad<T, kRecurrentThreads, Tile::kSteps, Tile::kColumns>;
    using Betas = StepLoad<float, kRecurrentThreads, Tile::kSteps, 1>;
    struct Loads {
      Keys query, key;
      Decays log_decay;
      Rows value;
      Betas beta;
    };
    const auto start_loads = [&](const LinearAttentionInputs<T>& x) {
      const int64_t heads = n.heads, key_stride = int64_t{n.key_heads} * n.key_width;
      const int64_t gate = first * heads + head, keys = first * key_stride + key_head * n.key_width;
      const void* const stand_in = p.in.log_decay.data;
      return Loads{{x.query, at, keys, key_stride, count, n.key_width, stand_in},
                   {x.key, at, keys, key_stride, count, n.key_width, stand_in},
                   {x.log_decay, at, gate * n.decay_width(), heads * n.decay_width(), count,
                    n.decay_width(), stand_in},
                   {x.value, at, gate * n.value_width + block_column, heads * n.value_width, count,
                    n.value_width - block_column, stand_in},
                   {x.beta, at, gate, heads, count, 1, stand_in}};
    };
    const Loads x = start_loads(p.in), d_x = kTangent ? start_loads(p.tangent) : x;
    __syncthreads();
    bool has_reset = false;
#pragma unroll
    for (int i = 0; i < Keys::kCount; ++i) {
      const int step = Keys::step(i), row = Keys::column(i);
      const Number decay =
          decay_of(make_number<Number>(x.log_decay.or_last(i), d_x.log_decay.or_last(i)));
      tile.query[step][row] =
          make_number<Number>(x.query.or_zero(i), d_x.query.or_zero(i)) * p.scale;
      tile.key[step][row] = make_number<Number>(x.key.or_zero(i), d_x.key.or_zero(i));
      tile.decay[step][row] = decay;
      has_reset |= is_reset(decay);
    }
#pragma unroll
    for (int i = 0; i < Rows::kCount; ++i) {
      if (Tile::kSteps * Tile::kColumns < kRecurrentThreads && Rows::step(i) >= Tile::kSteps) break;
      tile.value[Rows::step(i)][Rows::column(i)] =
          make_number<Number>(x.value.or_zero(i), d_x.value.or_zero(i));
    }
    if (threadIdx.x < Tile::kSteps) {
      tile.beta[threadIdx.x] = make_number<Number>(x.beta.or_zero(0), d_x.beta.or_zero(0));
    }
    return has_reset;
  };

  using Line = Values<Number, kThreadLines>;
  const auto apply_decay = [&](int step, bool may_reset) {
    const auto decay = Lanes::load(tile.decay[step]);
    if (may_reset) for_state([&](Number& s, int i, int) { s = is_reset(decay[i]) ? Number{} : s; });
    for_state([&](Number& s, int i, int) { s = decay[i] * s; });
  };
  const auto read_state = [&](const Number* vector) {
    const auto weights = Lanes::load(vector);
    Line sums = {};
    for_state([&](Number s, int i, int j) { sums[j] = multiply_add(weights[i], s, sums[j]); });
    return Lanes::sum(sums);
  };
  const auto add_outer = [&](const Number* vector, const Line& line) {
    const auto weights = Lanes::load(vector);
    for_state([&](Number& s, int i, int j) { s = multiply_add(weights[i], line[j], s); });
  };

  const int tiles = (n.steps + Tile::kSteps - 1) / Tile::kSteps;
  for (int done = 0; done < tiles; ++done) {
    const int first = (kReverse ? tiles - 1 - done : done) * Tile::kSteps;
    const int count = min(Tile::kSteps, n.steps - first);
    if constexpr (!kTangent) {
      if (p.checkpoints && (!done || (first + (kReverse ? count : 0)) % kChunkSteps == 0)) {
        const int64_t matrix = int64_t{head} * n.chunks() + first / kChunkSteps;
        T* const to = p.checkpoints[at] + (matrix * n.value_width + column) * n.key_width;
        for_state([&](float s, int i, int j) {
          if (Lanes::index(i) < n.key_width && column + j < n.value_width) {
            to[j * n.key_width + Lanes::index(i)] = narrow<T>(s);
          }
        });
      }
    }
    const bool may_reset = __syncthreads_or(load_steps(first, count));

#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int step = kReverse ? count - 1 - i : i;
      const Number beta = tile.beta[step];
      Line result;
#pragma unroll
      for (int j = 0; j < kThreadLines; ++j) result[j] = tile.value[step][tile_column + j];
      Line update = result;
      if constexpr (kReverse) {
        add_outer(tile.query[step], result);
        result = read_state(tile.key[step]);
#pragma unroll
        for (int j = 0; j < kThreadLines; ++j) update[j] = -beta * result[j];
        if (p.in.beta) add_outer(tile.key[step], update);
        apply_decay(step, may_reset);
      } else {
        apply_decay(step, may_reset);
        if (p.in.beta) {
          const Line predicted = read_state(tile.key[step]);
#pragma unroll
          for (int j = 0; j < kThreadLines; ++j) {
            result[j] = result[j] - predicted[j];
            update[j] = beta * result[j];
          }
        }
        add_outer(tile.key[step], update);
        if (kTangent || p.in.query) result = read_state(tile.query[step]);
      }
      const int own = column + Lanes::lane();
      if (p.out && Lanes::lane() < kThreadLines && own < n.value_width) {
        p.out[at][(int64_t{first + step} * n.heads + head) * n.value_width + own] =
            narrow<T>(result_of(Lanes::own(result)));
      }
    }
  }

  if (!p.state || column >= n.value_width) return;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (Lanes::index(i) >= n.key_width) continue;
    float* const row = p.state[at] + state_offset(Lanes::index(i));
    Values<float, kThreadLines> values;
#pragma unroll
    for (int j = 0; j < kThreadLines; ++j) {
      values[j] = result_of(state[i][j]);
      if (!p.has_aligned_state && column + j < n.value_width) row[j] = values[j];
    }
    if (p.has_aligned_state) store(row, values);
  }
}

}  // namespace jaxkern::scan
