// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/scan/causal_conv1d/kernels.cuh"
#include "ops/scan/linear_scan/kernels.cuh"
#include "ops/scan/selective_scan/backward.cuh"
#include "ops/scan/selective_scan/backward_summary.cuh"
#include "ops/scan/selective_scan/forward.cuh"

using namespace jaxkern;

// One tile along time: the look-back between tiles counts on the order that a GPU starts blocks in.
__global__ void linear_scan(const float* a, const float* b, float* h, int steps, int channels) {
  const LinearScan<float> p = {
      .batch = {1, 1}, .steps = steps, .channels = channels, .a = {a}, .source = {b}, .out = {h}};
  linear_scan_kernel<float, Pass::kValue, 0>(p, {channels, 1, gridDim.x});
}

__global__ void linear_scan_gradient(const float* a, const float* h, const float* initial,
                                     const float* d_h, float* d_a, float* d_b, float* d_initial,
                                     int steps, int channels) {
  const LinearScan<float> p = {.batch = {1, 1},
                               .steps = steps,
                               .channels = channels,
                               .a = {a},
                               .initial = {initial},
                               .source = {d_h},
                               .h = {h},
                               .out = {d_b},
                               .gradient = {.a = {d_a}, .initial = {d_initial}}};
  linear_scan_kernel<float, Pass::kGradient, 0>(p, {channels, 1, gridDim.x});
}

// Selective scan. With `summary` set, a kernel makes the first of its two launches.

ScanInputs<float> inputs_of(const float* x, const float* dt, const float* A, const float* B,
                            const float* C, const float* initial) {
  return {{x}, {dt}, {A, 0, true}, {B}, {C}, {initial}};
}

SelectiveScan<float> scan_of(ScanInputs<float> inputs, const int* ids, int t, int d, int n) {
  return {.batch = {1, 1},
          .steps = t,
          .channels = d,
          .states = n,
          .tiles = int(ceil_div(t, kTileSteps)),
          .in = inputs,
          .segment_ids = {ids}};
}

// `first` and `second` get one part for each block of states.
template <int STATES>
WorkSplit<float> split_of(const SelectiveScan<float>& p, int chunks, float* summaries, float* first,
                          float* second = nullptr) {
  const unsigned state_blocks = ceil_div(p.states, kThreadsPerChannel * STATES);
  const int64_t width = int64_t{p.steps} * p.channels;
  return {unsigned(ceil_div(p.channels, kBlockChannels)),
          state_blocks,
          unsigned(chunks),
          int(ceil_div(p.tiles, chunks)),
          {first, first, 1, state_blocks, width},
          {second, second, 1, state_blocks, width},
          reinterpret_cast<float2*>(summaries)};
}

template <int STATES>
__global__ void scan_value(const float* x, const float* dt, const float* A, const float* B,
                           const float* C, const float* initial, const int* ids, float* summaries,
                           float* y, float* state, float* checkpoints, int t, int d, int n,
                           int chunks, int summary) {
  SelectiveScan<float> p = scan_of(inputs_of(x, dt, A, B, C, initial), ids, t, d, n);
  p.state = {state};
  p.save = {checkpoints};
  const WorkSplit<float> split = split_of<STATES>(p, chunks, summaries, y);
  if (summary) return selective_scan_forward_kernel<float, STATES, false, true>(p, split);
  selective_scan_forward_kernel<float, STATES, false, false>(p, split);
}

template <int STATES>
__global__ void scan_tangent(const float* x, const float* dt, const float* A, const float* B,
                             const float* C, const float* initial, const int* ids,
                             const float* checkpoints, const float* d_x, const float* d_dt,
                             const float* d_A, const float* d_B, const float* d_C,
                             const float* d_initial, float* summaries, float* d_y, float* d_state,
                             int t, int d, int n, int chunks, int summary) {
  SelectiveScan<float> p = scan_of(inputs_of(x, dt, A, B, C, initial), ids, t, d, n);
  p.tangent = inputs_of(d_x, d_dt, d_A, d_B, d_C, d_initial);
  p.saved = {checkpoints};
  p.state = {d_state};
  const WorkSplit<float> split = split_of<STATES>(p, chunks, summaries, d_y);
  if (summary) return selective_scan_forward_kernel<float, STATES, true, true>(p, split);
  selective_scan_forward_kernel<float, STATES, true, false>(p, split);
}

template <int STATES>
__global__ void scan_gradient(const float* x, const float* dt, const float* A, const float* B,
                              const float* C, const float* initial, const int* ids,
                              const float* checkpoints, const float* d_y, const float* d_state,
                              float* summaries, float* d_x, float* d_dt, float* d_A, float* d_B,
                              float* d_C, float* d_initial, int t, int d, int n, int chunks,
                              int summary) {
  SelectiveScan<float> p = scan_of(inputs_of(x, dt, A, B, C, initial), ids, t, d, n);
  WorkSplit<float> split = split_of<kCommonStatesPerThread>(p, chunks, summaries, d_x, d_dt);
  split.slices = summary ? 1 : ceil_div(STATES, kCommonStatesPerThread);
  split.first.count = split.second.count = split.state_blocks =
      ceil_div(split.state_blocks, split.slices);
  split.are_channels_aligned = d % 4 == 0;
  split.are_states_aligned = n % 4 == 0;
  p.saved = {checkpoints};
  p.cotangent = {{d_y}, {d_state}};
  p.gradient.A = {d_A, d_A, 1, chunks, d * n};
  p.gradient.B = {d_B, d_B, 1, split.channel_blocks, t * n};
  p.gradient.C = {d_C, d_C, 1, split.channel_blocks, t * n};
  p.gradient.initial = {d_initial};
  if (summary) return selective_scan_backward_summary_kernel<float>(p, split);
  selective_scan_backward_kernel<float, std::conditional_t<STATES == 1, OneState, TwoByTwo>>(p,
                                                                                             split);
}

// All three passes of the convolution, with the inputs as their own tangents.
template <int TAPS, int CHANNELS, int MASKED, int STRIDE>
__global__ void convolution(const float* x, const float* weight, const float* bias,
                            const float* initial, const int* max_lag, const float* d_y, float* y,
                            float* tangent, float* d_x, float* d_weight, float* d_bias,
                            float* d_initial, int t, int c, int k, int chunks) {
  using W = Window<TAPS, CHANNELS, MASKED, STRIDE>;
  Convolution<float> p = {.batch = {1, 1},
                          .steps = t,
                          .channels = c,
                          .taps = k,
                          .silu = true,
                          .x = {x},
                          .initial = {initial},
                          .max_lag = {MASKED ? max_lag : nullptr},
                          .weight = {weight, 0, true},
                          .bias = {bias, 0, true},
                          .out = {y}};
  convolution_value_kernel<float, W>(p, chunks);

  p.tangent_in = p.x;
  p.tangent = {p.initial, p.weight, p.bias};
  p.out = {tangent};
  convolution_tangent_kernel<float, W>(p, chunks);

  p.tangent_in = {d_y};
  p.out = {d_x};
  p.gradient = {
      {d_initial}, {d_weight, d_weight, 1, chunks, k * c}, {d_bias, d_bias, 1, chunks, c}};
  convolution_gradient_kernel<float, W>(p, chunks);
}
