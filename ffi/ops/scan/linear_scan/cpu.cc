// A task runs a strip of channels through all the steps. Its state is double, which costs nothing
// beside the memory traffic and keeps a million steps as accurate as a tree of floats would.

#include "cpu/simd.h"
#include "ops/scan/linear_scan/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

template <class T>
using State = std::conditional_t<std::is_same_v<T, Complex<float>>, Complex<double>, double>;

// A strip's rows of a per-step array or, if that is absent, of a constant one or zeros.
template <class T>
class StripRows {
  using A = Accum<T>;

 public:
  StripRows(Position at, int first, int count, Items<const T> varying, Items<const A> constant = {})
      : varying_(varying ? varying[at] + first : nullptr),
        constant_(constant ? constant[at] + first : nullptr),
        reader_(count) {}

  const A* operator()(int64_t offset) {
    return varying_ ? reader_.read(varying_ + offset) : reader_.read(constant_);
  }

 private:
  const T* varying_;
  const A* constant_;
  RowReader<A> reader_;
};

template <class T, Pass kPass>
void scan_forward(const LinearScan<T>& p, Position at, int first, int count) {
  using A = Accum<T>;
  using S = State<T>;
  StripRows<T> a_at(at, first, count, p.a, p.decay), source_at(at, first, count, p.source);
  StripRows<T> d_a_at(at, first, count, p.tangent.a, p.tangent.decay), h_at(at, first, count, p.h);
  StripRows<T> initial(at, first, count, {}, p.initial);
  StripRows<T> start(at, first, count, {}, kPass == Pass::kValue ? p.initial : p.tangent.initial);
  std::vector<S> states(count);
  S* const state = states.data();
  std::copy_n(start(0), count, state);

  for (int t = 0; t < p.steps; ++t) {
    const A *a = a_at(p.offset(t)), *source = source_at(p.offset(t));
    T* const out = p.out[at] + p.offset(t) + first;
    if (kPass == Pass::kTangent && (p.tangent.a || p.tangent.decay)) {
      const A *d_a = d_a_at(p.offset(t)), *h = t ? h_at(p.offset(t - 1)) : initial(0);
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        out[i] = narrow<T>(state[i] = weighted(S(a[i]), state[i]) +
                                      S(d_a[i] * state_before(a[i], h[i]) + source[i]));
      }
    } else {
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        out[i] = narrow<T>(state[i] = weighted(S(a[i]), state[i]) + S(source[i]));
      }
    }
  }
}

template <class T>
void scan_backward(const LinearScan<T>& p, Position at, int first, int count) {
  using A = Accum<T>;
  using S = State<T>;
  StripRows<T> a_at(at, first, count, p.a, p.decay), d_h_at(at, first, count, p.source);
  StripRows<T> h_at(at, first, count, p.h), initial(at, first, count, {}, p.initial);
  std::vector<S> states(2 * count, S(0));
  S *const state = states.data(), *const d_decay = state + count;

  for (int t = p.steps - 1; t >= 0; --t) {
    const int64_t offset = p.offset(t);
    const A *a = a_at(offset), *d_h = d_h_at(offset), *h = t ? h_at(p.offset(t - 1)) : initial(0);
    for_each_lane(count, [=](int i) { state[i] += S(d_h[i]); });
    if (p.out) {
      T* const d_b = p.out[at] + offset + first;
      for_each_lane(count, [=](int i) { d_b[i] = narrow<T>(state[i]); });
    }
    if (p.gradient.a) {
      T* const d_a = p.gradient.a[at] + offset + first;
      for_each_lane(count, [=](int i) {
        d_a[i] = narrow<T>(weighted(state[i], S(state_before(a[i], h[i]))));
      });
    }
    if (p.gradient.decay)
      for_each_lane(count,
                    [=](int i) { d_decay[i] += weighted(state[i], S(state_before(a[i], h[i]))); });
    for_each_lane(count, [=](int i) { state[i] = weighted(S(a[i]), state[i]); });
  }
  if (p.gradient.decay) std::copy_n(d_decay, count, p.gradient.decay[at] + first);
  if (p.gradient.initial) std::copy_n(state, count, p.gradient.initial[at] + first);
}

template <Pass kPass>
Job handle(const Call& call) {
  return dispatch_linear_scan(call, kPass, []<class T>(const LinearScan<T>& p) -> Job {
    return {strip_stage(p.batch, p.channels, p.steps, [p](Position at, int first, int count) {
      if constexpr (kPass == Pass::kGradient) {
        scan_backward(p, at, first, count);
      } else {
        scan_forward<T, kPass>(p, at, first, count);
      }
    })};
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_linear_scan_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_linear_scan_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_linear_scan_vjp");

}  // namespace
}  // namespace jaxkern::scan
