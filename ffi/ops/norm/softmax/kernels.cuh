// Softmax and its derivative, as problem.h defines them, in one kernel.
//
// Up to 512 threads hold a row in registers from its one read to its one write. A wider row is cut
// into slices of a block each, which exchange their statistics through a cluster's distributed
// shared memory. Without clusters, or with too many slices for one, a first launch writes the
// statistics and a second normalises.
//
// A row that does not start or end on a pack's boundary is still read in aligned packs. The few
// elements outside those go to the first threads, one each.
//
// Shared memory: the reduction's scratch, and one SoftmaxStats for each block of the cluster.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/row.cuh"
#include "ops/norm/softmax/problem.h"

namespace jaxkern::norm {

constexpr int kSoftmaxThreads = 512;  // Two blocks fit, so one loads while the other reduces.

enum class Phase { kBoth, kStatistics, kNormalize };

template <class A>
struct Slices {
  unsigned count;
  int width;
  Phase phase;
  SoftmaxStats<A>* stats;  // [rows, count], between the two launches
  int rows_ahead = 0;      // Of the row to prefetch, if any.
};

template <bool kHasTangent, class A>
__device__ SoftmaxStats<A> row_stats(SoftmaxStats<A> local) {
  local = local.rescaled_to(row_reduce_max(local.max));
  if constexpr (!kHasTangent) return {local.max, row_reduce_sum(local.sum), 0};
  const auto sums = row_reduce_sum(Values<A, 2>{local.sum, local.dot});
  return {local.max, sums[0], sums[1]};
}

// Each warp adds up the slices for itself, which needs no barrier.
template <class A>
__device__ SoftmaxStats<A> combine_slices(const SoftmaxStats<A>* slices, int count) {
  const int lane = threadIdx.x % kWarpSize;
  Values<A, 1> max = {SoftmaxStats<A>::empty().max};
#pragma unroll 1
  for (int i = lane; i < count; i += kWarpSize) max[0] = fmax(max[0], slices[i].max);
  warp_reduce(max, kWarpSize, [](A a, A b) { return fmax(a, b); });
  Values<A, 2> sums = {};
#pragma unroll 1
  for (int i = lane; i < count; i += kWarpSize) {
    const SoftmaxStats<A> part = slices[i].rescaled_to(max[0]);
    sums[0] += part.sum;
    sums[1] += part.dot;
  }
  warp_reduce(sums, kWarpSize, [](A a, A b) { return a + b; });
  return {max[0], sums[0], sums[1]};
}

// With kRagged, a row has at least 2 * Layout::kPack threads, and its arrays are aligned alike.
template <class T, bool kHasTangent, class Layout, bool kRagged = false>
__global__ void __launch_bounds__(kSoftmaxThreads, 2)
    softmax_kernel(const Softmax<T> p, const Slices<Accum<T>> slices) {
  using A = Accum<T>;
  const bool is_sliced = slices.count > 1;
  if (is_sliced && slices.phase == Phase::kBoth) cluster_arrive();
  const int64_t row = is_sliced ? blockIdx.x / slices.count : row_index();
  const unsigned slice = is_sliced ? blockIdx.x % slices.count : 0;
  const Position at = p.batch.locate(row);
  const int width = row < p.batch.size() ? p.width : 0;
  const auto packs = kRagged ? WholePacks::of<Layout::kPack>(p.x[at], width) : WholePacks{0, width};
  const int first = packs.begin + slice * slices.width;
  const Layout layout = {max(min(slices.width, packs.end - first), 0)};
  RowFragment<T, Layout> x(p.x[at] + first, layout);
  RowFragment<T, Layout> v(p.tangent[at] + first, Layout{kHasTangent ? layout.width : 0});
  const int single = packs.outside(threadIdx.x);
  const bool has_single = kRagged && slice == 0 && single < width;
  const A single_x = has_single ? widen(p.x[at][single]) : 0;
  const A single_v = has_single && kHasTangent ? widen(p.tangent[at][single]) : 0;
  // Memory would idle while a cluster's blocks wait for one another. The value does not gain.
  if (kHasTangent && Layout::kStride == 1 && slices.rows_ahead &&
      row + slices.rows_ahead < p.batch.size()) {
    const Position later = p.batch.locate(row + slices.rows_ahead);
    prefetch_row(p.x[later] + first, layout.width);
    prefetch_row(p.tangent[later] + first, layout.width);
  }

  // Each thread subtracts its own maximum, so that no reduction comes before the exponentials.
  SoftmaxStats<A> local = SoftmaxStats<A>::empty();
  if (has_single) local.max = fmax(local.max, single_x);
  layout.for_each([&](int slot, int column) {
    const auto z = x(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) {
      if (layout.has(column, i)) local.max = fmax(local.max, z[i]);
    }
  });
  // Exponentials reuse x's registers. 16-bit ones would need twice as many, so they are recomputed.
  constexpr bool kKeepsExponentials = sizeof(T) == sizeof(A);
  if constexpr (!kKeepsExponentials) x.prevent_hoisted_widening();
  if (has_single) {
    local.sum = fast_exp(single_x - local.max);
    local.dot = local.sum * single_v;
  }
  Values<A, Layout::kPack> exponentials[Layout::kHeld];
  layout.for_each([&](int slot, int column) {
    const auto z = x(slot, column), tangent = v(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) {
      const A e = exponentials[slot][i] = layout.has(column, i) ? fast_exp(z[i] - local.max) : 0;
      local.sum += e;
      if constexpr (kHasTangent) local.dot += e * tangent[i];
    }
  });

  SoftmaxStats<A> total;
  if (slices.phase == Phase::kNormalize) {
    total = combine_slices(slices.stats + row * slices.count, slices.count);
  } else {
    total = row_stats<kHasTangent>(local);
    if (slices.phase == Phase::kStatistics) {
      if (threadIdx.x == 0) slices.stats[blockIdx.x] = total;
      return;
    }
    if (is_sliced)
      total = combine_slices(cluster_all_gather(total, slice, slices.count), slices.count);
  }

  const A inverse = 1 / total.sum, mean = total.dot * inverse;
  const A scale = kKeepsExponentials ? fast_exp(local.max - total.max) * inverse : inverse;
  if constexpr (!kKeepsExponentials) x.prevent_hoisted_widening();
  if constexpr (!kKeepsExponentials && kHasTangent) v.prevent_hoisted_widening();
  if (has_single) {
    const A y = fast_exp(single_x - total.max) * inverse;
    p.out[at][single] = narrow<T>(kHasTangent ? y * (single_v - mean) : y);
  }
  T* const out = keep_in_register(p.out[at] + first);
  layout.for_each([&](int slot, int column) {
    auto y = kKeepsExponentials ? exponentials[slot] : x(slot, column);
    const auto tangent = v(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) {
      if constexpr (!kKeepsExponentials) y[i] = fast_exp(y[i] - total.max);
      y[i] *= kHasTangent ? scale * (tangent[i] - mean) : scale;
    }
    layout.write(out, column, y);
  });
}

}  // namespace jaxkern::norm
