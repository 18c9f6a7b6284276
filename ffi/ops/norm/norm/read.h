// From a call to a checked Norm, for both platforms.
#pragma once

#include <algorithm>

#include "ops/norm/norm/problem.h"
#include "xla/call.h"

namespace jaxkern::norm {

template <class T>
Norm<T> read_norm(const Call& call, Pass pass) {
  using A = Accum<T>;
  Norm<T> p{};
  const int n = p.width = call.size("x", -1);
  p.batch = call.batch();
  p.eps = call.option<double>("eps");
  p.inverse_width = 1.0 / n;
  p.x = call.input<T>("x", {n});
  p.weight = call.parameter<T>("weight", {n});
  if (pass == Pass::kValue) {
    p.bias = call.parameter<T>("bias", {n});
    p.out = call.output<T>("y", {n});
  } else if (pass == Pass::kTangent) {
    p.tangent = call.input<T>("d_x", {n}, kOptional);
    p.d_weight = call.parameter<T>("d_weight", {n});
    p.d_bias = call.parameter<T>("d_bias", {n});
    p.out = call.output<T>("d_y", {n});
  } else {
    p.tangent = call.input<T>("d_y", {n});
    p.out = call.output<T>("d_x", {n}, kOptional);
    p.weight_sums = {nullptr, call.parameter_gradient<A>("d_weight", {n}), p.batch.groups, 1, n};
    p.bias_sums = {nullptr, call.parameter_gradient<A>("d_bias", {n}), p.batch.groups, 1, n};
  }
  const auto parameters = {p.weight, p.bias, p.d_weight, p.d_bias};
  p.has_accum_parameters = std::ranges::any_of(parameters, &Parameter<T>::is_accum_type);
  for (const Parameter<T>& parameter : parameters) {
    if (parameter && parameter.is_accum_type != p.has_accum_parameters) {
      throw std::invalid_argument("the parameters differ in dtype");
    }
  }
  return p;
}

// Room for the partial column sums of enough blocks to fill a large card, with a few rows each.
inline int64_t norm_gradient_workspace(const Sizes& sizes) {
  const int64_t n = sizes.at("n"), groups = sizes.at("groups");
  const int64_t blocks = std::clamp<int64_t>((1 << 22) / n, 256, 2048);
  const int64_t parts = std::max<int64_t>(std::min(blocks / groups, sizes.at("items") / 2), 1);
  return (sizes.count("d_weight") + sizes.count("d_bias")) * groups * parts * n;
}

// Cuts each group's rows into `wanted` parts, or as many as the workspace holds sums for.
template <class T>
int64_t split_rows(Norm<T>& p, const Call& call, int64_t wanted) {
  const int64_t part_size = p.batch.groups * p.width;
  const int sums = bool(p.weight_sums) + bool(p.bias_sums);
  if (sums == 0) return wanted;
  const std::span workspace = call.workspace<Accum<T>>(sums * part_size);
  const int64_t parts = std::min<int64_t>(wanted, workspace.size() / (sums * part_size));
  p.weight_sums.count = p.bias_sums.count = parts;
  WorkspaceAllocator<Accum<T>>(call).allocate_parts(p.weight_sums, p.bias_sums);
  return parts;
}

}  // namespace jaxkern::norm
