// The selective scan's value and tangent. With u = dt * x and decay = exp(dt * A), the tangent is
//
//   d_h[t] = decay * (d_h[t-1] + h[t-1] * (d_dt * A + dt * d_A)) + d_u * B + u * d_B
//   d_y[t] = sum over states of d_h[t] * C + h[t] * d_C
#pragma once

#include "selective_scan/tile.cuh"

namespace jaxkern {

// The inputs, or their tangents, as one thread loads them.
template <class T, int kOwn>
struct LoadedTile {
  using ByChannel = TileCells<kStrip>;
  using ByState = TileCells<kQuad * kOwn>;
  Values<Unwidened<T>, ByChannel::kCount> x, dt;
  Values<Unwidened<T>, ByState::kCount> B, C;
};

template <int kOwn>
struct SharedTile {
  StepFactors u_dt;
  Pack<float, kOwn> B[kTileSteps][kQuad], C[kTileSteps][kQuad];

  template <class T>
  __device__ void put_states(const LoadedTile<T, kOwn>& loaded) {
    using Cells = TileCells<kQuad * kOwn>;
#pragma unroll
    for (int i = 0; i < Cells::kCount; ++i) {
      if (kOwn == 1 && Cells::row(i) >= kTileSteps) break;
      B[Cells::row(i)][Cells::column() / kOwn].words[Cells::column() % kOwn] = widen(loaded.B[i]);
      C[Cells::row(i)][Cells::column() / kOwn].words[Cells::column() % kOwn] = widen(loaded.C[i]);
    }
  }
};

// A summary runs every chunk but the last from a zero state, and records where it ends.
template <class T, int kOwn, bool kTangent, bool kSummary>
__global__ void __launch_bounds__(kStripThreads, kTangent ? kDerivativeBlocks : kValueBlocks)
    selective_scan_forward_kernel(const __grid_constant__ SelectiveScan<T> p,
                                  const __grid_constant__ Division<T> division) {
  using States = Values<float, kOwn>;
  using Loaded = LoadedTile<T, kOwn>;
  using Cells = typename Loaded::ByChannel;
  __shared__ SharedTile<kOwn> shared[1 + kTangent];
  // Each thread's part of y, four steps together. Padding spreads 8 lanes over all the banks.
  __shared__ Pack<float, Cells::kCount> parts[kStripWarps][kQuad][kStrip + 2];

  const Place<T, kOwn> me(p, division, division.chunks - kSummary, 0);
  const Cells by_channel(p.steps, p.channels, me.strip * kStrip);
  const typename Loaded::ByState by_state(p.steps, p.states, me.slab * me.kSlab);
  __shared__ Series<T> series, d_series;
  __shared__ Destination<T> output;
  __shared__ float* checkpoints;
  if (threadIdx.x == 0) {
    series = Series<T>::of(p.in, me.at);
    if constexpr (kTangent) d_series = Series<T>::of(p.tangent, me.at);
    output = Destination<T>::of(division.first, me.item, me.slab);
    checkpoints = p.save[me.at];
  }
  __syncthreads();

  Loaded next = {}, d_next = {};
  const auto load_tile = [&](int tile) {
    next.x = by_channel.read(series.x, tile), next.dt = by_channel.read(series.dt, tile);
    next.B = by_state.read(series.B, tile);
    if constexpr (!kSummary) next.C = by_state.read(series.C, tile);
    if constexpr (kTangent) {
      d_next = {by_channel.read_or_zeros(d_series.x, tile),
                by_channel.read_or_zeros(d_series.dt, tile),
                by_state.read_or_zeros(d_series.B, tile), by_state.read_or_zeros(d_series.C, tile)};
    }
  };
  load_tile(me.begin);
  int2 next_ids = me.segment_ids(me.begin);

  const States rate = me.rates();
  States h = {}, d_h = {}, d_A = {};
  States& result = kTangent ? d_h : h;
  if constexpr (kTangent) {
    h = me.restore(p.saved[me.at], me.begin);
    d_A = me.gather([&](int64_t index) { return p.tangent.A.at(me.at.group, index); });
  }
  if constexpr (!kSummary)
    result = me.carry(me.read(kTangent ? p.tangent.initial : p.in.initial), 0, 1);
  float elapsed = 0;
  bool drops = false;

  for (int tile = me.begin; tile < me.end; ++tile) {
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
    const Irregularities irregular(me.steps_in(tile), next_ids);
    if (tile + 1 < me.end) {
      load_tile(tile + 1);
      next_ids = me.segment_ids(tile + 1);
    }
    if (!kTangent && !kSummary && p.save) {
      me.for_checkpoint(checkpoints, tile, [&](int i, float* to) { *to = h[i]; });
    }
    __syncthreads();

    // Advances one step, and returns this thread's part of its output.
    float tile_elapsed = 0;
    const auto advance = [&]<bool kIrregular>(int t) {
      if (kIrregular && t >= irregular.steps) return 0.0f;
      if (kIrregular && (irregular.starts >> t & 1)) h = d_h = {};
      const auto [u, dt] = shared[0].u_dt(t, me.column);
      const auto B = shared[0].B[t][me.quad], C = shared[0].C[t][me.quad];
      [[maybe_unused]] const float2 moved = shared[kTangent].u_dt(t, me.column);
      [[maybe_unused]] const auto d_B = shared[kTangent].B[t][me.quad],
                                  d_C = shared[kTangent].C[t][me.quad];
      tile_elapsed += dt;
      float y = -0.0f;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const float decay = decay_of(dt, rate[i]), kept = decay * h[i];
        if constexpr (kTangent) {
          const auto [d_u, d_dt] = moved;
          const float d_exponent = d_dt * (1 / kLog2E) * rate[i] + dt * d_A[i];
          d_h[i] = decay * d_h[i] + (kept * d_exponent + d_u * B.words[i] + u * d_B.words[i]);
        }
        h[i] = kTangent ? kept + u * B.words[i] : fmaf(decay, h[i], u * B.words[i]);
        y += result[i] * C.words[i];
        if constexpr (kTangent) y += h[i] * d_C.words[i];
      }
      return y;
    };
    irregular.dispatch([&]<bool kIrregular>() {
      // The outputs are stored last: a store would keep later steps' reads from moving above it.
      Pack<float, Cells::kCount> y[kStripWarps];
#pragma unroll
      for (int t = 0; t < kTileSteps; ++t) {
        y[t / Cells::kCount].words[t % Cells::kCount] = advance.template operator()<kIrregular>(t);
      }
#pragma unroll
      for (int i = 0; i < (kSummary ? 0 : kStripWarps); ++i) parts[i][me.quad][me.column] = y[i];
    });
    elapsed += tile_elapsed;
    drops |= irregular.starts != 0;
    __syncthreads();
    if constexpr (!kSummary) {
      Pack<float, Cells::kCount> of_quad[kQuad];
#pragma unroll
      for (int quad = 0; quad < kQuad; ++quad)
        of_quad[quad] = parts[threadIdx.x / kWarp][quad][Cells::column()];
      by_channel.write(output, tile, [&](int i) {
        return (of_quad[0].words[i] + of_quad[1].words[i]) +
               (of_quad[2].words[i] + of_quad[3].words[i]);
      });
    }
  }

  if constexpr (kSummary) {
    me.summarize(result, rate, elapsed, drops);
  } else if (p.state && me.end == p.tiles) {
    me.write(p.state[me.at], result);
  }
}

}  // namespace jaxkern
