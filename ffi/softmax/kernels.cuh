// A team holds a row, or a slice of a wide one, in registers from its one read to its one write.
//
// Slices exchange their masses through the shared memory of a cluster. Without clusters, or with
// too many slices for one, a first launch measures them and a second finishes.
#pragma once

#include "softmax/problem.h"
#include "support/row.cuh"

namespace jaxkern {

constexpr int kSoftmaxThreads = 512;  // Two blocks fit, so one loads while the other reduces.
constexpr int kLargestCluster = 8;    // What every card with clusters allows.

enum class Phase { kBoth, kMeasure, kFinish };

template <class A>
struct Slices {
  unsigned count;
  int width;
  Phase phase;
  Mass<A>* masses;  // [rows, count], between the two launches
};

template <bool kDirected, class A>
__device__ Mass<A> team_mass(Mass<A> own) {
  own = own.under(team_max(own.peak));
  if constexpr (!kDirected) return {own.peak, team_sum(own.sum), 0};
  const auto sums = team_sum(Values<A, 2>{own.sum, own.directed});
  return {own.peak, sums[0], sums[1]};
}

// Each warp adds up the slices for itself, which needs no barrier.
template <class A>
__device__ Mass<A> total_mass(const Mass<A>* slices, int count) {
  const int lane = threadIdx.x % kWarp;
  Values<A, 1> peak = {Mass<A>::none().peak};
#pragma unroll 1
  for (int i = lane; i < count; i += kWarp) peak[0] = fmax(peak[0], slices[i].peak);
  reduce_lanes(peak, kWarp, [](A a, A b) { return fmax(a, b); });
  Values<A, 2> sums = {};
#pragma unroll 1
  for (int i = lane; i < count; i += kWarp) {
    const Mass<A> part = slices[i].under(peak[0]);
    sums[0] += part.sum, sums[1] += part.directed;
  }
  reduce_lanes(sums, kWarp, [](A a, A b) { return a + b; });
  return {peak[0], sums[0], sums[1]};
}

// A block may write to another's shared memory only once that one has started.
__device__ inline void announce_start() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

template <class A>
__device__ Mass<A> cluster_mass(Mass<A> own, unsigned slice, unsigned count) {
  __shared__ Mass<A> of_slice[kLargestCluster];
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
  if (threadIdx.x < count) {
    *static_cast<Mass<A>*>(__cluster_map_shared_rank(of_slice + slice, threadIdx.x)) = own;
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#endif
  return total_mass(of_slice, count);
}

template <class T, bool kDirected, class Share>
__global__ void __launch_bounds__(kSoftmaxThreads, 2)
    softmax_kernel(const Softmax<T> p, const Slices<Wide<T>> slices) {
  using A = Wide<T>;
  const bool is_sliced = slices.count > 1;
  if (is_sliced && slices.phase == Phase::kBoth) announce_start();
  const int64_t row = is_sliced ? blockIdx.x / slices.count : team_index();
  const unsigned slice = is_sliced ? blockIdx.x % slices.count : 0;
  const int first = slice * slices.width;
  const Share share = {row < p.batch.size() ? min(slices.width, p.width - first) : 0};
  const Position at = p.batch.locate(row);
  Row<T, Share> x(p.x[at] + first, share);
  Row<T, Share> v(p.direction[at] + first, Share{kDirected ? share.width : 0});

  // Each thread works under a peak of its own, so that no reduction comes before the exponentials.
  Mass<A> own = Mass<A>::none();
  share.for_each([&](int slot, int column) {
    const auto z = x(slot, column);
#pragma unroll
    for (int i = 0; i < Share::kPack; ++i) {
      if (share.has(column, i)) own.peak = fmax(own.peak, z[i]);
    }
  });
  // Wide exponentials take x's registers. 16-bit ones would double them, so they are found again.
  constexpr bool kKept = sizeof(T) == sizeof(A);
  if constexpr (!kKept) x.forget_widening();
  Values<A, Share::kPack> exponentials[Share::kHeld];
  share.for_each([&](int slot, int column) {
    const auto z = x(slot, column), direction = v(slot, column);
#pragma unroll
    for (int i = 0; i < Share::kPack; ++i) {
      const A e = exponentials[slot][i] = share.has(column, i) ? exponential(z[i] - own.peak) : 0;
      own.sum += e;
      if constexpr (kDirected) own.directed += e * direction[i];
    }
  });

  Mass<A> total;
  if (slices.phase == Phase::kFinish) {
    total = total_mass(slices.masses + row * slices.count, slices.count);
  } else {
    total = team_mass<kDirected>(own);
    if (slices.phase == Phase::kMeasure) {
      if (threadIdx.x == 0) slices.masses[blockIdx.x] = total;
      return;
    }
    if (is_sliced) total = cluster_mass(total, slice, slices.count);
  }

  const A inverse = 1 / total.sum, mean = total.directed * inverse;
  const A scale = kKept ? exponential(own.peak - total.peak) * inverse : inverse;
  if constexpr (!kKept) x.forget_widening();
  if constexpr (!kKept && kDirected) v.forget_widening();
  T* const out = pinned(p.out[at] + first);
  share.for_each([&](int slot, int column) {
    auto y = kKept ? exponentials[slot] : x(slot, column);
    const auto direction = v(slot, column);
#pragma unroll
    for (int i = 0; i < Share::kPack; ++i) {
      if constexpr (!kKept) y[i] = exponential(y[i] - total.peak);
      y[i] *= kDirected ? scale * (direction[i] - mean) : scale;
    }
    share.write(out, column, y);
  });
}

}  // namespace jaxkern
