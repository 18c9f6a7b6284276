// The value, tangent and gradient of the norms, as problem.h defines them.
//
// 4 to 1,024 threads take a row. They read it once, keep it in registers while they reduce its
// moments, and write it once. The gradient's blocks are persistent: each loops over many rows and
// sums d_weight and d_bias in registers, so that few partial sums are written.
//
// Shared memory: the reduction's scratch and, in the gradient, the widened weights.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/row.cuh"
#include "ops/norm/norm/problem.h"

namespace jaxkern::norm {

// The most threads per row. The derivatives hold two rows, so they need twice the registers.
constexpr int kNormValueThreads = 1024;
constexpr int kNormDerivativeThreads = 512;

// A value near the row's mean, the same in all of its threads.
template <class T, class Layout>
__device__ Accum<T> find_center(const Norm<T>& p, const RowFragment<T, Layout>& x, Layout layout) {
  Accum<T> sum = 0;
  if constexpr (sizeof(T) == 2 && Layout::kHeld) {
    // The mean of the first 8 elements is within sqrt(width / 8) deviations of the row's. That
    // costs float32 sums fewer bits than a 16-bit result drops, and saves a pass and a reduction.
    using FirstPack = RowLayout<Layout::kPack, 0, Layout::kStride == 1 ? 1 : 2>;
    if (layout.width == 0) return 0;
    for (const Accum<T> value : FirstPack{layout.width}.read(x.data(), 0).values().at) sum += value;
    const int count =
        Layout::kStride == 1 ? Layout::kPack : min(Layout::kPack, (layout.width + 1) / 2);
    return __fdividef(sum, count);
  } else {
    layout.for_each([&](int slot, int column) {
      for (const Accum<T> value : x(slot, column).at) sum += value;
    });
    return row_reduce_sum(sum) * p.inverse_width;
  }
}

// Reduces a row, as `in_frame` maps it, and any vector that `tangent(slot, column)` yields.
template <bool kCentered, class T, class Row, class Layout, class Tangent, class InFrame>
__device__ Moments<Accum<T>> row_moments(const Norm<T>& p, const Row& x, Layout layout,
                                         Tangent tangent, InFrame in_frame) {
  using A = Accum<T>;
  constexpr bool kHasTangent = !std::is_null_pointer_v<Tangent>;
  // Only the moments in use are reduced.
  constexpr int kCount = (1 + kCentered) * (1 + kHasTangent);
  constexpr int kSquare = 0, kProduct = kHasTangent, kOffset = kCount / 2, kMean = kCount - 1;
  Values<A, kCount> sums = {};
  layout.for_each([&](int slot, int column) {
    auto c = x(slot, column);
#pragma unroll
    for (int i = 0; i < Layout::kPack; ++i) {
      if (!kCentered || layout.has(column, i)) c[i] = in_frame(c[i]);
      if constexpr (kCentered) sums[kOffset] += c[i];
      sums[kSquare] += c[i] * c[i];
    }
    if constexpr (kHasTangent) {
      const auto v = tangent(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) {
        sums[kProduct] += c[i] * v[i];
        if constexpr (kCentered) sums[kMean] += v[i];
      }
    }
  });
  sums = row_reduce_sum(sums);
  for (A& sum : sums.at) sum *= p.inverse_width;
  return {sums[kOffset], sums[kSquare], sums[kMean], kHasTangent ? sums[kProduct] : 0};
}

// For the rare row whose sums leave the range of floats.
template <bool kCentered, class T, class Row, class Layout>
__device__ Frame<Accum<T>> fit_frame(const Norm<T>& p, const Row& x, Layout layout) {
  using A = Accum<T>;
  const auto for_each_value = [&](auto use) {
    layout.for_each([&](int slot, int column) {
      const auto values = x(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) {
        if (layout.has(column, i)) use(values[i]);
      }
    });
  };
  A low = std::numeric_limits<A>::max(), high = -low;
  for_each_value([&](A value) { low = fmin(low, value), high = fmax(high, value); });
  low = -row_reduce_max(-low), high = row_reduce_max(high);
  return fitted_frame<kCentered>(low, high, p.eps, [&](Frame<A> frame) {
    A sum = 0;
    for_each_value([&](A value) { sum += frame(value); });
    return row_reduce_sum(sum) * p.inverse_width;
  });
}

template <bool kCentered, class T, class Row, class Layout, class Tangent = std::nullptr_t>
__device__ auto row_statistics(const Norm<T>& p, const Row& x, Layout layout,
                               Tangent tangent = nullptr) {
  using A = Accum<T>;
  Frame<A> frame;
  if constexpr (kCentered) frame.center = find_center(p, x, layout);
  Moments<A> means = row_moments<kCentered>(
      p, x, layout, tangent, [&](A value) { return kCentered ? value - frame.center : value; });
  // The square of any float16 fits a float.
  if constexpr (!std::is_same_v<T, Float16>) {
    const bool needs_frame = !means.are_in_range(p.eps);
    // The rows of a warp reduce together, but each keeps the result that it would have alone.
    if (__any_sync(kFullMask, needs_frame)) [[unlikely]] {
      const Frame<A> fitted = fit_frame<kCentered>(p, x, layout);
      const Moments<A> refitted = row_moments<kCentered>(p, x, layout, tangent, fitted);
      if (needs_frame) frame = fitted, means = refitted;
    }
  }
  return RowNorm<A, kCentered>(frame, means, p.eps);
}

// Calls `body.operator()<Stored>()` with the parameters' type. One branch a row costs nothing, and
// halves the kernels to compile.
template <class T, class Body>
__device__ void with_parameter_type(const Norm<T>& p, Body body) {
  if (sizeof(T) > 2 || p.has_accum_parameters) return body.template operator()<Accum<T>>();
  body.template operator()<T>();
}

template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormValueThreads) norm_value_kernel(const Norm<T> p) {
  using A = Accum<T>;
  const Layout layout = {row_index() < p.batch.size() ? p.width : 0};
  const Position at = p.batch.locate(row_index());
  const RowFragment<T, Layout> x(p.x[at], layout);
  T* const out = keep_in_register(p.out[at]);
  const auto norm = row_statistics<kCentered>(p, x, layout);

  with_parameter_type(p, [&]<class Stored>() {
    const Stored* weight = p.weight.template of_group<Stored>(at.group);
    const Stored* bias = kCentered ? p.bias.template of_group<Stored>(at.group) : nullptr;
    layout.for_each([&](int slot, int column) {
      auto y = x(slot, column);
      for (A& value : y.at) value = norm.normalized(value);
      layout.for_elements(weight, column, [&](int i, A w) { y[i] *= w; });
      layout.for_elements(bias, column, [&](int i, A b) { y[i] += b; });
      layout.write(out, column, y);
    });
  });
}

template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormDerivativeThreads) norm_tangent_kernel(const Norm<T> p) {
  using A = Accum<T>;
  const Layout layout = {row_index() < p.batch.size() ? p.width : 0};
  const Position at = p.batch.locate(row_index());
  const RowFragment<T, Layout> x(p.x[at], layout), d_x(p.tangent[at], layout, true);
  T* const out = keep_in_register(p.out[at]);
  const auto norm = row_statistics<kCentered>(
      p, x, layout, [&](int slot, int column) { return d_x(slot, column); });

  with_parameter_type(p, [&]<class Stored>() {
    const Stored* weight = p.weight.template of_group<Stored>(at.group);
    const Stored* d_weight = p.d_weight.template of_group<Stored>(at.group);
    const Stored* d_bias = kCentered ? p.d_bias.template of_group<Stored>(at.group) : nullptr;
    layout.for_each([&](int slot, int column) {
      auto normalized = x(slot, column), d_y = d_x(slot, column);
      for (A& value : normalized.at) value = norm.normalized(value);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) d_y[i] = norm.project(d_y[i], normalized[i]);
      layout.for_elements(weight, column, [&](int i, A w) { d_y[i] *= w; });
      layout.for_elements(d_weight, column, [&](int i, A d_w) { d_y[i] += normalized[i] * d_w; });
      layout.for_elements(d_bias, column, [&](int i, A d_b) { d_y[i] += d_b; });
      layout.write(out, column, d_y);
    });
  });
}

// The weights of a persistent block. If rows are held, they are widened once into
// shared memory, in the order that threads read them.
template <class T, class Layout>
class Weights {
  using A = Accum<T>;
  static constexpr int kQuads = Layout::kPack / 4;

 public:
  static constexpr size_t kBytesPerThread = Layout::kHeld * Layout::kPack * sizeof(A);

  __device__ Weights(const Norm<T>& p, int64_t group) : p_(p), group_(group) {
    if constexpr (Layout::kHeld) {
      Layout{threadIdx.y == 0 ? p.width : 0}.for_each([&](int slot, int column) {
        const Values<A, Layout::kPack> weight = read(column);
#pragma unroll
        for (int i = 0; i < Layout::kPack; ++i) staged(slot, i / 4).words[i % 4] = weight[i];
      });
      __syncthreads();
    }
  }

  __device__ Values<A, Layout::kPack> operator()(int slot, int column) const {
    if constexpr (Layout::kHeld) {
      Values<Pack<A, 4>, kQuads> quads;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) quads[quad] = staged(slot, quad);
      return bit_cast<Values<A, Layout::kPack>>(quads);
    } else {
      return read(column);
    }
  }

 private:
  __device__ Values<A, Layout::kPack> read(int column) const {
    Values<A, Layout::kPack> weight;
    for (A& value : weight.at) value = 1;
    with_parameter_type(p_, [&]<class Stored>() {
      Layout{p_.width}.for_elements(p_.weight.template of_group<Stored>(group_), column,
                                    [&](int i, A w) { weight[i] = w; });
    });
    return weight;
  }

  __device__ static Pack<A, 4>& staged(int slot, int quad) {
    return dynamic_shared_memory<Pack<A, 4>>()[(slot * kQuads + quad) * blockDim.x + threadIdx.x];
  }

  const Norm<T>& p_;
  int64_t group_;
};

// Column sums over the rows that one block visits: in registers if rows are held there, else
// directly in the block's part. The second needs a block of one row.
template <class A, class Layout>
class ColumnSums {
  static constexpr int N = Layout::kPack;

 public:
  __device__ explicit ColumnSums(const PartialSums<A>& sums) : sums_(sums) {
    if (Layout::kHeld || !sums_) return;
    layout().for_each([&](int, int column) { layout().write(part(), column, Values<A, N>{}); });
  }

  template <class Term>
  __device__ void add(int slot, int column, Term term) {
    if (!Layout::kHeld && !sums_) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (Layout::kHeld) {
        held_[slot][i] += term(i);
      } else if (layout().has(column, i)) {
        held_[0][i] = part()[column + i * Layout::kStride] + term(i);
      }
    }
    if constexpr (!Layout::kHeld) layout().write(part(), column, held_[0]);
  }

  // Adds up the block's rows of threads, and writes its partial sum.
  __device__ void finish() {
    if (!Layout::kHeld || !sums_) return;
    if (blockDim.y == 1) {
      layout().for_each([&](int slot, int column) { layout().write(part(), column, held_[slot]); });
      return;
    }
    __shared__ A row_sums[kNormDerivativeThreads * N];
    const int step = Layout::step();
#pragma unroll
    for (int slot = 0; slot < Layout::kHeld; ++slot) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        row_sums[threadIdx.y * step + Layout::column_of(0) + i * Layout::kStride] = held_[slot][i];
      }
      __syncthreads();
      const int count = min(step, layout().width - slot * step);
#pragma unroll 1
      for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count;
           i += blockDim.x * blockDim.y) {
        A sum = 0;
#pragma unroll 1
        for (int y = 0; y < blockDim.y; ++y) sum += row_sums[y * step + i];
        part()[slot * step + i] = sum;
      }
    }
  }

 private:
  __device__ A* part() const { return sums_.part(blockIdx.x); }
  __device__ Layout layout() const { return {static_cast<int>(sums_.width)}; }

  const PartialSums<A>& sums_;
  Values<A, N> held_[Layout::kSlots] = {};
};

// `parts` blocks divide each group's rows among them.
template <class T, bool kCentered, class Layout>
__global__ void __launch_bounds__(kNormDerivativeThreads)
    norm_gradient_kernel(const __grid_constant__ Norm<T> p, int parts) {
  using A = Accum<T>;
  const Position first = {blockIdx.x / parts, 0};
  const Weights<T, Layout> weights(p, first.group);
  const T *const xs = p.x[first], *const d_ys = p.tangent[first];
  T* const d_xs = p.out[first];
  ColumnSums<A, Layout> d_weight(p.weight_sums), d_bias(p.bias_sums);

  // In elements from the start of the group.
  const int64_t end = p.batch.items * p.width, step = int64_t{parts} * blockDim.y * p.width;
  for (int64_t start = int64_t{blockIdx.x % parts} * blockDim.y * p.width; start < end;
       start += step) {
    const int64_t row = start + threadIdx.y * p.width;
    const Layout layout = {row < end ? p.width : 0};
    const RowFragment<T, Layout> x(xs + row, layout), d_y(d_ys + row, layout);
    T* const d_x = keep_in_register(d_xs + row);
    if (Layout::kHeld && Layout::kCacheHints && row + step < end) {
      prefetch_row(xs + row + step, p.width);
      prefetch_row(d_ys + row + step, p.width);
    }
    const auto weighted = [&](int slot, int column) {
      auto v = d_y(slot, column);
      const auto weight = weights(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) v[i] *= weight[i];
      return v;
    };
    const auto norm = row_statistics<kCentered>(p, x, layout, weighted);

    layout.for_each([&](int slot, int column) {
      auto normalized = x(slot, column), v = d_y(slot, column);
      for (A& value : normalized.at) value = norm.normalized(value);
      d_weight.add(slot, column, [&](int i) { return v[i] * normalized[i]; });
      if constexpr (kCentered) d_bias.add(slot, column, [&](int i) { return v[i]; });
      const auto weight = weights(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) v[i] = norm.project(v[i] * weight[i], normalized[i]);
      if (p.out) layout.write(d_x, column, v);
    });
  }
  d_weight.finish();
  if constexpr (kCentered) d_bias.finish();
}

}  // namespace jaxkern::norm
