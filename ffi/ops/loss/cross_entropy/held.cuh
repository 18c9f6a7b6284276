// The loss of a row of logits and, in their place, its gradient, for rows too wide to stay in L2.
//
// Each block of a cluster holds a slice of the row in registers, from its one read to its one
// write. The first block's first threads also take one element each outside the aligned packs.
//
// Shared memory: the reduction's scratch, and each slice's sums.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/row.cuh"
#include "ops/loss/cross_entropy/problem.h"

namespace jaxkern {

constexpr int kHeldThreads = 512;  // Two blocks fit, so one loads while the other reduces.
template <class T>
using HeldLayout = RowLayout<kPackSize<T>, 8>;

template <class A>
struct SliceSums {
  A max, sum, shifted_sum, target;
};

template <class T, bool kCapped>
__global__ void __launch_bounds__(kHeldThreads, 2)
    cross_entropy_held_kernel(const CrossEntropy<T> value, const CrossEntropy<T> p, unsigned slices,
                              int resident_rows) {
  using A = Accum<T>;
  using Layout = HeldLayout<T>;
  if (slices > 1) cluster_arrive();
  const Position at = p.batch.locate(blockIdx.x / slices);
  const unsigned slice = blockIdx.x % slices;
  const WholePacks packs = WholePacks::of<Layout::kPack>(p.logits[at], p.width);
  const int slice_width = Layout::kHeld * Layout::step(), first = packs.begin + slice * slice_width;
  const Layout layout = {max(min(slice_width, packs.end - first), 0)};
  RowFragment<T, Layout> logits(p.logits[at] + first, layout);
  const int single = packs.outside(threadIdx.x);
  const bool has_single = slice == 0 && single < p.width;
  const A single_logit = has_single ? widen(p.logits[at][single]) : 0;
  const int32_t label = *p.labels[at];
  const bool is_valid = p.is_class(label);
  const A target = is_valid ? p.template capped<kCapped>(widen(p.logits[at][label])) : 0;

  // Memory would idle while the blocks compute, so it fetches the row that takes this one's place.
  if (const int64_t later = blockIdx.x / slices + resident_rows; later < p.batch.size()) {
    prefetch_row(p.logits[p.batch.locate(later)] + first, layout.width);
  }

  // Visits this thread's logits after the cap.
  const auto for_each = [&](auto visit) {
    if (has_single) visit(p.template capped<kCapped>(single_logit));
    layout.for_each([&](int slot, int column) {
      for (const A logit : logits(slot, column).at) visit(p.template capped<kCapped>(logit));
    });
    if constexpr (sizeof(T) == 2) logits.prevent_hoisted_widening();
  };
  // The maximum starts finite, since -inf - -inf is NaN.
  A thread_max = std::numeric_limits<A>::lowest(), sum = 0, shifted_sum = 0;
  for_each([&](A z) { thread_max = fmax(thread_max, z); });
  for_each([&](A z) { sum += fast_exp(z - thread_max); });
  if (p.smoothing > 0) for_each([&](A z) { shifted_sum += z - p.pivot(target); });

  const A slice_max = row_reduce_max(thread_max);
  const auto sums =
      row_reduce_sum(Values<A, 2>{sum * fast_exp(thread_max - slice_max), shifted_sum});
  // With the target among them, no block overwrites it before the others have read it.
  SliceSums<A> row = {slice_max, sums[0], sums[1], target};
  if (slices > 1) {
    const SliceSums<A>* const parts = cluster_all_gather(row, slice, slices);
    row = parts[0];
    for (int i = 1; i < slices; ++i) row.max = fmax(row.max, parts[i].max);
    row.sum = row.shifted_sum = 0;
    for (int i = 0; i < slices; ++i) {
      row.sum += parts[i].sum * fast_exp(parts[i].max - row.max);
      row.shifted_sum += parts[i].shifted_sum;
    }
  }
  if (slice == 0 && threadIdx.x == 0) {
    value.finish(at, label, row.target, row.max, row.sum, row.shifted_sum);
  }

  const LossGradient<T, kCapped> gradient_of(p, label, row.max, std::log(row.sum),
                                             *p.cotangent[at]);
  const A invalid = p.invalid_result(label);
  if (has_single) {
    p.gradient[at][single] = narrow<T>(is_valid ? gradient_of(single, single_logit) : invalid);
  }
  T* const out = keep_in_register(p.gradient[at] + first);
  layout.for_each([&](int slot, int column) {
    auto z = logits(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) z[i] = gradient_of(first + column + i, z[i]);
    if (!is_valid) {
      for (A& element : z.at) element = invalid;
    }
    layout.write(out, column, z);
  });
}

}  // namespace jaxkern
