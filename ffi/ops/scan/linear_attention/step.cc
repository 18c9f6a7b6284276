#include "ops/scan/linear_attention/step.h"

#include "cuda/sizes.h"
#include "ops/scan/linear_attention/read.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

void step(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const Instance kernel = instances["one_step"];
  const LinearAttentionSizes n = read_sizes(call, "value", kMaxRecurrentWidth);
  const int h = kernel.setting("heads"), d = kernel.setting("key_width"),
            v = kernel.setting("value_width");
  dispatch<Float16, BFloat16, float>(call.dtype("key"), [&]<class T>() {
    const OneStep<T> p = {.sizes = n,
                          .scale = float(call.option<double>("scale")),
                          .in = read_inputs<T>(call, n),
                          .out = call.output<T>("out", {1, h, v}),
                          .state = call.output<float>("state", {h, d, v})};
    const bool is_whole =
        p.in.query && p.in.initial && bool(p.in.beta) == kernel.setting("is_delta");
    if (!is_whole || n.steps != 1 || n.heads != h || n.key_width != d || n.value_width != v ||
        n.group_size() != kernel.setting("group") ||
        !are_pack_aligned(p.in.initial.data, p.state.data)) {
      throw std::invalid_argument("the kernel does not suit these operands");
    }
    kernel.launch({n.batch.size() * h * ceil_div(v, 4 * kernel.setting("lanes"))}, p);
  });
}

const Registration<step> kStep("jaxkern_attention_step");

}  // namespace
}  // namespace jaxkern::scan
