// The selective scan's gradient. With u = dt * x and g the gradient of h, going back in time,
//
//   g[t] = decay[t+1] * g[t+1] + d_y[t] * C[t],   z[t] = g[t] * decay[t] * h[t-1]
//
//   over states:    d_u = sum g * B,    d_x = d_u * dt,   d_dt = d_u * x + sum z * A
//   over channels:  d_B = sum g * u,    d_C = sum d_y * h
//   over time:      d_A = sum z * dt
#pragma once

#include "selective_scan/tile.cuh"

namespace jaxkern {

// Two sums over a pair of lanes for one shuffle: the lane without `bit` gets that of `low`.
__device__ inline float fold(float low, float high, int bit) {
  const bool is_high = threadIdx.x & bit;
  return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
}

// Four sums over the threads of a channel. Each gets the one that its quad numbers.
__device__ inline float sum_quad(const float (&values)[kQuad]) {
  return fold(fold(values[0], values[1], 2), fold(values[2], values[3], 2), 4);
}

// A warp's sums over its 8 channels of d_B and d_C. Each lane ends with one: that of its register
// 0, for d_C if the lane is odd. Swizzled registers line up the halves that lanes 8 and 16 apart
// trade, so that no select is needed.
template <int kOwn>
__device__ float sum_channels(const Values<float, kOwn>& g, float u, const Values<float, kOwn>& h,
                              float d_y) {
  const auto trade = [](float value, int bit) { return __shfl_xor_sync(kAllLanes, value, bit); };
  if constexpr (kOwn == 1) {
    float sum = fold(g[0] * u, h[0] * d_y, 1);
    sum += trade(sum, 8);
    return sum + trade(sum, 16);
  } else {
    const auto sum = [&](const Values<float, kOwn>& v, float factor) {
      const float low = v[0] * factor + trade(v[1] * factor, 8);
      const float high = v[2] * factor + trade(v[3] * factor, 8);
      return low + trade(high, 16);
    };
    return fold(sum(g, u), sum(h, d_y), 1);
  }
}

// A summary runs every chunk but the first from a zero gradient, and records where it ends.
template <class T, int kOwn, bool kSummary>
__global__ void __launch_bounds__(kStripThreads, kSummary ? kValueBlocks : kDerivativeBlocks)
    selective_scan_backward_kernel(const __grid_constant__ SelectiveScan<T> p,
                                   const __grid_constant__ Division<T> division) {
  using States = Values<float, kOwn>;
  using Cells = TileCells<kStrip>;
  using StateCells = TileCells<kQuad * kOwn>;
  constexpr int kSwizzles = kSummary ? 1 : kOwn, kSlab = kQuad * kOwn;
  __shared__ StepFactors u_dt;
  __shared__ float2 d_ys[kTileSteps / 2][kStrip];
  __shared__ Pack<float, kOwn> Bs[kTileSteps][kSwizzles][kQuad], Cs[kTileSteps][kSwizzles][kQuad];
  // Padded so that what a warp stores at once falls in different banks.
  __shared__ float2 over_states[kTileSteps][kStrip + 4];
  __shared__ float over_channels[kStripWarps][kTileSteps][2 * kSlab];

  Place<T, kOwn> me(p, division, division.chunks - kSummary, kSummary);
  me.swizzle = threadIdx.x >> 3 & (kSwizzles - 1);
  const Cells by_channel(p.steps, p.channels, me.strip * kStrip);
  const StateCells by_state(p.steps, p.states, me.slab * kSlab);
  __shared__ Series<T> series;
  __shared__ const T* cotangent;
  __shared__ const float* checkpoints;
  __shared__ Destination<T> d_x, d_dt;
  __shared__ float* channel_parts[2];
  if (threadIdx.x == 0) {
    series = Series<T>::of(p.in, me.at);
    cotangent = p.cotangent.y[me.at];
    checkpoints = p.saved[me.at];
    d_x = Destination<T>::of(division.first, me.item, me.slab);
    d_dt = Destination<T>::of(division.second, me.item, me.slab);
    const int64_t part = me.item * division.strips + me.strip;
    channel_parts[0] = p.gradient.B ? p.gradient.B.part(part) : nullptr;
    channel_parts[1] = p.gradient.C ? p.gradient.C.part(part) : nullptr;
  }
  __syncthreads();

  struct Loaded {
    Values<Unwidened<T>, Cells::kCount> x, dt, d_y;
    Values<Unwidened<T>, StateCells::kCount> B, C;
    States h;
    int2 ids;
  } next = {};
  const auto load_tile = [&](int tile) {
    next.dt = by_channel.read(series.dt, tile),
    next.d_y = by_channel.read_or_zeros(cotangent, tile);
    next.C = by_state.read(series.C, tile);
    next.ids = me.segment_ids(tile);
    if constexpr (!kSummary) {
      next.x = by_channel.read(series.x, tile), next.B = by_state.read(series.B, tile);
      next.h = me.restore(checkpoints, tile);
    }
  };
  load_tile(me.end - 1);

  const States rate = me.rates();
  States g = {}, d_A = {};
  if constexpr (!kSummary) g = me.carry(me.read(p.cotangent.state), division.chunks - 1, -1);
  float elapsed = 0;
  bool drops = false;

  for (int tile = me.end - 1; tile >= me.begin; --tile) {
    const Loaded current = next;
    u_dt.fill([&](int i) {
      return float2{widen(current.x[i]) * widen(current.dt[i]), widen(current.dt[i])};
    });
#pragma unroll
    for (int i = 0; i < Cells::kCount; i += 2) {
      d_ys[Cells::row(i) / 2][Cells::column()] = {widen(current.d_y[i]), widen(current.d_y[i + 1])};
    }
#pragma unroll
    for (int i = 0; i < StateCells::kCount; ++i) {
      const int t = StateCells::row(i), quad = StateCells::column() / kOwn;
#pragma unroll
      for (int copy = 0; copy < kSwizzles && (kOwn > 1 || t < kTileSteps); ++copy) {
        const int swizzle = (copy ^ t / 2) % kSwizzles;  // A warp's two rows take different banks.
        const int word = (StateCells::column() % kOwn) ^ swizzle;
        Bs[t][swizzle][quad].words[word] = widen(current.B[i]);
        Cs[t][swizzle][quad].words[word] = widen(current.C[i]);
      }
    }
    const Irregularities irregular(me.steps_in(tile), current.ids);
    if (tile > me.begin) load_tile(tile - 1);
    __syncthreads();

    States tile_d_A = {};
    float tile_elapsed = 0;
    irregular.dispatch([&]<bool kIrregular>() {
      const auto is_past_end = [&](int t) { return kIrregular && t >= irregular.steps; };
      const auto starts = [&](int t) { return kIrregular && (irregular.starts >> t & 1); };
      States h[kTileSteps + 1] = {current.h};  // h[t + 1] is the state after step t.
#pragma unroll
      for (int t = 0; t < (kSummary ? 0 : kTileSteps); ++t) {
        const auto [u, dt] = u_dt(t, me.column);
        const auto B = Bs[t][me.swizzle][me.quad];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          h[t + 1][i] = fmaf(decay_of(dt, rate[i]), starts(t) ? 0 : h[t][i], u * B.words[i]);
        }
      }
      // Or the compiler keeps all that it just read and computed, which spills.
      __syncwarp();

      // Sums are stored last, from the registers that h frees: a store would keep the next steps'
      // reads and shuffles from overlapping this one's.
      float channel_sums[kTileSteps] = {};
      float2 state_sums[kTileSteps / kQuad];
      float d_u[kQuad], d_exponent[kQuad];
#pragma unroll
      for (int t = kTileSteps - 1; t >= 0; --t) {
        d_u[t % kQuad] = d_exponent[t % kQuad] = -0.0f;
        if (!is_past_end(t)) {
          const auto [u, dt] = u_dt(t, me.column);
          const float2 d_y_pair = d_ys[t / 2][me.column];
          const float d_y = t % 2 ? d_y_pair.y : d_y_pair.x;
          const auto B = Bs[t][me.swizzle][me.quad], C = Cs[t][me.swizzle][me.quad];
#pragma unroll
          for (int i = 0; i < kOwn; ++i) {
            g[i] += d_y * C.words[i];
            d_u[t % kQuad] += g[i] * B.words[i];
          }
          if constexpr (!kSummary) channel_sums[t] = sum_channels(g, u, h[t + 1], d_y);
#pragma unroll
          for (int i = 0; i < kOwn; ++i) {
            g[i] = starts(t) ? 0 : g[i] * decay_of(dt, rate[i]);
            const float z = starts(t) ? 0 : g[i] * h[t][i];
            d_exponent[t % kQuad] += z * rate[i];
            tile_d_A[i] += z * dt;
          }
          tile_elapsed += dt;
        }
        if (!kSummary && t % kQuad == 0)
          state_sums[t / kQuad] = {sum_quad(d_u), sum_quad(d_exponent)};
      }
#pragma unroll
      for (int t = 0; t < (kSummary ? 0 : kTileSteps); ++t) {
        if (t % kQuad == 0) over_states[t + me.quad][me.column] = state_sums[t / kQuad];
        if (kOwn > 1 || threadIdx.x % kWarp < 8) {
          over_channels[threadIdx.x / kWarp][t][(threadIdx.x + t / 2) % 2 * kSlab + me.quad * kOwn +
                                                me.swizzle] = channel_sums[t];
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kOwn; ++i) d_A[i] += tile_d_A[i];
    elapsed += tile_elapsed;
    drops |= irregular.starts != 0;
    __syncthreads();

    if constexpr (!kSummary) {
      float2 sums[Cells::kCount];
#pragma unroll
      for (int i = 0; i < Cells::kCount; ++i) sums[i] = over_states[Cells::row(i)][Cells::column()];
      by_channel.write(d_x, tile, [&](int i) { return sums[i].x * widen(current.dt[i]); });
      by_channel.write(d_dt, tile, [&](int i) {
        return sums[i].x * widen(current.x[i]) + sums[i].y * (1 / kLog2E);
      });
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        if (!channel_parts[which]) continue;
        by_state.for_each(channel_parts[which], tile, [&](int i, float* to) {
          const int t = StateCells::row(i);
          float total = -0.0f;
#pragma unroll
          for (const auto& of_warp : over_channels)
            total += of_warp[t][(which + t / 2) % 2 * kSlab + StateCells::column()];
          *to = total;
        });
      }
    }
  }

  if constexpr (kSummary) {
    me.summarize(g, rate, elapsed, drops);
  } else {
    if (p.gradient.A) me.write(p.gradient.A.part(me.item * division.chunks + me.chunk), d_A);
    if (p.gradient.initial && me.begin == 0) me.write(p.gradient.initial[me.at], g);
  }
}

}  // namespace jaxkern
