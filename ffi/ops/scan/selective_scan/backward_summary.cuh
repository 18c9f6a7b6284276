// The first launch of a gradient whose time is split. It takes backward.cuh's g from zero through
// every chunk but the first, and writes their summaries. tile.cuh describes the division of work.
//
// Shared memory: the tile's (d_y, dt) and C.
#pragma once

#include "ops/scan/selective_scan/tile.cuh"

namespace jaxkern::scan {

template <class T>
__global__ void __launch_bounds__(kBlockThreads, resident_scan_blocks(true, kCommonStatesPerThread))
    selective_scan_backward_summary_kernel(const __grid_constant__ SelectiveScan<T> p,
                                           const __grid_constant__ WorkSplit<T> split) {
  using Map = OneChannel<kCommonStatesPerThread>;
  __shared__ StepInputs d_y_dt;
  __shared__ StateInputs<Map::kCount> shared_C;

  const ThreadContext<T, Map> thread(p, split, split.chunks - 1, 1);
  const TileElements<kBlockChannels> by_channel(p.steps, p.channels,
                                                thread.channel_block * kBlockChannels);
  const TileElements<Map::kBlockStates> by_state(p.steps, p.states, thread.first_state);
  const SequencePointers<T> pointers = SequencePointers<T>::of(p.in, thread.at);
  const T* const cotangent = p.cotangent.y[thread.at];
  auto dt = by_channel.read(pointers.dt, thread.end - 1);
  auto d_y = by_channel.read_or_zeros(cotangent, thread.end - 1);
  auto C = by_state.read(pointers.C, thread.end - 1);
  const int32_t* const all_ids = p.segment_ids[thread.at];
  int2 ids = thread.segment_ids(all_ids, thread.end - 1);

  const auto rate = thread.rates();
  Values<float, Map::kCount> g = {};
  float dt_sum = 0;
  bool resets = false;
  for (int tile = thread.end - 1; tile >= thread.begin; --tile) {
    d_y_dt.fill([&](int i) { return float2{widen(d_y[i]), widen(dt[i])}; });
    shared_C.fill(C);
    const TileBoundaries boundaries(thread.steps_in(tile), ids);
    if (tile > thread.begin) {
      dt = by_channel.read(pointers.dt, tile - 1);
      d_y = by_channel.read_or_zeros(cotangent, tile - 1);
      C = by_state.read(pointers.C, tile - 1);
      ids = thread.segment_ids(all_ids, tile - 1);
    }
    __syncthreads();

    float tile_dt_sum = 0;
    boundaries.dispatch([&]<bool kHasBoundaries>() {
#pragma unroll
      for (int t = kTileSteps - 1; t >= 0; --t) {
        if (kHasBoundaries && t >= boundaries.steps) continue;
        const float2 inputs = d_y_dt(t, Map::column(0));
        const auto weights = shared_C(t, Map::state_lane());
#pragma unroll
        for (int i = 0; i < Map::kCount; ++i) {
          g[i] = (g[i] + inputs.x * weights[i]) * decay_factor(inputs.y, rate[i]);
        }
        if (kHasBoundaries && (boundaries.starts >> t & 1)) g = {};
        tile_dt_sum += inputs.y;
      }
    });
    dt_sum += tile_dt_sum;
    resets |= boundaries.starts != 0;
    __syncthreads();
  }
  thread.summarize(g, rate, dt_sum, resets);
}

}  // namespace jaxkern::scan
