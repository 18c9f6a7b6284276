// From a call to a checked Reduce, Gather or Dots, for both platforms. Its result tells which.
#pragma once

#include "ops/sparse/scatter/problem.h"
#include "xla/call.h"
#include "xla/handler.h"

namespace jaxkern::sparse {

template <class T>
Entries<T> read_entries(const Call& call, const char* by_segment, const char* by_row) {
  const int n = call.size("ids", -1), k = call.size(by_segment, -2), f = call.size(by_segment, -1);
  const int m = call.has("rows") ? call.size(by_row, -2) : n;
  Entries<T> p = {call.batch(),
                  n,
                  k,
                  m,
                  f,
                  call.input<int32_t>("ids", {n}),
                  call.input<int32_t>("rows", {n}, kOptional),
                  call.input<T>("values", {m, f}, kOptional),
                  call.input<Accum<T>>("weights", {n}, kOptional),
                  {}};
  if (call.has("mask_extrema")) {
    const bool is_reversed = call.option<bool>("is_reversed");
    p.mask = {call.input<T>("mask_inputs", {is_reversed ? k : m, f}),
              call.input<T>("mask_extrema", {is_reversed ? m : k, f}),
              call.input<Accum<T>>("mask_weights", {n}, kOptional), is_reversed};
  }
  return p;
}

inline Reduction read_reduction(const Call& call) {
  const auto name = call.option<std::string_view>("reduction");
  if (name == "sum") return Reduction::kSum;
  if (name == "max") return Reduction::kMax;
  if (name == "min") return Reduction::kMin;
  throw std::invalid_argument("reduction must be sum, max or min");
}

// Calls `body(problem)`.
template <class Body>
auto dispatch_reduce(const Call& call, Body body) {
  const char* const rows_name = call.has("values")         ? "values"
                                : call.has("mask_extrema") ? "mask_inputs"
                                                           : "ids";
  return dispatch<Float16, BFloat16, float, double, int32_t>(call.dtype(rows_name), [&]<class T>() {
    using A = Accum<T>;

    Reduce<T> p = {read_entries<T>(call, "totals", rows_name),
                   read_reduction(call),
                   call.option<bool>("is_sorted"),
                   call.option<bool>("is_deterministic"),
                   {}};
    const bool is_accum_type = call.dtype("totals") == kDType<A>;
    const bool has_identity = p.reduction != Reduction::kSum && !call.option<bool>("empty_is_zero");
    p.totals = {is_accum_type
                    ? static_cast<void*>(call.output<A>("totals", {p.segments, p.width}).data)
                    : call.output<T>("totals", {p.segments, p.width}).data,
                is_accum_type                ? Totals<A>::kAccum
                : std::is_same_v<T, Float16> ? Totals<A>::kFloat16
                                             : Totals<A>::kBFloat16,
                call.input<int32_t>("divisors", {p.segments}, kOptional),
                has_identity ? Extremum<A>{p.reduction == Reduction::kMin}.identity() : 0};
    return body(p);
  });
}

// Calls `body(problem)` with a Gather or a Dots.
template <class Body>
auto dispatch_transposed(const Call& call, Body body) {
  return dispatch_float(call.dtype("cotangents"), [&]<class T>() {
    const Entries<T> p = read_entries<T>(call, "cotangents", "values");
    const Items<const T> cotangents = call.input<T>("cotangents", {p.segments, p.width});
    if (p.mask.is_reversed) throw std::invalid_argument("only totals may have is_reversed");
    if (!p.values) return body(Gather<T>{p, cotangents, call.output<T>("out", {p.count, p.width})});
    return body(Dots<T>{p, cotangents, call.output<Accum<T>>("out", {p.count})});
  });
}

// One handler serves every pass of these ops. Each has its own target, for profiles and errors.
template <auto kHandler>
struct SegmentTargets {
  explicit SegmentTargets(WorkspaceSize workspace = no_workspace) {
    [&]<int... kTag>(std::integer_sequence<int, kTag...>) {
      (Registration<kHandler, kTag>(kNames[kTag], workspace), ...);
    }(std::make_integer_sequence<int, std::size(kNames)>{});
  }

  static constexpr const char* kNames[] = {
      "jaxkern_segment_sum_fwd",     "jaxkern_segment_sum_jvp",  "jaxkern_segment_sum_vjp",
      "jaxkern_segment_mean_fwd",    "jaxkern_segment_mean_jvp", "jaxkern_segment_mean_vjp",
      "jaxkern_segment_max_fwd",     "jaxkern_segment_max_jvp",  "jaxkern_segment_max_vjp",
      "jaxkern_segment_min_fwd",     "jaxkern_segment_min_jvp",  "jaxkern_segment_min_vjp",
      "jaxkern_aggregate_fwd",       "jaxkern_aggregate_jvp",    "jaxkern_aggregate_vjp",
      "jaxkern_nearest_centroid_vjp"};
};

}  // namespace jaxkern::sparse
