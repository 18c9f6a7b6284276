// The rejection sampler of problem.h. A block takes a row, and each thread one group of its tokens.
// The row is read once to sum its weights, and once more for each draw that top-p has to test. A
// log-probability under top-p takes a bisection too, with a pass for each bit of a logit.
//
// Shared memory: the reductions' scratch, and a BlockSelect for top-k.
#pragma once

#include "ops/sampling/sample/problem.h"
#include "ops/sampling/top_k/select.cuh"

namespace jaxkern::sampling {

template <class T>
struct TokenRow {
  static constexpr int kInFlight = 16;

  const T* logits;
  int width;
  Sampling sampling;
  float row_max = 0;
  float group_weight = 0, thread_max = kInfinity;  // Of this thread's group.

  __device__ float logit(int i) const { return sanitized(logits[i]); }

  // Calls use(first, z) on runs of this thread's group, which are padded with -inf.
  template <class Use>
  __device__ void for_each_run(Use use) const {
    const auto run = [&]<bool kFull>(int first) {
      const T* const from = keep_in_register(logits + first);
      const auto has = [&](int j) { return kFull || j * kTokenGroups < width - first; };
      RawElement<T> loaded[kInFlight] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (has(j)) loaded[j] = RawElement<T>::load(from + j * kTokenGroups);
      }
      Values<float, kInFlight> z;
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) z[j] = has(j) ? clamped(widen(loaded[j])) : -kInfinity;
      use(first, z);
    };
    int first = threadIdx.x;
    for (; (kInFlight - 1) * kTokenGroups < width - first; first += kInFlight * kTokenGroups) {
      run.template operator()<true>(first);
    }
    if (first < width) run.template operator()<false>(first);
  }

  // Finds the maximum too, in the same pass. It starts finite, since -inf - -inf is NaN.
  __device__ float sum_all_weights() {
    thread_max = std::numeric_limits<float>::lowest();
    for_each_run([&](int, const auto& z) {
      const float previous = thread_max;
      for (const float value : z.at) thread_max = fmaxf(thread_max, value);
      float run_sum = 0;
      for (const float value : z.at) run_sum += sampling.weight(value, thread_max);
      group_weight = group_weight * sampling.weight(previous, thread_max) + run_sum;
    });
    row_max = row_reduce_max(thread_max);
    group_weight *= sampling.weight(thread_max, row_max);
    return row_reduce_sum(group_weight);
  }

  __device__ float sum_weights(Key threshold) {
    const float minimum = fmaxf(float_of(threshold), -kInfinity);
    const unsigned last = index_of(threshold);
    group_weight = 0;
    if (thread_max >= minimum) {
      for_each_run([&](unsigned first, const auto& z) {
        float best = -kInfinity, run_sum = 0;
        for (const float value : z.at) best = fmaxf(best, value);
        if (best < minimum) return;
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          const bool passes = first + j * kTokenGroups <= last ? z[j] >= minimum : z[j] > minimum;
          if (passes) run_sum += sampling.weight(z[j], row_max);
        }
        group_weight += run_sum;
      });
    }
    return row_reduce_sum(group_weight);
  }

  __device__ int draw_token(Key threshold, uint32_t round) const {
    const float score = group_weight / sampling.exponentials(threadIdx.x, round).of_group;
    const int group =
        index_of(row_reduce_max_key(threadIdx.x < width ? key_of(score, threadIdx.x) : kNoKey));
    Key best = kNoKey;
    for (int member = threadIdx.x; member < ceil_div(width - group, kTokenGroups);
         member += blockDim.x) {
      const int i = member * kTokenGroups + group;
      const float z = logit(i),
                  weight = key_of(z, i) >= threshold ? sampling.weight(z, row_max) : 0;
      best = max_key(best, key_of(weight / sampling.exponentials(member, round).of_member, i));
    }
    return index_of(row_reduce_max_key(best));
  }
};

// The block has a thread for each group that has a token.
template <class T, bool kHasLogProb>
__global__ void __launch_bounds__(kTokenGroups) sample_kernel(const Sample<T> p) {
  __shared__ BlockSelect block_select;
  const Position at = p.batch.locate(blockIdx.x);
  const Sampling sampling = p.sampling(at);
  TokenRow<T> row = {p.logits[at], p.width, sampling};
  int token = 0;
  Key threshold = kNoKey;
  float total = 0;
  if (sampling.top_k >= p.width && sampling.inverse_temperature != kInfinity) {
    total = row.sum_all_weights();
  } else {
    const auto keys = keys_of_row(row.logits, p.width,
                                  [](T logit, int i) { return key_of(sanitized(logit), i); });
    const Key thread_max = max_of_keys(keys);
    token = index_of(row_reduce_max_key(thread_max));
    row.row_max = row.logit(token);
    if (!sampling.is_greedy(row.row_max)) {
      threshold = block_select.select(keys, p.width, sampling.top_k, thread_max);
      total = row.sum_weights(threshold);
    }
  }
  if (total > 0) token = sampling.token(row, threshold, total);
  if (threadIdx.x == 0) *p.token[at] = token;
  if constexpr (kHasLogProb) {
    const float log_prob = total > 0 ? sampling.log_prob<T>(row, threshold, total, token) : 0;
    if (threadIdx.x == 0) *p.log_prob[at] = log_prob;
  }
}

}  // namespace jaxkern::sampling
