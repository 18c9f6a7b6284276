// The convergence test of problem.h, inside a CUDA graph's WHILE node.
//
// The node's body is several unrolled steps. After each, the commit kernel copies the new state
// over the old, and reduces its norms with a block reduction and atomicMax. Once an item has
// stopped, later steps leave its state alone. The condition kernel ends the body.
#pragma once

#include <algorithm>

#include "cuda/row_reduce.cuh"
#include "ops/solve/fixed_point/problem.h"

namespace jaxkern::solve {

constexpr int kCommitThreads = 512;
constexpr int kCommitElements = 4;  // Per thread.

struct StoppingRule {
  double tolerance;
  int max_steps, leaves;

  struct Outcome {
    double change;  // The largest of any leaf, or NaN.
    bool is_met, stops;
  };

  // Of an item's step number `step` in the body. One that was left out has no change, so it stops
  // those after it too.
  __device__ Outcome outcome(const Progress* item, int step) const {
    const bool is_last = item->steps + step + 1 >= max_steps;
    unsigned long long largest = 0;
    bool is_met = true;
#pragma unroll 1
    for (int leaf = 0; leaf < leaves; ++leaf) {
      is_met &= has_converged(item[leaf], step, item->steps + step + 1);
      largest = max(largest, item[leaf].norms[step].change);
    }
    const double change = __longlong_as_double(largest);
    return {change, is_met, is_met || !isfinite(change) || is_last};
  }

  // After `steps` steps in all.
  __device__ bool has_converged(const Progress& leaf, int step, int steps) const {
    const StepNorms& norms = leaf.norms[step];
    const double change = __longlong_as_double(norms.change),
                 size = __longlong_as_double(norms.size);
    const double allowed = tolerance * (1 + size);
    return isfinite(change) && isfinite(size) && change <= allowed &&
           is_near_limit(leaf, step, steps, change, size, allowed);
  }

  // Only the last steps get here, and the others need not fetch this code.
  __device__ static bool is_near_limit(const Progress& leaf, int step, int steps, double change,
                                       double size, double allowed) {
    const double last_change =
        __longlong_as_double(step ? leaf.norms[step - 1].change : leaf.last_change);
    if (2 * change <= last_change && kWindowSteps * change <= allowed) return true;
    if (steps % kWindowSteps) return false;
    const double drift = __longlong_as_double(leaf.norms[step].drift);
    const double last_drift = __longlong_as_double(
        step < kWindowSteps ? leaf.last_drift : leaf.norms[step - kWindowSteps].drift);
    const double fall = last_drift - drift - kWindowSteps * leaf.epsilon * size;
    return (fall > 0 && drift * (last_drift / fall) <= allowed) ||
           (2 * drift <= kWindowSteps * change && drift <= 2 * last_drift);
  }
};

template <class T>
constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
template <>
constexpr double kEpsilon<Float16> = 0x1p-10;
template <>
constexpr double kEpsilon<BFloat16> = 0x1p-7;

__device__ inline unsigned long long warp_max(unsigned long long x) {
  const unsigned long long high = __reduce_max_sync(kFullMask, unsigned(x >> 32));
  return high << 32 | __reduce_max_sync(kFullMask, x >> 32 == high ? unsigned(x) : 0);
}

// Replaces one leaf of the state with `next`, and records the norms of that step. `anchor` is the
// leaf at the start of the window. A step takes microseconds, so one that cannot end a window gets
// a kernel that knows it.
template <class T, bool kMayEndWindow>
__global__ void __launch_bounds__(kCommitThreads)
    fixed_point_commit_kernel(T* state, const T* next, T* anchor, int64_t size, unsigned blocks,
                              Progress* progress, StoppingRule rule, int leaf, int step) {
  using A = Accum<T>;
  const int64_t item = blockIdx.x / blocks;
  const int64_t first = int64_t{blockIdx.x % blocks} * blockDim.x * kCommitElements + threadIdx.x;
  state += item * size;
  next += item * size;
  anchor += item * size;
  T before[kCommitElements] = {}, after[kCommitElements] = {}, start[kCommitElements] = {};
#pragma unroll
  for (int i = 0; i < kCommitElements; ++i) {
    const int64_t at = first + i * blockDim.x;
    if (at < size) {
      before[i] = state[at];
      after[i] = next[at];
      if (kMayEndWindow) start[i] = anchor[at];
    }
  }
  Progress* const own = progress + item * rule.leaves;
  const bool is_done = own->is_done;  // Loaded first, so that it overlaps the loads of the norms.
  const bool ends_window = kMayEndWindow && (own->steps + step + 1) % kWindowSteps == 0;
  const bool has_stopped = step && rule.outcome(own, step - 1).stops;
  if (is_done || has_stopped) return;

  const auto max_with_nan = [](A a, A b) { return a != a || a > b ? a : b; };
  Values<A, 2 + kMayEndWindow> maxima = {};
#pragma unroll
  for (int i = 0; i < kCommitElements; ++i) {
    if (const int64_t at = first + i * blockDim.x; at < size) {
      state[at] = after[i];
      if (ends_window) anchor[at] = after[i];
    }
    const A x = widen(after[i]);
    maxima[0] = max_with_nan(maxima[0], fabs(x - widen(before[i])));
    maxima[1] = max_with_nan(maxima[1], fabs(x));
    if constexpr (kMayEndWindow) maxima[2] = max_with_nan(maxima[2], fabs(x - widen(start[i])));
  }
  // Warp `k` gets norm `k` from each warp, and keeps the largest.
  __shared__ unsigned long long warp_maxima[3][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
#pragma unroll
  for (int k = 0; k < 2 + kMayEndWindow; ++k) {
    const unsigned long long norm = warp_max(__double_as_longlong(maxima[k]) & ~0ull >> 1);
    if (lane == 0) warp_maxima[k][warp] = norm;
  }
  __syncthreads();
  for (int k = warp; k < 2 + ends_window; k += warps) {
    const unsigned long long norm = warp_max(lane < warps ? warp_maxima[k][lane] : 0);
    StepNorms& norms = own[leaf].norms[step];
    if (lane == 0) atomicMax(k == 0 ? &norms.change : k == 1 ? &norms.size : &norms.drift, norm);
  }
  if (ends_window && first == 0) own[leaf].epsilon = kEpsilon<T>;
}

template <class A>
struct Results {
  A* residual;
  int32_t *steps, *converged;
};

// Runs on one block, with a thread for each unrolled step of an item. It counts each item's steps,
// and tells the node whether to repeat its body.
template <class A>
__global__ void __launch_bounds__(1024)
    fixed_point_condition_kernel(Progress* progress, int64_t items, StoppingRule rule, int unroll,
                                 Results<A> results, cudaGraphConditionalHandle condition) {
  bool should_continue = false;
  const int step = threadIdx.x % kMaxUnroll, first_lane = threadIdx.x % kWarpSize - step;
  for (int64_t first = 0; first < items; first += blockDim.x / kMaxUnroll) {
    const int64_t item = first + threadIdx.x / kMaxUnroll;
    Progress* const own = progress + min(item, items - 1) * rule.leaves;
    const StoppingRule::Outcome outcome = rule.outcome(own, step);
    const int steps = own->steps + step + 1;
    const bool is_running = item < items && !own->is_done;
    // The item's last step is the first that stops it, or else the last of the body.
    const unsigned ends = __ballot_sync(kFullMask, outcome.stops || step == unroll - 1);
    __syncwarp();  // Every lane has read what the lines below overwrite.
    if (!is_running) continue;
    const bool ends_last_window =
        steps % kWindowSteps == 0 && step < unroll && step + kWindowSteps >= unroll;
    for (Progress* leaf = own; leaf < own + rule.leaves; ++leaf) {
      if (step == unroll - 1) leaf->last_change = leaf->norms[step].change;
      if (ends_last_window) leaf->last_drift = leaf->norms[step].drift;
      leaf->norms[step] = {};
    }
    if (step != __ffs(ends >> first_lane) - 1) continue;
    results.residual[item] = outcome.change;
    results.steps[item] = own->steps = steps;
    results.converged[item] = outcome.is_met;
    own->is_done = outcome.stops;
    should_continue |= !outcome.stops;
  }
  should_continue = __syncthreads_or(should_continue);
  if (threadIdx.x == 0) cudaGraphSetConditional(condition, should_continue);
}

}  // namespace jaxkern::solve
