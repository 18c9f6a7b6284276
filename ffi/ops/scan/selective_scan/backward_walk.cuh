// One slice of one tile of backward.cuh: 32 channels by 16 states by 16 steps.
//
// Each thread recomputes the tile's states from its checkpoint into registers, and then walks back
// through them. It has two channels by two states, which halves both kinds of sum. One shuffle
// halves them again, and the rest goes through shared memory. With up to four states, a thread has
// just one.
#pragma once

#include "ops/scan/selective_scan/tile.cuh"

namespace jaxkern::scan {

constexpr int kSliceStates = 16;
constexpr int kStateParts = 4, kChannelParts = 8;  // Of a sum, in shared memory.

using Quad = Values<float, 4>;
using QuadPack = Pack<float, 4>;

// Register 2 * j + i has a thread's channel j and state i. Lanes that exchange sums over states
// have their channels in opposite order, and likewise for states, so each sends its second sum and
// keeps its first.
//
// Shared memory serves a wide read twice as fast if lanes 1 or 2 apart want the same address. So
// bit 0 of the lane picks channels and bit 1 states: both kinds of read qualify.
struct TwoByTwo {
  static constexpr int kCount = 4, kBlockStates = kSliceStates;
  static constexpr int kStateExchange = 8, kChannelExchange = 16;  // The lanes' distance.
  static constexpr int kKeptDecays = 9;  // As many steps' as there are registers for.

  __device__ static int column(int index) {
    const int t = threadIdx.x;
    return t / kWarpSize * 8 + ((t >> 3 ^ index / 2) & 1) * 4 + (t >> 4 & 1) * 2 + (t & 1);
  }
  __device__ static int state(int index) {
    return ((threadIdx.x >> 4 ^ index) & 1) * 8 + (threadIdx.x >> 1 & 7);
  }
  __device__ static int state_part() { return threadIdx.x >> 1 & 3; }
  __device__ static int channel_part() { return threadIdx.x / kWarpSize * 2 + (threadIdx.x & 1); }
  __device__ static int state_slot() { return state(0); }

  // This thread's part of the sum of a * b, for the channel or state in register 0.
  __device__ static float over_states(const Quad& a, const Quad& b) {
    return sum(a, b, 1, kStateExchange);
  }
  __device__ static float over_channels(const Quad& a, const Quad& b) {
    return sum(a, b, 2, kChannelExchange);
  }

 private:
  // `other` is the register that is summed with register 0.
  __device__ static float sum(const Quad& a, const Quad& b, int other, int distance) {
    const float sent = fmaf(a[3], b[3], a[3 - other] * b[3 - other]);
    const float received = __shfl_xor_sync(kFullMask, sent, distance);
    return fmaf(a[0], b[0], fmaf(a[other], b[other], received));
  }
};

// For up to four states. Each takes four of a slice's slots, which hold different channels' terms.
struct OneState : OneChannel<1> {
  using Single = Values<float, 1>;
  static constexpr int kKeptDecays = kTileSteps;

  __device__ static int state_part() { return state_lane(); }
  __device__ static int channel_part() { return column(0) / 4; }
  __device__ static int state_slot() { return column(0) % 4 * kBlockStates + state_lane(); }
  __device__ static float over_states(Single a, Single b) { return a[0] * b[0]; }
  __device__ static float over_channels(Single a, Single b) { return a[0] * b[0]; }
};

// A pack of two steps has the even step's two values, and then the odd step's.
struct WalkMemory {
  static constexpr int kPairs = kTileSteps / 2;
  StepInputs u_dt;
  float2 d_y[kPairs][kBlockChannels], B[kPairs][kSliceStates], C[kPairs][kSliceStates];

  // The indices are permuted, so that neither stores nor loads have bank conflicts.
  __device__ QuadPack& over_states(int pair, int part, int column) {
    return over_states_[pair][part][column ^ 2 * part];
  }
  __device__ QuadPack& over_channels(int pair, int part, int state) {
    return over_channels_[pair][part][state ^ 4 * (part % 2)];
  }

  QuadPack over_states_[kPairs][kStateParts][kBlockChannels];
  QuadPack over_channels_[kPairs][kChannelParts][kSliceStates];
};

// Takes `g` back through one slice of a tile, leaves the partial sums in shared memory, and returns
// the tile's term of d_A.
template <class Map, bool kHasBoundaries, class States>
__device__ States walk_tile(WalkMemory& shared, const TileBoundaries& boundaries,
                            const States& rate, const States& checkpoint, States& g) {
  const auto starts = [&](int t) { return kHasBoundaries && (boundaries.starts >> t & 1); };

  States h[kTileSteps + 1] = {checkpoint},
                        decay[kTileSteps];  // h[t + 1] is the state after step t.
#pragma unroll
  for (int t = 0; t < kTileSteps; ++t) {
#pragma unroll
    for (int r = 0; r < Map::kCount; ++r) {
      const auto [u, dt] = shared.u_dt(t, Map::column(r));
      const float2 B = shared.B[t / 2][Map::state(r)];
      decay[t][r] = decay_factor(dt, rate[r]);
      h[t + 1][r] = fmaf(decay[t][r], starts(t) ? 0 : h[t][r], u * (t % 2 ? B.y : B.x));
    }
  }
  // Without this, the compiler keeps everything that it just read and computed, and spills.
  __syncwarp();

  States d_A = {};
  // Returns d_u and the sum of z * A, and then d_B and d_C.
  const auto step_back = [&](int t) -> Quad {
    if (kHasBoundaries && t >= boundaries.steps) return {};
    States u, d_y, B, z, g_here;
#pragma unroll
    for (int r = 0; r < Map::kCount; ++r) {
      const float2 u_dt = shared.u_dt(t, Map::column(r)), d_ys = shared.d_y[t / 2][Map::column(r)];
      const float2 Bs = shared.B[t / 2][Map::state(r)], Cs = shared.C[t / 2][Map::state(r)];
      u[r] = u_dt.x;
      d_y[r] = t % 2 ? d_ys.y : d_ys.x;
      B[r] = t % 2 ? Bs.y : Bs.x;
      g_here[r] = g[r] + d_y[r] * (t % 2 ? Cs.y : Cs.x);
      if (t < kTileSteps - Map::kKeptDecays) decay[t][r] = decay_factor(u_dt.y, rate[r]);
      g[r] = starts(t) ? 0 : g_here[r] * decay[t][r];
      z[r] = starts(t) ? 0 : g[r] * h[t][r];
      d_A[r] += z[r] * u_dt.y;
    }
    return {Map::over_states(g_here, B), Map::over_states(z, rate), Map::over_channels(g_here, u),
            Map::over_channels(h[t + 1], d_y)};
  };
  // Sums are stored last: a store would keep the next steps' reads from overlapping this one's.
  const auto walk_half = [&](int first) {
    Quad sums[kTileSteps / 2];
#pragma unroll
    for (int t = kTileSteps / 2 - 1; t >= 0; --t) sums[t] = step_back(first + t);
#pragma unroll
    for (int t = kTileSteps / 2 - 2; t >= 0; t -= 2) {
      const Quad &even = sums[t], &odd = sums[t + 1];
      const int pair = (first + t) / 2;
      shared.over_states(pair, Map::state_part(), Map::column(0)) = {even[0], even[1], odd[0],
                                                                     odd[1]};
      shared.over_channels(pair, Map::channel_part(), Map::state_slot()) = {even[2], even[3],
                                                                            odd[2], odd[3]};
    }
  };
  walk_half(kTileSteps / 2);
  walk_half(0);
  return d_A;
}

}  // namespace jaxkern::scan
