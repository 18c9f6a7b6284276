// The selective scan's gradient. With u = dt * x and g the gradient of h, going back in time,
//
//   g[t] = decay[t+1] * g[t+1] + d_y[t] * C[t],   z[t] = g[t] * decay[t] * h[t-1]
//
//   over states:    d_u = sum g * B,    d_x = d_u * dt,   d_dt = d_u * x + sum z * A
//   over channels:  d_B = sum g * u,    d_C = sum d_y * h
//   over time:      d_A = sum z * dt
//
// tile.cuh describes the division of work. Tiles are visited last to first. Each thread recomputes
// a tile's 16 states from its checkpoint into registers, and then walks back through them. Sums
// over states and over a warp's channels are shuffles.
//
// Shared memory: the tile's (u, dt), d_y, swizzled copies of B and C, and each warp's partial sums.
#pragma once

#include "ops/scan/selective_scan/tile.cuh"

namespace jaxkern {

// Two sums over a pair of lanes for one shuffle: the lane without `bit` gets that of `low`.
__device__ inline float exchange_sum(float low, float high, int bit) {
  const bool is_high = threadIdx.x & bit;
  return (is_high ? high : low) + __shfl_xor_sync(kFullMask, is_high ? low : high, bit);
}

// Four sums over the threads of a channel. Each gets the one at its state_lane.
__device__ inline float sum_over_states(const float (&values)[kThreadsPerChannel]) {
  return exchange_sum(exchange_sum(values[0], values[1], 2), exchange_sum(values[2], values[3], 2),
                      4);
}

// A warp's sums over its 8 channels of d_B and d_C. Each lane ends with one: that of its register
// 0, for d_C if the lane is odd. Swizzled registers line up the halves that lanes 8 and 16 apart
// exchange, so that no select is needed.
template <int kStatesPerThread>
__device__ float sum_channels(const Values<float, kStatesPerThread>& g, float u,
                              const Values<float, kStatesPerThread>& h, float d_y) {
  const auto shuffle = [](float value, int bit) { return __shfl_xor_sync(kFullMask, value, bit); };
  if constexpr (kStatesPerThread == 1) {
    float sum = exchange_sum(g[0] * u, h[0] * d_y, 1);
    sum += shuffle(sum, 8);
    return sum + shuffle(sum, 16);
  } else {
    const auto sum = [&](const Values<float, kStatesPerThread>& v, float factor) {
      const float low = v[0] * factor + shuffle(v[1] * factor, 8);
      const float high = v[2] * factor + shuffle(v[3] * factor, 8);
      return low + shuffle(high, 16);
    };
    return exchange_sum(sum(g, u), sum(h, d_y), 1);
  }
}

// With kSummary, it runs every chunk but the first from a zero gradient, and writes summaries.
template <class T, int kStatesPerThread, bool kSummary>
__global__ void __launch_bounds__(kBlockThreads, resident_scan_blocks(kSummary, kStatesPerThread))
    selective_scan_backward_kernel(const __grid_constant__ SelectiveScan<T> p,
                                   const __grid_constant__ WorkSplit<T> split) {
  using States = Values<float, kStatesPerThread>;
  using Elements = TileElements<kBlockChannels>;
  using StateElements = TileElements<kThreadsPerChannel * kStatesPerThread>;
  constexpr int kSwizzles = kSummary ? 1 : kStatesPerThread,
                kBlockStates = kThreadsPerChannel * kStatesPerThread;
  __shared__ StepInputs u_dt;
  __shared__ float2 d_ys[kTileSteps / 2][kBlockChannels];
  __shared__ Pack<float, kStatesPerThread> Bs[kTileSteps][kSwizzles][kThreadsPerChannel],
      Cs[kTileSteps][kSwizzles][kThreadsPerChannel];
  // Padded so that what a warp stores at once falls in different banks.
  __shared__ float2 over_states[kTileSteps][kBlockChannels + 4];
  __shared__ float over_channels[kBlockWarps][kTileSteps][2 * kBlockStates];

  ThreadContext<T, kStatesPerThread> thread(p, split, split.chunks - kSummary, kSummary);
  thread.swizzle = threadIdx.x >> 3 & (kSwizzles - 1);
  const Elements by_channel(p.steps, p.channels, thread.channel_block * kBlockChannels);
  const StateElements by_state(p.steps, p.states, thread.state_block * kBlockStates);
  __shared__ SequencePointers<T> pointers;
  __shared__ const T* cotangent;
  __shared__ const float* checkpoints;
  __shared__ Destination<T> d_x, d_dt;
  __shared__ float* channel_parts[2];
  if (threadIdx.x == 0) {
    pointers = SequencePointers<T>::of(p.in, thread.at);
    cotangent = p.cotangent.y[thread.at];
    checkpoints = p.saved[thread.at];
    const int64_t skipped = int64_t{split.first_tile} * kTileSteps;
    d_x = Destination<T>::of(split.first, thread.item, thread.state_block, skipped * p.channels);
    d_dt = Destination<T>::of(split.second, thread.item, thread.state_block, skipped * p.channels);
    const int64_t part = thread.item * split.channel_blocks + thread.channel_block;
    channel_parts[0] = p.gradient.B ? p.gradient.B.part(part) - skipped * p.states : nullptr;
    channel_parts[1] = p.gradient.C ? p.gradient.C.part(part) - skipped * p.states : nullptr;
  }
  __syncthreads();

  struct Loaded {
    Values<RawElement<T>, Elements::kCount> x, dt, d_y;
    Values<RawElement<T>, StateElements::kCount> B, C;
    States h;
    int2 ids;
  } next = {};
  const auto load_tile = [&](int tile) {
    next.dt = by_channel.read(pointers.dt, tile);
    next.d_y = by_channel.read_or_zeros(cotangent, tile);
    next.C = by_state.read(pointers.C, tile);
    next.ids = thread.segment_ids(tile);
    if constexpr (!kSummary) {
      next.x = by_channel.read(pointers.x, tile);
      next.B = by_state.read(pointers.B, tile);
      next.h = thread.restore(checkpoints, tile);
    }
  };
  load_tile(thread.end - 1);

  const States rate = thread.rates();
  States g = {}, d_A = {};
  if constexpr (!kSummary) {
    g = thread.propagate(thread.read(p.cotangent.state), split.chunks - 1, -1);
  }
  float dt_sum = 0;
  bool resets = false;

  for (int tile = thread.end - 1; tile >= thread.begin; --tile) {
    const Loaded current = next;
    u_dt.fill([&](int i) {
      return float2{widen(current.x[i]) * widen(current.dt[i]), widen(current.dt[i])};
    });
#pragma unroll
    for (int i = 0; i < Elements::kCount; i += 2) {
      d_ys[Elements::row(i) / 2][Elements::column()] = {widen(current.d_y[i]),
                                                        widen(current.d_y[i + 1])};
    }
#pragma unroll
    for (int i = 0; i < StateElements::kCount; ++i) {
      const int t = StateElements::row(i), state_lane = StateElements::column() / kStatesPerThread;
#pragma unroll
      for (int copy = 0; copy < kSwizzles && (kStatesPerThread > 1 || t < kTileSteps); ++copy) {
        const int swizzle = (copy ^ t / 2) % kSwizzles;  // A warp's two rows take different banks.
        const int word = (StateElements::column() % kStatesPerThread) ^ swizzle;
        Bs[t][swizzle][state_lane].words[word] = widen(current.B[i]);
        Cs[t][swizzle][state_lane].words[word] = widen(current.C[i]);
      }
    }
    const TileBoundaries boundaries(thread.steps_in(tile), current.ids);
    if (tile > thread.begin) load_tile(tile - 1);
    __syncthreads();

    States tile_d_A = {};
    float tile_dt_sum = 0;
    boundaries.dispatch([&]<bool kHasBoundaries>() {
      const auto is_past_end = [&](int t) { return kHasBoundaries && t >= boundaries.steps; };
      const auto starts = [&](int t) { return kHasBoundaries && (boundaries.starts >> t & 1); };
      States h[kTileSteps + 1] = {current.h};  // h[t + 1] is the state after step t.
#pragma unroll
      for (int t = 0; t < (kSummary ? 0 : kTileSteps); ++t) {
        const auto [u, dt] = u_dt(t, thread.column);
        const auto B = Bs[t][thread.swizzle][thread.state_lane];
#pragma unroll
        for (int i = 0; i < kStatesPerThread; ++i) {
          h[t + 1][i] = fmaf(decay_factor(dt, rate[i]), starts(t) ? 0 : h[t][i], u * B.words[i]);
        }
      }
      // Without this, the compiler keeps everything that it just read and computed, and spills.
      __syncwarp();

      // Sums are stored last, from the registers that h frees: a store would keep the next steps'
      // reads and shuffles from overlapping this one's.
      float channel_sums[kTileSteps] = {};
      float2 state_sums[kTileSteps / kThreadsPerChannel];
      float d_u[kThreadsPerChannel], d_exponent[kThreadsPerChannel];
#pragma unroll
      for (int t = kTileSteps - 1; t >= 0; --t) {
        d_u[t % kThreadsPerChannel] = d_exponent[t % kThreadsPerChannel] = -0.0f;
        if (!is_past_end(t)) {
          const auto [u, dt] = u_dt(t, thread.column);
          const float2 d_y_pair = d_ys[t / 2][thread.column];
          const float d_y = t % 2 ? d_y_pair.y : d_y_pair.x;
          const auto B = Bs[t][thread.swizzle][thread.state_lane],
                     C = Cs[t][thread.swizzle][thread.state_lane];
#pragma unroll
          for (int i = 0; i < kStatesPerThread; ++i) {
            g[i] += d_y * C.words[i];
            d_u[t % kThreadsPerChannel] += g[i] * B.words[i];
          }
          if constexpr (!kSummary) channel_sums[t] = sum_channels(g, u, h[t + 1], d_y);
#pragma unroll
          for (int i = 0; i < kStatesPerThread; ++i) {
            g[i] = starts(t) ? 0 : g[i] * decay_factor(dt, rate[i]);
            const float z = starts(t) ? 0 : g[i] * h[t][i];
            d_exponent[t % kThreadsPerChannel] += z * rate[i];
            tile_d_A[i] += z * dt;
          }
          tile_dt_sum += dt;
        }
        if (!kSummary && t % kThreadsPerChannel == 0) {
          state_sums[t / kThreadsPerChannel] = {sum_over_states(d_u), sum_over_states(d_exponent)};
        }
      }
#pragma unroll
      for (int t = 0; t < (kSummary ? 0 : kTileSteps); ++t) {
        if (t % kThreadsPerChannel == 0) {
          over_states[t + thread.state_lane][thread.column] = state_sums[t / kThreadsPerChannel];
        }
        if (kStatesPerThread > 1 || threadIdx.x % kWarpSize < 8) {
          over_channels[threadIdx.x / kWarpSize][t][(threadIdx.x + t / 2) % 2 * kBlockStates +
                                                    thread.state_lane * kStatesPerThread +
                                                    thread.swizzle] = channel_sums[t];
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kStatesPerThread; ++i) d_A[i] += tile_d_A[i];
    dt_sum += tile_dt_sum;
    resets |= boundaries.starts != 0;
    __syncthreads();

    if constexpr (!kSummary) {
      float2 sums[Elements::kCount];
#pragma unroll
      for (int i = 0; i < Elements::kCount; ++i) {
        sums[i] = over_states[Elements::row(i)][Elements::column()];
      }
      by_channel.write(d_x, tile, [&](int i) { return sums[i].x * widen(current.dt[i]); });
      by_channel.write(d_dt, tile, [&](int i) {
        return sums[i].x * widen(current.x[i]) + sums[i].y * (1 / kLog2E);
      });
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if (!channel_parts[which]) continue;
        by_state.for_each(channel_parts[which], tile, [&](int i, float* to) {
          const int t = StateElements::row(i);
          float total = -0.0f;
#pragma unroll
          for (const auto& warp_sums : over_channels) {
            total += warp_sums[t][(which + t / 2) % 2 * kBlockStates + StateElements::column()];
          }
          *to = total;
        });
      }
    }
  }

  if constexpr (kSummary) {
    thread.summarize(g, rate, dt_sum, resets);
  } else {
    if (p.gradient.A) {
      float* const part = p.gradient.A.part(thread.item * split.chunks + thread.chunk);
      if (split.chunks == 1 && thread.end < p.tiles) {  // A later window has left its sum there.
        const States later = thread.gather([&](int64_t index) { return part[index]; });
#pragma unroll
        for (int i = 0; i < kStatesPerThread; ++i) d_A[i] += later[i];
      }
      thread.write(part, d_A);
    }
    if (p.gradient.initial && thread.chunk == 0) thread.write(p.gradient.initial[thread.at], g);
  }
}

}  // namespace jaxkern
