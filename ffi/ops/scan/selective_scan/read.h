// From a call to a checked SelectiveScan, for both platforms.
#pragma once

#include "ops/scan/selective_scan/problem.h"
#include "xla/call.h"

namespace jaxkern::scan {

template <class T>
SelectiveScan<T> read_selective_scan(const Call& call, Pass pass) {
  SelectiveScan<T> p{};
  const int t = p.steps = call.size("x", -2), d = p.channels = call.size("x", -1);
  const int n = p.states = call.size("A", -1), k = p.tiles = ceil_div(t, kTileSteps);
  p.batch = call.batch();
  const auto read_inputs = [&](const std::string& prefix, Presence need) {
    return ScanInputs<T>{call.input<T>(prefix + "x", {t, d}, need),
                         call.input<T>(prefix + "dt", {t, d}, need),
                         call.parameter<T>(prefix + "A", {d, n}, need),
                         call.input<T>(prefix + "B", {t, n}, need),
                         call.input<T>(prefix + "C", {t, n}, need),
                         call.input<float>(prefix + "initial", {d, n}, kOptional)};
  };
  p.in = read_inputs("", kRequired);
  p.segment_ids = call.input<int32_t>("segment_ids", {t}, kOptional);
  if (pass == Pass::kValue) {
    p.y = call.output<T>("y", {t, d});
    p.state = call.output<float>("state", {d, n});
    p.save = call.output<float>("checkpoints", {k, n, d}, kOptional);
    return p;
  }
  p.saved = call.input<float>("checkpoints", {k, n, d});
  if (pass == Pass::kTangent) {
    p.tangent = read_inputs("d_", kOptional);
    p.y = call.output<T>("d_y", {t, d}, kOptional);
    p.state = call.output<float>("d_state", {d, n}, kOptional);
    return p;
  }
  p.cotangent = {call.input<T>("d_y", {t, d}, kOptional),
                 call.input<float>("d_state", {d, n}, kOptional)};
  const auto over_channels = [&](std::string_view name) {
    return PartialSums<float>{nullptr, call.output<float>(name, {t, n}, kOptional).data,
                              p.batch.size(), 0, int64_t{t} * n};
  };
  p.gradient = {
      call.output<T>("d_x", {t, d}, kOptional),
      call.output<T>("d_dt", {t, d}, kOptional),
      {nullptr, call.parameter_gradient<float>("d_A", {d, n}), p.batch.groups, 0, int64_t{d} * n},
      over_channels("d_B"),
      over_channels("d_C"),
      call.output<float>("d_initial", {d, n}, kOptional)};
  return p;
}

// Calls `body(problem)`.
template <class Body>
auto dispatch_selective_scan(const Call& call, Pass pass, Body body) {
  return dispatch<Float16, BFloat16, float>(
      call.dtype("x"), [&]<class T>() { return body(read_selective_scan<T>(call, pass)); });
}

}  // namespace jaxkern::scan
