// Each kernel reads a row once, keeps it in registers through its reductions, and writes it once.
#pragma once

#include "norm/problem.h"
#include "support/row.cuh"

namespace jaxkern {

// The most threads a row. The derivatives hold two rows, so they need twice the registers.
constexpr int kNormValueThreads = 1024;
constexpr int kNormDerivativeThreads = 512;

// Reduces a row and, if given, the direction that `direction(slot, column)` yields.
template <bool kCentered, class T, class Layout, class Direction = std::nullptr_t>
__device__ auto measure_row(const Norm<T>& p, const Row<T, Layout>& x, int width,
                            Direction direction = nullptr) {
  using A = Wide<T>;
  constexpr bool kDirected = !std::is_null_pointer_v<Direction>;
  A center = 0;
  if constexpr (kCentered) {
    Layout::for_each(width, [&](int slot, int column) {
      for (const A value : x(slot, column).at) center += value;
    });
    center = team_sum(center) * p.inverse_width;
  }

  // Only the moments in use are reduced.
  constexpr int kCount = (1 + kCentered) * (1 + kDirected);
  constexpr int kSquare = 0, kProduct = kDirected, kOffset = kCount / 2, kMean = kCount - 1;
  Values<A, kCount> sums = {};
  Layout::for_each(width, [&](int slot, int column) {
    auto c = x(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) {
      if constexpr (kCentered) sums[kOffset] += c[i] -= center;
      sums[kSquare] += c[i] * c[i];
    }
    if constexpr (kDirected) {
      const auto v = direction(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) {
        sums[kProduct] += c[i] * v[i];
        if constexpr (kCentered) sums[kMean] += v[i];
      }
    }
  });
  sums = team_sum(sums);
  for (A& sum : sums.at) sum *= p.inverse_width;
  return RowNorm<A, kCentered>(center, {sums[kOffset], sums[kSquare], sums[kMean], sums[kProduct]},
                               p.eps);
}

template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormValueThreads) norm_value_kernel(const Norm<T> p) {
  constexpr int N = Layout::kPack;
  const int width = team_index() < p.batch.size() ? p.width : 0;
  const Position at = p.batch.locate(team_index());
  const Row<T, Layout> x(p.x[at], width);
  const auto norm = measure_row<kCentered>(p, x, width);

  const Parameter<T> weights = p.weight.of_group(at.group), biases = p.bias.of_group(at.group);
  Layout::for_each(width, [&](int slot, int column) {
    auto y = x(slot, column);
    const auto weight = load<N>(weights, column, 1);
    const auto bias = load<N>(kCentered ? biases : Parameter<T>{}, column, -0.0f);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = norm.unit(y[i]) * weight[i] + bias[i];
    store(p.out[at] + column, y);
  });
}

template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormDerivativeThreads) norm_tangent_kernel(const Norm<T> p) {
  constexpr int N = Layout::kPack;
  const int width = team_index() < p.batch.size() ? p.width : 0;
  const Position at = p.batch.locate(team_index());
  const Row<T, Layout> x(p.x[at], width), d_x(p.direction[at], width);
  const auto norm =
      measure_row<kCentered>(p, x, width, [&](int slot, int column) { return d_x(slot, column); });

  const Parameter<T> weights = p.weight.of_group(at.group);
  const Parameter<T> d_weights = p.d_weight.of_group(at.group);
  const Parameter<T> d_biases = kCentered ? p.d_bias.of_group(at.group) : Parameter<T>{};
  Layout::for_each(width, [&](int slot, int column) {
    const auto values = x(slot, column), v = d_x(slot, column);
    const auto weight = load<N>(weights, column, 1), d_weight = load<N>(d_weights, column);
    auto d_y = load<N>(d_biases, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Wide<T> unit = norm.unit(values[i]);
      d_y[i] += norm.project(v[i], unit) * weight[i] + unit * d_weight[i];
    }
    store(p.out[at] + column, d_y);
  });
}

// Column sums over the rows that one block visits: in registers if the layout holds its rows
// there, else directly in the block's part. That needs the block to be one team.
template <class A, class Layout>
class ColumnSums {
  static constexpr int N = Layout::kPack;

 public:
  __device__ explicit ColumnSums(const PartialSums<A>& sums) : sums_(sums) {
    if (Layout::kHeld || !sums_) return;
    Layout::for_each(sums_.width, [&](int, int column) { store(part() + column, Values<A, N>{}); });
  }

  __device__ void add(int slot, int column, Values<A, N> terms) {
    if constexpr (Layout::kHeld) {
#pragma unroll
      for (int i = 0; i < N; ++i) held_[slot][i] += terms[i];
    } else if (sums_) {
      const auto before = reinterpret_cast<const Pack<A, N>*>(part() + column)->values();
#pragma unroll
      for (int i = 0; i < N; ++i) terms[i] += before[i];
      store(part() + column, terms);
    }
  }

  // Adds up the block's teams and writes its part.
  __device__ void finish() {
    if (!Layout::kHeld || !sums_) return;
    if (blockDim.y == 1) {
      Layout::for_each(sums_.width,
                       [&](int slot, int column) { store(part() + column, held_[slot]); });
      return;
    }
    __shared__ Values<A, N> of_thread[kNormDerivativeThreads];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, columns = blockDim.x * N;
#pragma unroll
    for (int slot = 0; slot < Layout::kHeld; ++slot) {
      __syncthreads();
      of_thread[thread] = held_[slot];
      __syncthreads();
      const int first = slot * columns, count = min(columns, int(sums_.width) - first);
#pragma unroll 1
      for (int i = thread; i < count; i += blockDim.x * blockDim.y) {
        A sum = 0;
#pragma unroll 1
        for (int team = 0; team < blockDim.y; ++team) {
          sum += of_thread[team * blockDim.x + i / N][i % N];
        }
        part()[first + i] = sum;
      }
    }
  }

 private:
  __device__ A* part() const { return sums_.part(blockIdx.x); }

  const PartialSums<A>& sums_;
  Values<A, N> held_[Layout::kSlots] = {};
};

// `parts` blocks share each group's rows and stay resident, so that few column sums are written.
template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormDerivativeThreads)
    norm_gradient_kernel(const __grid_constant__ Norm<T> p, int parts) {
  using A = Wide<T>;
  constexpr int N = Layout::kPack;
  const int group = blockIdx.x / parts;
  const int64_t step = int64_t{parts} * blockDim.y;
  const Parameter<T> weights = p.weight.of_group(group);
  ColumnSums<A, Layout> d_weight(p.weight_sums), d_bias(p.bias_sums);

  for (int64_t first = blockIdx.x % parts * int64_t{blockDim.y}; first < p.batch.items;
       first += step) {
    const Position at = {group, first + threadIdx.y};
    const int width = at.item < p.batch.items ? p.width : 0;
    const Row<T, Layout> x(p.x[at], width), d_y(p.direction[at], width);
    if (p.prefetch && Layout::kHeld && at.item + step < p.batch.items) {
      prefetch_row(p.x[{group, at.item + step}], width);
      prefetch_row(p.direction[{group, at.item + step}], width);
    }
    const auto weighted = [&](int slot, int column) {
      auto v = d_y(slot, column);
      const auto weight = load<N>(weights, column, 1);
#pragma unroll
      for (int i = 0; i < N; ++i) v[i] *= weight[i];
      return v;
    };
    const auto norm = measure_row<kCentered>(p, x, width, weighted);

    Layout::for_each(width, [&](int slot, int column) {
      const auto values = x(slot, column), cotangent = d_y(slot, column);
      Values<A, N> d_x = weighted(slot, column), terms;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A unit = norm.unit(values[i]);
        d_x[i] = norm.project(d_x[i], unit);
        terms[i] = cotangent[i] * unit;
      }
      d_weight.add(slot, column, terms);
      if constexpr (kCentered) d_bias.add(slot, column, cotangent);
      if (p.out) store(p.out[at] + column, d_x);
    });
  }
  d_weight.finish();
  if constexpr (kCentered) d_bias.finish();
}

}  // namespace jaxkern
