// From a call to a checked Convolution, for both platforms.
#pragma once

#include <algorithm>

#include "ops/scan/causal_conv1d/problem.h"
#include "xla/call.h"

namespace jaxkern::scan {

template <class T>
Convolution<T> read_convolution(const Call& call, Pass pass) {
  using A = Accum<T>;
  Convolution<T> p{};
  const int t = p.steps = call.size("x", -2), c = p.channels = call.size("x", -1);
  const int k = p.taps = call.size("weight", -2);
  p.batch = call.batch();
  p.silu = call.option<bool>("silu");
  p.x = call.input<T>("x", {t, c});
  p.initial = call.input<T>("initial", {k - 1, c}, kOptional);
  p.max_lag = call.input<int32_t>("max_lag", {t}, kOptional);
  p.weight = call.parameter<T>("weight", {k, c}, kRequired);
  p.bias = call.parameter<T>("bias", {c});
  if (pass == Pass::kValue) {
    p.out = call.output<T>("y", {t, c});
  } else if (pass == Pass::kTangent) {
    p.tangent_in = call.input<T>("d_x", {t, c}, kOptional);
    p.tangent = {call.input<T>("d_initial", {k - 1, c}, kOptional),
                 call.parameter<T>("d_weight", {k, c}), call.parameter<T>("d_bias", {c})};
    p.out = call.output<T>("d_y", {t, c});
  } else {
    p.tangent_in = call.input<T>("d_y", {t, c});
    p.out = call.output<T>("d_x", {t, c}, kOptional);
    p.gradient = {call.output<T>("d_initial", {k - 1, c}, kOptional),
                  {nullptr, call.parameter_gradient<A>("d_weight", {k, c}), p.batch.groups, 0,
                   int64_t{k} * c},
                  {nullptr, call.parameter_gradient<A>("d_bias", {c}), p.batch.groups, 0, c}};
  }
  return p;
}

// How many chunks a sequence is cut into for the gradient, each with parameter sums of its own:
// enough to fill a large card twice, or once if so many would have costly sums and overlaps.
inline int64_t gradient_chunks(int64_t items, int64_t steps, int64_t channels) {
  constexpr int64_t kCardChannels = 1 << 18, kLongSteps = 96, kMinSteps = 16;
  const int64_t waves = items * channels * steps >= 2 * kCardChannels * kLongSteps ? 2 : 1;
  return std::clamp<int64_t>(waves * kCardChannels / (items * channels), 1,
                             ceil_div(steps, kMinSteps));
}

inline int64_t convolution_gradient_workspace(const Sizes& sizes) {
  const int64_t items = sizes.at("groups") * sizes.at("items"), c = sizes.at("c");
  const int64_t rows = sizes.count("d_weight") * sizes.at("k") + sizes.count("d_bias");
  return items * gradient_chunks(items, sizes.at("t"), c) * rows * c;
}

// Places the parameter sums in the workspace, and returns the number of chunks.
template <class T>
int split_for_gradient(Convolution<T>& p, const Call& call) {
  const int chunks = gradient_chunks(p.batch.size(), p.steps, p.channels);
  p.gradient.weight.count = p.gradient.bias.count = p.batch.items * chunks;
  WorkspaceAllocator<Accum<T>>(call).allocate_parts(p.gradient.weight, p.gradient.bias);
  return chunks;
}

}  // namespace jaxkern::scan
