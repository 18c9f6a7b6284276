// RMS norm with the elementwise step that XLA cannot fuse into a custom call. With n(u) the
// normalised row and s = silu(other):
//
//   kAdd        total = x + other,  y = n(total) * weight
//   kGateAfter  y = n(x) * weight * s
//   kGateFirst  y = n(x * s) * weight
//
// The layout is that of kernels.cuh, for aligned rows of whole packs. The gradient of kAdd is given
// `total` as x, and its cotangent as `other`.
#pragma once

#include "ops/norm/norm/kernels.cuh"

namespace jaxkern::norm {

enum class NormFusion { kAdd, kGateAfter, kGateFirst };

template <class T>
using FusedNormLayout = RowLayout<kPackSize<T>, kFusedNormPacks, 1, true>;

template <class T>
struct FusedNorm {
  Norm<T> norm;
  Items<const T> other;
  Items<T> second_out;  // total, or the gate's gradient
};

template <NormFusion kFusion, class T, class Row>
__device__ auto norm_input(const Row& x, const Row& other, int slot, int column) {
  auto u = x(slot, column);
  const auto second = other(slot, column);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    if (kFusion == NormFusion::kAdd) u[i] += second[i];
    if (kFusion == NormFusion::kGateFirst) u[i] *= second[i] * sigmoid(second[i]);
  }
  return kFusion == NormFusion::kAdd ? Pack<T, kPackSize<T>>::from_values(u).values() : u;
}

template <class T, NormFusion kFusion>
__global__ void __launch_bounds__(kNormDerivativeThreads)
    fused_norm_value_kernel(const FusedNorm<T> fused) {
  using Layout = FusedNormLayout<T>;
  const Norm<T>& p = fused.norm;
  const Layout layout = {row_index() < p.batch.size() ? p.width : 0};
  const Position at = p.batch.locate(row_index());
  const RowFragment<T, Layout> x(p.x[at], layout), other(fused.other[at], layout);
  T *const out = keep_in_register(p.out[at]), *const total = keep_in_register(fused.second_out[at]);
  const auto input = [&](int slot, int column) {
    return norm_input<kFusion, T>(x, other, slot, column);
  };
  const auto norm = row_statistics<false>(p, input, layout);

  with_parameter_type(p, [&]<class Stored>() {
    const Stored* weight = p.weight.template of_group<Stored>(at.group);
    layout.for_each([&](int slot, int column) {
      auto y = input(slot, column);
      if (kFusion == NormFusion::kAdd) layout.write(total, column, y);
      const auto gate = other(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) {
        y[i] = norm.normalized(y[i]);
        if (kFusion == NormFusion::kGateAfter) y[i] *= gate[i] * sigmoid(gate[i]);
      }
      layout.for_elements(weight, column, [&](int i, float w) { y[i] *= w; });
      layout.write(out, column, y);
    });
  });
}

// `parts` blocks divide each group's rows among them.
template <class T, NormFusion kFusion>
__global__ void __launch_bounds__(kNormDerivativeThreads)
    fused_norm_gradient_kernel(const __grid_constant__ FusedNorm<T> fused, int parts) {
  using enum NormFusion;
  using Layout = FusedNormLayout<T>;
  const Norm<T>& p = fused.norm;
  const Position first = {blockIdx.x / parts, 0};
  const Weights<T, Layout> weights(p, first.group);
  const T *const xs = p.x[first], *const others = fused.other[first],
                 *const d_ys = p.tangent[first];
  T *const d_xs = p.out[first], *const d_gates = fused.second_out[first];
  ColumnSums<float, Layout> d_weight(p.weight_sums);

  // In elements from the start of the group.
  const int64_t end = p.batch.items * p.width, step = int64_t{parts} * blockDim.y * p.width;
  for (int64_t start = int64_t{blockIdx.x % parts} * blockDim.y * p.width; start < end;
       start += step) {
    const int64_t row = start + threadIdx.y * p.width;
    const Layout layout = {row < end ? p.width : 0};
    const RowFragment<T, Layout> x(xs + row, layout), d_y(d_ys + row, layout);
    const RowFragment<T, Layout> other(others ? others + row : nullptr, layout, true);
    if (row + step < end) {
      prefetch_row(xs + row + step, p.width);
      prefetch_row(d_ys + row + step, p.width);
      if (others) prefetch_row(others + row + step, p.width);
    }
    const auto input = [&](int slot, int column) {
      return kFusion == kAdd ? x(slot, column) : norm_input<kFusion, T>(x, other, slot, column);
    };
    // The cotangent of n * weight.
    const auto d_scaled = [&](int slot, int column) {
      return norm_input<kFusion == kGateAfter ? kGateFirst : kGateAfter, T>(d_y, other, slot,
                                                                            column);
    };
    const auto norm = row_statistics<false>(p, input, layout, [&](int slot, int column) {
      auto v = d_scaled(slot, column);
      const auto weight = weights(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) v[i] *= weight[i];
      return v;
    });

    layout.for_each([&](int slot, int column) {
      auto normalized = input(slot, column), v = d_scaled(slot, column);
      for (float& value : normalized.at) value = norm.normalized(value);
      d_weight.add(slot, column, [&](int i) { return v[i] * normalized[i]; });
      const auto weight = weights(slot, column), second = other(slot, column);
      auto d_gate = kFusion == kGateAfter ? d_y(slot, column) : x(slot, column);
#pragma unroll
      for (int i = 0; i < Layout::kPack; ++i) {
        v[i] = norm.project(v[i] * weight[i], normalized[i]);
        const float s = sigmoid(second[i]), silu = second[i] * s;
        d_gate[i] *=
            (s + silu * (1 - s)) * (kFusion == kGateAfter ? normalized[i] * weight[i] : v[i]);
        if (kFusion == kAdd) v[i] += second[i];
        if (kFusion == kGateFirst) v[i] *= silu;
      }
      if (d_xs) layout.write(d_xs + row, column, v);
      if (kFusion != kAdd && d_gates) layout.write(d_gates + row, column, d_gate);
    });
  }
  d_weight.finish();
}

}  // namespace jaxkern::norm
