// The test of convergence, inside a CUDA graph's WHILE node.
//
// The node's body is a round of several steps, since each turn of the node costs more than a
// launch. Once an item has stopped, the rest of the round leaves its state alone.
#pragma once

#include <algorithm>

#include "support/row.cuh"

namespace jaxkern {

constexpr int kMostInRound = 16;
constexpr int kCommitThreads = 512, kCommitElements = 4;

// Maxima as the bits of doubles, whose order they keep, with NaN above all.
struct Move {
  unsigned long long change, size;
};

struct Progress {
  Move moves[kMostInRound];
  int32_t steps, is_done;
};

struct Rule {
  double tolerance;
  int max_steps;

  __device__ bool is_met(Move move) const {
    const double change = __longlong_as_double(move.change), size = __longlong_as_double(move.size);
    return isfinite(change) && isfinite(size) && change <= tolerance * (1 + size);
  }

  // A step that was left out has no change, so it stops those after it too.
  __device__ bool stops(Move move, int steps) const {
    return is_met(move) || !isfinite(__longlong_as_double(move.change)) || steps >= max_steps;
  }
};

// Moves one leaf of the state on to `next`, and notes how far that is.
template <class T>
__global__ void __launch_bounds__(kCommitThreads)
    fixed_point_commit_kernel(T* state, const T* next, int64_t size, unsigned blocks,
                              Progress* progress, Rule rule, int step) {
  using A = Wide<T>;
  const int64_t item = blockIdx.x / blocks;
  const int64_t first = int64_t{blockIdx.x % blocks} * blockDim.x * kCommitElements + threadIdx.x;
  state += item * size, next += item * size;
  T before[kCommitElements] = {}, after[kCommitElements] = {};
#pragma unroll
  for (int i = 0; i < kCommitElements; ++i) {
    const int64_t at = first + i * blockDim.x;
    if (at < size) before[i] = state[at], after[i] = next[at];
  }
  Progress& own = progress[item];
  if (own.is_done || (step && rule.stops(own.moves[step - 1], own.steps + step))) return;

  const auto larger = [](A a, A b) { return a != a || a > b ? a : b; };
  Values<A, 2> most = {};
#pragma unroll
  for (int i = 0; i < kCommitElements; ++i) {
    if (first + i * blockDim.x < size) state[first + i * blockDim.x] = after[i];
    most[0] = larger(most[0], fabs(widen(after[i]) - widen(before[i])));
    most[1] = larger(most[1], fabs(widen(after[i])));
  }
  most = reduce_team(most, A{0}, larger);
  if (threadIdx.x < 2) {
    const unsigned long long bits =
        __double_as_longlong(threadIdx.x ? most[1] : most[0]) & ~0ull >> 1;
    unsigned long long* const kept = threadIdx.x ? &own.moves[step].size : &own.moves[step].change;
    atomicMax(kept, bits);
  }
}

template <class A>
struct Outcome {
  A* residual;
  int32_t *steps, *converged;
};

// Ends a round, on one block: counts each item's steps, and tells the node whether to go on.
template <class A>
__global__ void fixed_point_round_kernel(Progress* progress, int64_t items, Rule rule, int count,
                                         Outcome<A> outcome, cudaGraphConditionalHandle condition) {
  bool goes_on = false;
  for (int64_t item = threadIdx.x; item < items; item += blockDim.x) {
    Progress own = progress[item];
    if (own.is_done) continue;
    Move last;
#pragma unroll
    for (int step = 0; step < kMostInRound; ++step) {
      if (step < count && !own.is_done)
        own.is_done = rule.stops(last = own.moves[step], ++own.steps);
    }
    outcome.residual[item] = __longlong_as_double(last.change);
    outcome.steps[item] = own.steps, outcome.converged[item] = rule.is_met(last);
    progress[item] = {{}, own.steps, own.is_done};
    goes_on |= !own.is_done;
  }
  goes_on = __syncthreads_or(goes_on);
  if (threadIdx.x == 0) cudaGraphSetConditional(condition, goes_on);
}

}  // namespace jaxkern
