// The loss of a row of logits and, in their place, its gradient, for rows too wide to stay in L2.
//
// Each block of a cluster holds a slice of the row in registers, from its one read to its one
// write. The first block's first threads also take one element each outside the aligned packs.
//
// Instructions bound it as much as memory does, so what concerns the whole row is left to one
// thread.
//
// Shared memory: the label and its logit, the reduction's scratch, and each slice's sums.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/row.cuh"
#include "ops/loss/cross_entropy/problem.h"

namespace jaxkern::loss {

constexpr int kHeldThreads = 512;  // At least two blocks fit, so one loads while another reduces.
template <class T>
using HeldLayout = RowLayout<kPackSize<T>, 8>;

template <class A>
struct SliceSums {
  A max, sum, shifted_sum;
};

// The largest of a thread's logits that is no NaN, found without widening each of them.
template <class T>
__device__ float largest(const RowFragment<T, HeldLayout<T>>& logits, HeldLayout<T> layout) {
  if constexpr (sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;
    Pair pair = bit_cast<Pair>(Pack<T, 2>::from_values({-INFINITY, -INFINITY}));
    layout.for_each([&](int slot, int) {
      for (uint32_t word : logits.held(slot).words) pair = __hmax2(pair, bit_cast<Pair>(word));
    });
    return fmaxf(__low2float(pair), __high2float(pair));
  } else {
    float result = -INFINITY;
    layout.for_each([&](int slot, int) {
      for (float logit : logits.held(slot).words) result = fmaxf(result, logit);
    });
    return result;
  }
}

// Each lane takes one slice's sums.
template <class A>
__device__ SliceSums<A> join_slices(const SliceSums<A>* parts, unsigned slices) {
  const unsigned lane = threadIdx.x % kMaxClusterSize;
  const SliceSums<A> part = lane < slices ? parts[lane] : SliceSums<A>{parts[0].max};
  Values<A, 1> row_max = {part.max};
  warp_reduce(row_max, kMaxClusterSize, [](A a, A b) { return fmax(a, b); });
  Values<A, 2> sums = {part.sum * fast_exp(part.max - row_max[0]), part.shifted_sum};
  warp_reduce(sums, kMaxClusterSize, [](A a, A b) { return a + b; });
  return {row_max[0], sums[0], sums[1]};
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kHeldThreads, 2)
    cross_entropy_held_kernel(const CrossEntropy<T> value, const CrossEntropy<T> p, unsigned slices,
                              int rows_ahead) {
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

  // No block overwrites the label's logit before all have passed the all-gather.
  __shared__ int32_t shared_label;
  __shared__ A label_logit;
  if (threadIdx.x == 0) {
    const int32_t label = shared_label = *p.labels[at];
    label_logit = p.is_class(label) ? widen(p.logits[at][label]) : 0;
  }
  // Memory would idle while the blocks compute, so it fetches a row that will start soon.
  if (const int64_t later = blockIdx.x / slices + rows_ahead; later < p.batch.size()) {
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
  // The maximum is finite, since -inf - -inf is NaN.
  const A uncapped_max = fmax(largest(logits, layout), has_single ? single_logit : -INFINITY);
  const A thread_max =
      fmax(p.template capped<kCapped>(uncapped_max), std::numeric_limits<A>::lowest());
  A sum = 0, shifted_sum = 0;
  for_each([&](A z) { sum += fast_exp(z - thread_max); });
  const A slice_max = row_reduce_max(thread_max);
  const auto target = [&] { return p.template capped<kCapped>(label_logit); };
  if (p.smoothing > 0) for_each([&, pivot = p.pivot(target())](A z) { shifted_sum += z - pivot; });
  const auto sums =
      row_reduce_sum(Values<A, 2>{sum * fast_exp(thread_max - slice_max), shifted_sum});
  SliceSums<A> row = {slice_max, sums[0], sums[1]};
  if (slices > 1) row = join_slices(cluster_all_gather(row, slice, slices), slices);
  const int32_t label = shared_label;
  const bool is_valid = p.is_class(label);
  if (slice == 0 && threadIdx.x == 0) {
    value.finish(at, label, target(), row.max, row.sum, row.shifted_sum);
  }

  const LossGradient<T, kCapped> gradient_of(p, label, row.max, std::log(row.sum),
                                             *p.cotangent[at]);
  const A invalid = p.invalid_result(label);
  if (has_single) {
    p.gradient[at][single] = narrow<T>(is_valid ? gradient_of(single, single_logit) : invalid);
  }
  T* const out = keep_in_register(p.gradient[at] + first);
  if (!is_valid) {
    Values<A, Layout::kPack> values;
    for (A& value : values.at) value = invalid;
    return layout.for_each([&](int, int column) { layout.write(out, column, values); });
  }
  layout.for_each([&](int slot, int column) {
    auto z = logits(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) z[i] = gradient_of.off_label(z[i]);
    layout.write(out, column, z);
  });
  // The thread that has just written the label's element corrects it.
  if (const unsigned column = label - first;
      column < layout.width && column / Layout::kPack % blockDim.x == threadIdx.x) {
    out[column] = narrow<T>(gradient_of(label, label_logit));
  }
}

}  // namespace jaxkern::loss
