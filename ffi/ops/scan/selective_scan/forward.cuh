// The selective scan's value and tangent. With u = dt * x and decay = exp(dt * A), the tangent is
//
//   d_h[t] = decay * (d_h[t-1] + h[t-1] * (d_dt * A + dt * d_A)) + d_u * B + u * d_B
//   d_y[t] = sum over states of d_h[t] * C + h[t] * d_C
//
// tile.cuh describes the division of work. For each tile, all warps stage the inputs, scan its 16
// steps in registers, and add the four partial outputs of each channel.
//
// Shared memory: the tile's (u, dt), B and C, the same for their tangents, and the partial outputs.
#pragma once

#include "ops/scan/selective_scan/tile.cuh"

namespace jaxkern::scan {

// The inputs, or their tangents, as one thread loads them.
template <class T, int kStatesPerThread>
struct LoadedTile {
  using ByChannel = TileElements<kBlockChannels>;
  using ByState = TileElements<kThreadsPerChannel * kStatesPerThread>;
  Values<RawElement<T>, ByChannel::kCount> x, dt;
  Values<RawElement<T>, ByState::kCount> B, C;
};

template <int kStatesPerThread>
struct SharedTile {
  StepInputs u_dt;
  StateInputs<kStatesPerThread> B, C;

  template <class T>
  __device__ void put_states(const LoadedTile<T, kStatesPerThread>& loaded) {
    B.fill(loaded.B);
    C.fill(loaded.C);
  }
};

// With kSummary, it runs every chunk but the last from a zero state, and writes their summaries.
template <class T, int kStatesPerThread, bool kTangent, bool kSummary>
__global__ void __launch_bounds__(kBlockThreads, resident_scan_blocks(!kTangent, kStatesPerThread))
    selective_scan_forward_kernel(const __grid_constant__ SelectiveScan<T> p,
                                  const __grid_constant__ WorkSplit<T> split) {
  using States = Values<float, kStatesPerThread>;
  using Loaded = LoadedTile<T, kStatesPerThread>;
  using Elements = typename Loaded::ByChannel;
  __shared__ SharedTile<kStatesPerThread> shared[1 + kTangent];
  // Each thread's part of y, four steps together. Padding spreads 8 lanes over all the banks.
  __shared__ Pack<float, Elements::kCount> parts[kBlockWarps][kThreadsPerChannel]
                                                [kBlockChannels + 2];

  using Map = OneChannel<kStatesPerThread>;
  const ThreadContext<T, Map> thread(p, split, split.chunks - kSummary, 0);
  const Elements by_channel(p.steps, p.channels, thread.channel_block * kBlockChannels);
  const typename Loaded::ByState by_state(p.steps, p.states, thread.first_state);
  __shared__ SequencePointers<T> pointers, d_pointers;
  __shared__ Destination<T> output;
  __shared__ float *checkpoints, *last_state;
  __shared__ const int32_t* ids;
  if (threadIdx.x == 0) {
    pointers = SequencePointers<T>::of(p.in, thread.at);
    if constexpr (kTangent) d_pointers = SequencePointers<T>::of(p.tangent, thread.at);
    output = Destination<T>::of(split.first, thread.item, thread.state_block);
    checkpoints = p.save[thread.at];
    last_state = p.state && thread.end == p.tiles ? p.state[thread.at] : nullptr;
    ids = p.segment_ids[thread.at];
  }
  __syncthreads();

  Loaded next = {}, d_next = {};
  const auto load_tile = [&](int tile) {
    next.x = by_channel.read(pointers.x, tile);
    next.dt = by_channel.read(pointers.dt, tile);
    next.B = by_state.read(pointers.B, tile);
    if constexpr (!kSummary) next.C = by_state.read(pointers.C, tile);
    if constexpr (kTangent) {
      d_next = {by_channel.read_or_zeros(d_pointers.x, tile),
                by_channel.read_or_zeros(d_pointers.dt, tile),
                by_state.read_or_zeros(d_pointers.B, tile),
                by_state.read_or_zeros(d_pointers.C, tile)};
    }
  };
  load_tile(thread.begin);
  int2 next_ids = thread.segment_ids(ids, thread.begin);

  const States rate = thread.rates();
  States h = {}, d_h = {}, d_A = {};
  States& result = kTangent ? d_h : h;
  if constexpr (kTangent) {
    h = thread.restore(p.saved[thread.at], thread.begin);
    d_A = thread.gather([&](int64_t index) { return p.tangent.A.at(thread.at.group, index); });
  }
  if constexpr (!kSummary) {
    result = thread.propagate(thread.read(kTangent ? p.tangent.initial : p.in.initial), 0, 1);
  }
  float dt_sum = 0;
  bool resets = false;

  for (int tile = thread.begin; tile < thread.end; ++tile) {
    shared[0].u_dt.fill(
        [&](int i) { return float2{widen(next.x[i]) * widen(next.dt[i]), widen(next.dt[i])}; });
    shared[0].put_states(next);
    if constexpr (kTangent) {
      shared[1].u_dt.fill([&](int i) {
        const float d_dt = widen(d_next.dt[i]);
        return float2{widen(d_next.x[i]) * widen(next.dt[i]) + widen(next.x[i]) * d_dt, d_dt};
      });
      shared[1].put_states(d_next);
    }
    const TileBoundaries boundaries(thread.steps_in(tile), next_ids);
    if (tile + 1 < thread.end) {
      load_tile(tile + 1);
      next_ids = thread.segment_ids(ids, tile + 1);
    }
    if (!kTangent && !kSummary && p.save) {
      thread.for_checkpoint(checkpoints, tile, [&](int i, float* to) { *to = h[i]; });
    }
    __syncthreads();

    // Advances one step, and returns this thread's part of its output.
    float tile_dt_sum = 0;
    const auto advance = [&]<bool kHasBoundaries>(int t) {
      if (kHasBoundaries && t >= boundaries.steps) return 0.0f;
      if (kHasBoundaries && (boundaries.starts >> t & 1)) h = d_h = {};
      const auto [u, dt] = shared[0].u_dt(t, Map::column(0));
      const auto B = shared[0].B(t, Map::state_lane()), C = shared[0].C(t, Map::state_lane());
      [[maybe_unused]] const float2 d_u_dt = shared[kTangent].u_dt(t, Map::column(0));
      [[maybe_unused]] const auto d_B = shared[kTangent].B(t, Map::state_lane());
      [[maybe_unused]] const auto d_C = shared[kTangent].C(t, Map::state_lane());
      tile_dt_sum += dt;
      float y = -0.0f;
#pragma unroll
      for (int i = 0; i < kStatesPerThread; ++i) {
        const float decay = decay_factor(dt, rate[i]), decayed = decay * h[i];
        if constexpr (kTangent) {
          const auto [d_u, d_dt] = d_u_dt;
          const float d_exponent = d_dt * (1 / kLog2E) * rate[i] + dt * d_A[i];
          d_h[i] = decay * d_h[i] + (decayed * d_exponent + d_u * B[i] + u * d_B[i]);
        }
        h[i] = kTangent ? decayed + u * B[i] : fmaf(decay, h[i], u * B[i]);
        y += result[i] * C[i];
        if constexpr (kTangent) y += h[i] * d_C[i];
      }
      return y;
    };
    boundaries.dispatch([&]<bool kHasBoundaries>() {
      // A store keeps later steps' reads from moving above it. So the outputs are stored last,
      // unless those reads would take more registers than there are.
      constexpr int kTogether = kStatesPerThread > 4 ? 1 : kBlockWarps;
#pragma unroll
      for (int first = 0; first < kBlockWarps; first += kTogether) {
        Pack<float, Elements::kCount> y[kTogether];
#pragma unroll
        for (int t = 0; t < kTogether * Elements::kCount; ++t) {
          y[t / Elements::kCount].words[t % Elements::kCount] =
              advance.template operator()<kHasBoundaries>(first * Elements::kCount + t);
        }
#pragma unroll
        for (int i = 0; i < (kSummary ? 0 : kTogether); ++i) {
          parts[first + i][Map::state_lane()][Map::column(0)] = y[i];
        }
        if (kTogether < kBlockWarps) __syncwarp();
      }
    });
    dt_sum += tile_dt_sum;
    resets |= boundaries.starts != 0;
    __syncthreads();
    if constexpr (!kSummary) {
      Pack<float, Elements::kCount> partial_sums[kThreadsPerChannel];
#pragma unroll
      for (int state_lane = 0; state_lane < kThreadsPerChannel; ++state_lane) {
        partial_sums[state_lane] = parts[threadIdx.x / kWarpSize][state_lane][Elements::column()];
      }
      by_channel.write(output, tile, [&](int i) {
        return (partial_sums[0].words[i] + partial_sums[1].words[i]) +
               (partial_sums[2].words[i] + partial_sums[3].words[i]);
      });
    }
  }

  if constexpr (kSummary) {
    thread.summarize(result, rate, dt_sum, resets);
  } else if (last_state) {
    thread.write(last_state, result);
  }
}

}  // namespace jaxkern::scan
