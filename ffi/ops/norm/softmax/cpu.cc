#include "cpu/simd.h"
#include "ops/norm/softmax/read.h"
#include "xla/handler.h"

namespace jaxkern::norm {
namespace {

template <class T>
void softmax_rows(const Softmax<T>& p, int64_t begin, int64_t end) {
  using A = Accum<T>;
  const int n = p.width;
  RowReader<A> xs(n), tangents(n);
  const std::unique_ptr<A[]> buffer(new A[std::is_same_v<T, A> ? 0 : n]);
  for (int64_t row = begin; row < end; ++row) {
    const Position at = p.batch.locate(row);
    const A* x = xs.read(p.x[at]);
    T* out = p.out[at];
    A* const e = std::is_same_v<T, A> ? reinterpret_cast<A*>(out) : buffer.get();
    const A row_max = max_of(x, n);
    const A scale = 1 / sum_over(n, [=](int i) { return e[i] = fast_exp(x[i] - row_max); });
    if (p.tangent) {
      const A* v = tangents.read(p.tangent[at]);
      const A mean = scale * sum_over(n, [=](int i) { return e[i] * v[i]; });
      for_each_lane(n, [=](int i) { out[i] = narrow<T>(e[i] * scale * (v[i] - mean)); });
    } else {
      for_each_lane(n, [=](int i) { out[i] = narrow<T>(e[i] * scale); });
    }
  }
}

template <Pass kPass>
Job handle(const Call& call) {
  return dispatch_float(call.dtype("x"), [&]<class T>() -> Job {
    const Softmax<T> p = read_softmax<T>(call, kPass);
    return {range_stage(p.batch.size(), p.width,
                        [p](int64_t begin, int64_t end) { softmax_rows(p, begin, end); })};
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_softmax_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_softmax_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_softmax_vjp");

}  // namespace
}  // namespace jaxkern::norm
