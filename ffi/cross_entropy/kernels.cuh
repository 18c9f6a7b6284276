// Each kernel streams a row once. Rows that are ignored are never read.
#pragma once

#include "cross_entropy/problem.h"
#include "support/row.cuh"

namespace jaxkern {

constexpr int kLossThreads = 1024;

template <class T, bool kCapped>
__device__ __forceinline__ void score_row(const CrossEntropy<T>& p) {
  using A = Wide<T>;
  const bool has_row = team_index() < p.batch.size();
  const Position at = p.batch.locate(team_index());
  const int32_t label = has_row ? *p.labels[at] : kIgnoredLabel;
  const int width = p.has_class(label) ? p.width : 0;
  const T* logits = p.logits[at];
  const A target = width ? p.template capped<kCapped>(widen(logits[label])) : 0;
  const A pivot = p.pivot(target);

  // A running peak, with the sum rescaled as it rises. It starts finite: -inf - -inf is NaN.
  A peak = std::numeric_limits<A>::lowest(), sum = 0, spread = 0;
  stream_row<kPackSize<T>>(
      logits, width, [&]<int N>(int column) { return load<N>(logits + column); },
      [&]<int N>(int, const Pack<T, N>& pack) {
        auto z = pack.values();
        const A previous = peak;
        for (A& value : z.at) peak = fmax(peak, value = p.template capped<kCapped>(value));
        A added = 0;
        for (const A value : z.at) added += exponential(value - peak);
        sum = sum * exponential(previous - peak) + added;
        if (p.smoothing > 0) {
          for (const A value : z.at) spread += value - pivot;
        }
      });

  const A row_peak = team_max(peak);
  const auto sums = team_sum(Values<A, 2>{sum * exponential(peak - row_peak), spread});
  if (has_row && threadIdx.x == 0) p.finish(at, label, target, row_peak, sums[0], sums[1]);
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_value_kernel(const CrossEntropy<T> p) {
  score_row<T, kCapped>(p);
}

template <class T, int N>
struct LogitsAndTangents {
  Pack<T, N> logits, tangents;
};

template <class T, bool kCapped, int kPack>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_tangent_kernel(const CrossEntropy<T> p) {
  using A = Wide<T>;
  const bool has_row = team_index() < p.batch.size();
  const Position at = p.batch.locate(has_row ? team_index() : 0);
  const int32_t label = *p.labels[at];
  const int width = has_row && p.has_class(label) ? p.width : 0;
  const T *logits = p.logits[at], *tangents = p.tangent[at];
  const LossSlope<T, kCapped> slope(p, at, 1);

  A sum = 0;
  stream_row<kPack>(
      logits, width,
      [&]<int N>(int column) {
        return LogitsAndTangents<T, N>{load<N>(logits + column), load<N>(tangents + column)};
      },
      [&]<int N>(int column, const LogitsAndTangents<T, N>& packs) {
        const auto z = packs.logits.values(), d_z = packs.tangents.values();
        A added = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) added += slope(column + i, z[i]) * d_z[i];
        sum += added;
      });
  sum = team_sum(sum);
  if (has_row && threadIdx.x == 0) *p.loss[at] = width ? sum : p.without_class(label);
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
  const bool is_scored = p.has_class(label);
  const LossSlope<T, kCapped> slope(p, at, *p.cotangent[at]);

  stream_row<kPack>(
      logits, width,
      [&]<int N>(int column) { return is_scored ? load<N>(logits + column) : Pack<T, N>{}; },
      [&]<int N>(int column, const Pack<T, N>& pack) {
        auto z = pack.values();
#pragma unroll
        for (int i = 0; i < N; ++i) {
          z[i] = is_scored ? slope(first + column + i, z[i]) : p.without_class(label);
        }
        store(gradient + column, z);
      });
}

// Needs no reduction, so a row is cut into `pieces` of `piece_width` columns, one for each team.
template <class T, bool kCapped, int kPack>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_gradient_kernel(const CrossEntropy<T> p, unsigned pieces, int piece_width) {
  const int64_t row = int64_t{blockIdx.x / pieces} * blockDim.y + threadIdx.y;
  const int first = blockIdx.x % pieces * piece_width;
  write_gradient<T, kCapped, kPack>(p, row, first, min(piece_width, p.width - first));
}

// A team reads its row again at once, and so finds most of it in L2.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_in_place_kernel(const CrossEntropy<T> value, const CrossEntropy<T> gradient) {
  score_row<T, kCapped>(value);
  __syncthreads();
  write_gradient<T, kCapped, kPackSize<T>>(gradient, team_index(), 0, gradient.width);
}

}  // namespace jaxkern
