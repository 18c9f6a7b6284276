// The value, tangent and gradient of cross-entropy, as problem.h defines them.
//
// Up to 1,024 threads stream a row once, and the value keeps an online softmax in each thread.
// Rows that are ignored are never read. The in-place kernel, for linear_cross_entropy, runs the
// value and then overwrites the logits with their gradient.
//
// Shared memory: only the reduction's scratch.
#pragma once

#include "cuda/row.cuh"
#include "ops/loss/cross_entropy/problem.h"

namespace jaxkern::loss {

constexpr int kLossThreads = 1024;

template <class T, bool kCapped>
__device__ __forceinline__ void row_loss(const CrossEntropy<T>& p) {
  using A = Accum<T>;
  const bool has_row = row_index() < p.batch.size();
  const Position at = p.batch.locate(row_index());
  const int32_t label = has_row ? *p.labels[at] : kIgnoredLabel;
  const int width = p.is_class(label) ? p.width : 0;
  const T* logits = p.logits[at];
  const A target = width ? p.template capped<kCapped>(widen(logits[label])) : 0;
  const A pivot = p.pivot(target);

  // The sum is rescaled as the maximum rises. That starts finite, since -inf - -inf is NaN.
  A thread_max = std::numeric_limits<A>::lowest(), sum = 0, shifted_sum = 0;
  stream_row<kPackSize<T>>(
      logits, width, [&]<int N>(int column) { return load<N>(logits + column); },
      [&]<int N>(int, const Pack<T, N>& pack) {
        auto z = pack.values();
        const A previous = thread_max;
        for (A& value : z.at) {
          value = p.template capped<kCapped>(value);
          thread_max = fmax(thread_max, value);
        }
        A pack_sum = 0;
        for (const A value : z.at) pack_sum += fast_exp(value - thread_max);
        sum = sum * fast_exp(previous - thread_max) + pack_sum;
        if (p.smoothing > 0) {
          for (const A value : z.at) shifted_sum += value - pivot;
        }
      });

  const A row_max = row_reduce_max(thread_max);
  const auto sums = row_reduce_sum(Values<A, 2>{sum * fast_exp(thread_max - row_max), shifted_sum});
  if (has_row && threadIdx.x == 0) p.finish(at, label, target, row_max, sums[0], sums[1]);
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_value_kernel(const CrossEntropy<T> p) {
  row_loss<T, kCapped>(p);
}

template <class T, int N>
struct LogitsAndTangents {
  Pack<T, N> logits, tangents;
};

template <class T, bool kCapped, int kPack>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_tangent_kernel(const CrossEntropy<T> p) {
  using A = Accum<T>;
  const bool has_row = row_index() < p.batch.size();
  const Position at = p.batch.locate(has_row ? row_index() : 0);
  const int32_t label = *p.labels[at];
  const int width = has_row && p.is_class(label) ? p.width : 0;
  const T *logits = p.logits[at], *tangents = p.tangent[at];
  const LossGradient<T, kCapped> gradient_of(p, at, 1);

  A sum = 0;
  stream_row<kPack>(
      logits, width,
      [&]<int N>(int column) {
        return LogitsAndTangents<T, N>{load<N>(logits + column), load<N>(tangents + column)};
      },
      [&]<int N>(int column, const LogitsAndTangents<T, N>& packs) {
        const auto z = packs.logits.values(), d_z = packs.tangents.values();
        A pack_sum = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) pack_sum += gradient_of(column + i, z[i]) * d_z[i];
        sum += pack_sum;
      });
  sum = row_reduce_sum(sum);
  if (has_row && threadIdx.x == 0) *p.loss[at] = width ? sum : p.invalid_result(label);
}

// The gradient may take the logits' place: each is read by the thread that then writes it.
template <class T, bool kCapped, int kPack>
__device__ __forceinline__ void write_gradient(const CrossEntropy<T>& p, int64_t row, int first,
                                               int width) {
  if (row >= p.batch.size()) return;
  const Position at = p.batch.locate(row);
  const T* logits = p.logits[at] + first;
  T* gradient = p.gradient[at] + first;
  const int32_t label = *p.labels[at];
  const bool is_valid = p.is_class(label);
  const LossGradient<T, kCapped> gradient_of(p, at, *p.cotangent[at]);

  stream_row<kPack>(
      logits, width,
      [&]<int N>(int column) { return is_valid ? load<N>(logits + column) : Pack<T, N>{}; },
      [&]<int N>(int column, const Pack<T, N>& pack) {
        auto z = pack.values();
#pragma unroll
        for (int i = 0; i < N; ++i) {
          z[i] = is_valid ? gradient_of(first + column + i, z[i]) : p.invalid_result(label);
        }
        store(gradient + column, z);
      });
}

// Needs no reduction, so a row is cut into `pieces` of `piece_width` columns, one for each block.
template <class T, bool kCapped, int kPack>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_gradient_kernel(const CrossEntropy<T> p, unsigned pieces, int piece_width) {
  const int64_t row = int64_t{blockIdx.x / pieces} * blockDim.y + threadIdx.y;
  const int first = blockIdx.x % pieces * piece_width;
  write_gradient<T, kCapped, kPack>(p, row, first, min(piece_width, p.width - first));
}

// The row is read again at once, and so finds most of it in L2.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_in_place_kernel(const CrossEntropy<T> value, const CrossEntropy<T> gradient) {
  row_loss<T, kCapped>(value);
  __syncthreads();
  write_gradient<T, kCapped, kPackSize<T>>(gradient, row_index(), 0, gradient.width);
}

}  // namespace jaxkern::loss
