#include "cpu/simd.h"
#include "ops/norm/norm/read.h"
#include "xla/handler.h"

namespace jaxkern::norm {
namespace {

// Calls `body` with the row's RowNorm. `v(i)` is a vector to project, or `v` is null.
template <bool kCentered, class T, class A, class Tangent, class Body>
void with_row_norm(const Norm<T>& p, const A* x, Tangent v, Body body) {
  const auto mean = [&](auto term) { return sum_over(p.width, term) * p.inverse_width; };
  const auto mean_in = [&](Frame<A> frame) { return mean([=](int i) { return frame(x[i]); }); };
  const auto moments = [&](auto c) {
    Moments<A> means{};
    means.square = mean([=](int i) { return c(x[i]) * c(x[i]); });
    if constexpr (kCentered) means.offset = mean([=](int i) { return c(x[i]); });
    if constexpr (!std::is_null_pointer_v<Tangent>) {
      means.product = mean([=](int i) { return c(x[i]) * v(i); });
      if constexpr (kCentered) means.tangent = mean(v);
    }
    return means;
  };
  const A center = kCentered ? mean([=](int i) { return x[i]; }) : 0;
  const Moments<A> means = moments([=](A value) { return kCentered ? value - center : value; });
  if (means.are_in_range(p.eps)) return body(RowNorm<A, kCentered>({center}, means, p.eps));
  run_rarely([=] {
    const auto [low, high] = std::minmax_element(x, x + p.width);
    const Frame<A> frame = fitted_frame<kCentered>(*low, *high, p.eps, mean_in);
    body(RowNorm<A, kCentered, true>(frame, moments(frame), p.eps));
  });
}

template <class T, bool kCentered>
void value_rows(const Norm<T>& p, int64_t begin, int64_t end) {
  using A = Accum<T>;
  const int n = p.width;
  RowReader<A> xs(n), weights(n, 1), biases(n);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    const A *x = xs.read(p.x[at]), *weight = weights.read(p.weight, at.group);
    const A* bias = kCentered ? biases.read(p.bias, at.group) : nullptr;
    T* y = p.out[at];
    with_row_norm<kCentered>(p, x, nullptr, [=](const auto norm) {
#pragma omp simd
      for (int i = 0; i < n; ++i) {
        const A scaled = norm.normalized(x[i]) * weight[i];
        y[i] = narrow<T>(kCentered ? scaled + bias[i] : scaled);
      }
    });
  }
}

template <class T, bool kCentered>
void tangent_rows(const Norm<T>& p, int64_t begin, int64_t end) {
  using A = Accum<T>;
  const int n = p.width;
  RowReader<A> xs(n), d_xs(n), weights(n, 1), d_weights(n), d_biases(n);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    const A *x = xs.read(p.x[at]), *d_x = d_xs.read(p.tangent[at]);
    const A* weight = weights.read(p.weight, at.group);
    const A* d_weight = d_weights.read(p.d_weight, at.group);
    const A* d_bias = d_biases.read(p.d_bias, at.group);
    T* d_y = p.out[at];
    const auto tangent = [=](int i) { return d_x[i]; };
    with_row_norm<kCentered>(p, x, tangent, [=](const auto norm) {
#pragma omp simd
      for (int i = 0; i < n; ++i) {
        const A normalized = norm.normalized(x[i]);
        d_y[i] = narrow<T>(norm.project(d_x[i], normalized) * weight[i] + normalized * d_weight[i] +
                           d_bias[i]);
      }
    });
  }
}

// One of the `parts` runs of rows that each group is cut into.
template <class T, bool kCentered>
void gradient_part(const Norm<T>& p, int64_t parts, int64_t index) {
  using A = Accum<T>;
  const int n = p.width;
  const int64_t group = index / parts, rows = ceil_div(p.batch.items, parts);
  const int64_t begin = index % parts * rows, end = std::min(begin + rows, p.batch.items);
  RowReader<A> xs(n), d_ys(n), weights(n, 1);
  const A* weight = weights.read(p.weight, group);
  A* d_weight = p.weight_sums ? p.weight_sums.part(index) : nullptr;
  A* d_bias = p.bias_sums ? p.bias_sums.part(index) : nullptr;
  if (d_weight) std::fill_n(d_weight, n, 0);
  if (d_bias) std::fill_n(d_bias, n, 0);

  for (int64_t row = begin; row < end; ++row) {
    const Position at = {group, row};
    const A *x = xs.read(p.x[at]), *d_y = d_ys.read(p.tangent[at]);
    const auto weighted = [=](int i) { return d_y[i] * weight[i]; };
    with_row_norm<kCentered>(p, x, weighted, [=](const auto norm) {
      if (T* d_x = p.out[at]) {
#pragma omp simd
        for (int i = 0; i < n; ++i) {
          d_x[i] = narrow<T>(norm.project(weighted(i), norm.normalized(x[i])));
        }
      }
      if (d_weight) {
#pragma omp simd
        for (int i = 0; i < n; ++i) d_weight[i] += d_y[i] * norm.normalized(x[i]);
      }
    });
    if (d_bias) {
#pragma omp simd
      for (int i = 0; i < n; ++i) d_bias[i] += d_y[i];
    }
  }
}

template <bool kCentered, Pass kPass>
Job handle(const Call& call) {
  return dispatch_float(call.dtype("x"), [&]<class T>() -> Job {
    Norm<T> p = read_norm<T>(call, kPass);
    if constexpr (kPass == Pass::kGradient) {
      constexpr int64_t kMinRows = 16;  // With fewer, the column sums cost as much as the rows.
      const int64_t rows = std::max(kMinRows, kTaskElements / p.width);
      const int64_t parts = split_rows(p, call, ceil_div(p.batch.items, rows));
      const auto run = [=](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) gradient_part<T, kCentered>(p, parts, i);
      };
      return {range_stage(p.batch.groups * parts, ceil_div(p.batch.items, parts) * p.width, run),
              reduce_partials_stage(p.weight_sums), reduce_partials_stage(p.bias_sums)};
    } else {
      return {range_stage(p.batch.size(), p.width, [=](int64_t begin, int64_t end) {
        if constexpr (kPass == Pass::kValue) value_rows<T, kCentered>(p, begin, end);
        if constexpr (kPass == Pass::kTangent) tangent_rows<T, kCentered>(p, begin, end);
      })};
    }
  });
}

const Registration<handle<false, Pass::kValue>> kRmsValue("jaxkern_rms_norm_fwd");
const Registration<handle<false, Pass::kTangent>> kRmsTangent("jaxkern_rms_norm_jvp");
const Registration<handle<false, Pass::kGradient>> kRmsGradient("jaxkern_rms_norm_vjp",
                                                                norm_gradient_workspace);
const Registration<handle<true, Pass::kValue>> kLayerValue("jaxkern_layer_norm_fwd");
const Registration<handle<true, Pass::kTangent>> kLayerTangent("jaxkern_layer_norm_jvp");
const Registration<handle<true, Pass::kGradient>> kLayerGradient("jaxkern_layer_norm_vjp",
                                                                 norm_gradient_workspace);

}  // namespace
}  // namespace jaxkern::norm
