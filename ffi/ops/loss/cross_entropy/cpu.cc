#include "cpu/simd.h"
#include "ops/loss/cross_entropy/read.h"
#include "xla/handler.h"

namespace jaxkern::loss {
namespace {

template <bool kCapped, class T>
void value_rows(const CrossEntropy<T>& p, int64_t begin, int64_t end) {
  using A = Accum<T>;
  const int n = p.width;
  RowReader<A> reader(n);
  std::vector<A> capped(kCapped ? n : 0);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    const int32_t label = *p.labels[at];
    if (!p.is_class(label)) {
      p.finish(at, label, 0, 0, 1, 0);
      continue;
    }
    const A* z = reader.read(p.logits[at]);
    if constexpr (kCapped) {
#pragma omp simd
      for (int i = 0; i < n; ++i) capped[i] = p.template capped<true>(z[i]);
      z = capped.data();
    }
    const A row_max = max_of(z, n), pivot = p.pivot(z[label]);
    const A sum = sum_over(n, [=](int i) { return fast_exp(z[i] - row_max); });
    const A shifted_sum = p.smoothing > 0 ? sum_over(n, [=](int i) { return z[i] - pivot; }) : 0;
    p.finish(at, label, z[label], row_max, sum, shifted_sum);
  }
}

template <bool kCapped, class T>
void tangent_rows(const CrossEntropy<T>& p, int64_t begin, int64_t end) {
  using A = Accum<T>;
  RowReader<A> logits(p.width), tangents(p.width);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    if (const int32_t label = *p.labels[at]; !p.is_class(label)) {
      *p.loss[at] = p.invalid_result(label);
      continue;
    }
    const A *z = logits.read(p.logits[at]), *d_z = tangents.read(p.tangent[at]);
    const LossGradient<T, kCapped> gradient_of(p, at, 1);
    *p.loss[at] = sum_over(p.width, [=](int i) { return gradient_of(i, z[i]) * d_z[i]; });
  }
}

template <bool kCapped, class T>
void gradient_rows(const CrossEntropy<T>& p, int64_t begin, int64_t end) {
  const int n = p.width;
  RowReader<Accum<T>> logits(n);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    T* gradient = p.gradient[at];
    if (const int32_t label = *p.labels[at]; !p.is_class(label)) {
      std::fill_n(gradient, n, narrow<T>(p.invalid_result(label)));
      continue;
    }
    const Accum<T>* z = logits.read(p.logits[at]);  // It may be `gradient`.
    const LossGradient<T, kCapped> gradient_of(p, at, *p.cotangent[at]);
#pragma omp simd
    for (int i = 0; i < n; ++i) gradient[i] = narrow<T>(gradient_of(i, z[i]));
  }
}

// One pass over a range of rows. Both handlers share its code.
template <Pass kPass, bool kCapped, class T>
auto pass_over_rows(const CrossEntropy<T>& p) {
  return vectorized<int64_t, int64_t>([p](int64_t begin, int64_t end) {
    if constexpr (kPass == Pass::kValue) value_rows<kCapped>(p, begin, end);
    if constexpr (kPass == Pass::kTangent) tangent_rows<kCapped>(p, begin, end);
    if constexpr (kPass == Pass::kGradient) gradient_rows<kCapped>(p, begin, end);
  });
}

template <Pass kPass>
Job handle(const Call& call) {
  return dispatch_cross_entropy(call, kPass, []<bool kCapped>(const auto& p) -> Job {
    return {range_stage(p.batch.size(), p.width, pass_over_rows<kPass, kCapped>(p))};
  });
}

// Takes each row through both steps while it is in the cache.
template <Pass kPass>
Job handle_chunk(const Call& call) {
  return dispatch_chunk(call, kPass, []<bool kCapped>(const auto& value, const auto& p) -> Job {
    const auto first = pass_over_rows<Pass::kValue, kCapped>(value);
    const auto second = pass_over_rows<kPass, kCapped>(p);
    return {range_stage(p.batch.size(), p.width, [=](int64_t begin, int64_t end) {
      first(begin, end);
      if constexpr (kPass != Pass::kValue) second(begin, end);
    })};
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_cross_entropy_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_cross_entropy_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_cross_entropy_vjp");
const Registration<handle_chunk<Pass::kValue>> kChunkValue("jaxkern_linear_cross_entropy_fwd");
const Registration<handle_chunk<Pass::kTangent>> kChunkTangent("jaxkern_linear_cross_entropy_jvp");
const Registration<handle_chunk<Pass::kGradient>> kChunkGradient(
    "jaxkern_linear_cross_entropy_vjp");

}  // namespace
}  // namespace jaxkern::loss
