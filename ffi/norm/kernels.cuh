// Each kernel reads a row once, keeps it in registers through its reductions, and writes it once.
#pragma once

#include "norm/problem.h"
#include "support/row.cuh"

namespace jaxkern {

// The most threads a row. The derivatives hold two rows, so they need twice the registers.
constexpr int kNormValueThreads = 1024;
constexpr int kNormDerivativeThreads = 512;

// A value near the row's mean, the same for the whole team.
template <class T, class Share>
__device__ Wide<T> find_center(const Norm<T>& p, const Row<T, Share>& x, Share share) {
  Wide<T> sum = 0;
  if constexpr (sizeof(T) == 2 && Share::kHeld) {
    // The mean of the first 8 elements is within sqrt(width / 8) deviations of the row's. That
    // costs float32 sums fewer bits than a 16-bit result drops, and saves a pass and a reduction.
    using Head = jaxkern::Share<Share::kPack, 0, Share::kSpread == 1 ? 1 : 2>;
    if (share.width == 0) return 0;
    for (const Wide<T> value : Head{share.width}.read(x.data(), 0).values().at) sum += value;
    const int count = Share::kSpread == 1 ? Share::kPack : min(Share::kPack, (share.width + 1) / 2);
    return __fdividef(sum, count);
  } else {
    share.for_each([&](int slot, int column) {
      for (const Wide<T> value : x(slot, column).at) sum += value;
    });
    return team_sum(sum) * p.inverse_width;
  }
}

// Reduces a row and, if given, the direction that `direction(slot, column)` yields.
template <bool kCentered, class T, class Share, class Direction = std::nullptr_t>
__device__ auto measure_row(const Norm<T>& p, const Row<T, Share>& x, Share share,
                            Direction direction = nullptr) {
  using A = Wide<T>;
  constexpr bool kDirected = !std::is_null_pointer_v<Direction>;
  const A center = kCentered ? find_center(p, x, share) : 0;

  // Only the moments in use are reduced.
  constexpr int kCount = (1 + kCentered) * (1 + kDirected);
  constexpr int kSquare = 0, kProduct = kDirected, kOffset = kCount / 2, kMean = kCount - 1;
  Values<A, kCount> sums = {};
  share.for_each([&](int slot, int column) {
    auto c = x(slot, column);
#pragma unroll
    for (int i = 0; i < Share::kPack; ++i) {
      if (kCentered && share.has(column, i)) c[i] -= center;
      if constexpr (kCentered) sums[kOffset] += c[i];
      sums[kSquare] += c[i] * c[i];
    }
    if constexpr (kDirected) {
      const auto v = direction(slot, column);
#pragma unroll
      for (int i = 0; i < Share::kPack; ++i) {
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

// Calls `body.operator()<Stored>()` with the parameters' type. One branch a row costs nothing, and
// halves the kernels to compile.
template <class T, class Body>
__device__ void with_parameter_type(const Norm<T>& p, Body body) {
  if (sizeof(T) > 2 || p.wide_parameters) return body.template operator()<Wide<T>>();
  body.template operator()<T>();
}

template <class T, bool kCentered, class Share>
__global__ void __launch_bounds__(kNormValueThreads) norm_value_kernel(const Norm<T> p) {
  using A = Wide<T>;
  const Share share = {team_index() < p.batch.size() ? p.width : 0};
  const Position at = p.batch.locate(team_index());
  const Row<T, Share> x(p.x[at], share);
  T* const out = pinned(p.out[at]);
  const auto norm = measure_row<kCentered>(p, x, share);

  with_parameter_type(p, [&]<class Stored>() {
    const Stored* weight = p.weight.template of_group<Stored>(at.group);
    const Stored* bias = kCentered ? p.bias.template of_group<Stored>(at.group) : nullptr;
    share.for_each([&](int slot, int column) {
      auto y = x(slot, column);
      for (A& value : y.at) value = norm.unit(value);
      share.with(weight, column, [&](int i, A w) { y[i] *= w; });
      share.with(bias, column, [&](int i, A b) { y[i] += b; });
      share.write(out, column, y);
    });
  });
}

template <class T, bool kCentered, class Share>
__global__ void __launch_bounds__(kNormDerivativeThreads) norm_tangent_kernel(const Norm<T> p) {
  using A = Wide<T>;
  const Share share = {team_index() < p.batch.size() ? p.width : 0};
  const Position at = p.batch.locate(team_index());
  const Row<T, Share> x(p.x[at], share), d_x(p.direction[at], share, true);
  T* const out = pinned(p.out[at]);
  const auto norm =
      measure_row<kCentered>(p, x, share, [&](int slot, int column) { return d_x(slot, column); });

  with_parameter_type(p, [&]<class Stored>() {
    const Stored* weight = p.weight.template of_group<Stored>(at.group);
    const Stored* d_weight = p.d_weight.template of_group<Stored>(at.group);
    const Stored* d_bias = kCentered ? p.d_bias.template of_group<Stored>(at.group) : nullptr;
    share.for_each([&](int slot, int column) {
      auto unit = x(slot, column), d_y = d_x(slot, column);
      for (A& value : unit.at) value = norm.unit(value);
#pragma unroll
      for (int i = 0; i < Share::kPack; ++i) d_y[i] = norm.project(d_y[i], unit[i]);
      share.with(weight, column, [&](int i, A w) { d_y[i] *= w; });
      share.with(d_weight, column, [&](int i, A d_w) { d_y[i] += unit[i] * d_w; });
      share.with(d_bias, column, [&](int i, A d_b) { d_y[i] += d_b; });
      share.write(out, column, d_y);
    });
  });
}

// The weights of a block that stays for many rows. If rows are held, they are widened once into
// shared memory, in the order that threads read them.
template <class T, class Share>
class Weights {
  using A = Wide<T>;
  static constexpr int kQuads = Share::kPack / 4;

 public:
  static constexpr size_t kBytesPerThread = Share::kHeld * Share::kPack * sizeof(A);

  __device__ Weights(const Norm<T>& p, int64_t group) : p_(p), group_(group) {
    if constexpr (Share::kHeld) {
      Share{threadIdx.y == 0 ? p.width : 0}.for_each([&](int slot, int column) {
        const Values<A, Share::kPack> weight = read(column);
#pragma unroll
        for (int i = 0; i < Share::kPack; ++i) staged(slot, i / 4).words[i % 4] = weight[i];
      });
      __syncthreads();
    }
  }

  __device__ Values<A, Share::kPack> operator()(int slot, int column) const {
    if constexpr (Share::kHeld) {
      Values<Pack<A, 4>, kQuads> quads;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = staged(slot, quad);
      return bit_cast<Values<A, Share::kPack>>(quads);
    } else {
      return read(column);
    }
  }

 private:
  __device__ Values<A, Share::kPack> read(int column) const {
    Values<A, Share::kPack> weight;
    for (A& value : weight.at) value = 1;
    with_parameter_type(p_, [&]<class Stored>() {
      Share{p_.width}.with(p_.weight.template of_group<Stored>(group_), column,
                           [&](int i, A w) { weight[i] = w; });
    });
    return weight;
  }

  __device__ static Pack<A, 4>& staged(int slot, int quad) {
    extern __shared__ float4 shared[];
    return reinterpret_cast<Pack<A, 4>&>(shared[(slot * kQuads + quad) * blockDim.x + threadIdx.x]);
  }

  const Norm<T>& p_;
  int64_t group_;
};

// Column sums over the rows that one block visits: in registers if rows are held there, else
// directly in the block's part. That needs the block to be one team.
template <class A, class Share>
class ColumnSums {
  static constexpr int N = Share::kPack;

 public:
  __device__ explicit ColumnSums(const PartialSums<A>& sums) : sums_(sums) {
    if (Share::kHeld || !sums_) return;
    share().for_each([&](int, int column) { share().write(part(), column, Values<A, N>{}); });
  }

  template <class Term>
  __device__ void add(int slot, int column, Term term) {
    if (!Share::kHeld && !sums_) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (Share::kHeld) {
        held_[slot][i] += term(i);
      } else if (share().has(column, i)) {
        held_[0][i] = part()[column + i * Share::kSpread] + term(i);
      }
    }
    if constexpr (!Share::kHeld) share().write(part(), column, held_[0]);
  }

  // Adds up the block's teams and writes its part.
  __device__ void finish() {
    if (!Share::kHeld || !sums_) return;
    if (blockDim.y == 1) {
      share().for_each([&](int slot, int column) { share().write(part(), column, held_[slot]); });
      return;
    }
    __shared__ A of_teams[kNormDerivativeThreads * N];
    const int step = Share::step();
#pragma unroll
    for (int slot = 0; slot < Share::kHeld; ++slot) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        of_teams[threadIdx.y * step + Share::column_of(0) + i * Share::kSpread] = held_[slot][i];
      }
      __syncthreads();
      const int count = min(step, share().width - slot * step);
#pragma unroll 1
      for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count;
           i += blockDim.x * blockDim.y) {
        A sum = 0;
#pragma unroll 1
        for (int team = 0; team < blockDim.y; ++team) sum += of_teams[team * step + i];
        part()[slot * step + i] = sum;
      }
    }
  }

 private:
  __device__ A* part() const { return sums_.part(blockIdx.x); }
  __device__ Share share() const { return {static_cast<int>(sums_.width)}; }

  const PartialSums<A>& sums_;
  Values<A, N> held_[Share::kSlots] = {};
};

// `parts` blocks share each group's rows and stay resident, so that few column sums are written.
template <class T, bool kCentered, class Share>
__global__ void __launch_bounds__(kNormDerivativeThreads)
    norm_gradient_kernel(const __grid_constant__ Norm<T> p, int parts) {
  using A = Wide<T>;
  const Position first = {blockIdx.x / parts, 0};
  const Weights<T, Share> weights(p, first.group);
  const T *const xs = p.x[first], *const d_ys = p.direction[first];
  T* const d_xs = p.out[first];
  ColumnSums<A, Share> d_weight(p.weight_sums), d_bias(p.bias_sums);

  // In elements from the start of the group.
  const int64_t end = p.batch.items * p.width, step = int64_t{parts} * blockDim.y * p.width;
  for (int64_t start = int64_t{blockIdx.x % parts} * blockDim.y * p.width; start < end;
       start += step) {
    const int64_t row = start + threadIdx.y * p.width;
    const Share share = {row < end ? p.width : 0};
    const Row<T, Share> x(xs + row, share), d_y(d_ys + row, share);
    T* const d_x = pinned(d_xs + row);
    if (Share::kHeld && Share::kHinted && row + step < end) {
      prefetch_row(xs + row + step, p.width);
      prefetch_row(d_ys + row + step, p.width);
    }
    const auto weighted = [&](int slot, int column) {
      auto v = d_y(slot, column);
      const auto weight = weights(slot, column);
#pragma unroll
      for (int i = 0; i < Share::kPack; ++i) v[i] *= weight[i];
      return v;
    };
    const auto norm = measure_row<kCentered>(p, x, share, weighted);

    share.for_each([&](int slot, int column) {
      auto unit = x(slot, column), v = d_y(slot, column);
      for (A& value : unit.at) value = norm.unit(value);
      d_weight.add(slot, column, [&](int i) { return v[i] * unit[i]; });
      if constexpr (kCentered) d_bias.add(slot, column, [&](int i) { return v[i]; });
      const auto weight = weights(slot, column);
#pragma unroll
      for (int i = 0; i < Share::kPack; ++i) v[i] = norm.project(v[i] * weight[i], unit[i]);
      if (p.out) share.write(d_x, column, v);
    });
  }
  d_weight.finish();
  if constexpr (kCentered) d_bias.finish();
}

}  // namespace jaxkern
