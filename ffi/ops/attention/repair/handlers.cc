// Repairs cuDNN's results in place. They alias the operands that hold them.

#include "ops/attention/repair/launch.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

template <bool kIsGradient>
int64_t workspace(const Sizes& sizes) {
  Scratch scratch;
  RepairMemory(scratch, Extent::of(sizes), kIsGradient);
  return scratch.words();
}

template <bool kIsGradient>
void repair_cudnn(const Call& call, Stream stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T, T> p = read_attention<T, T>(call);
    kIsGradient ? read_gradients(call, p) : read_value_results(call, p);
    Scratch scratch(call);
    RepairMemory(scratch, Extent::of(p), kIsGradient).give_to(p);
    const Instances instances(call, stream);
    repair(instances, p, kIsGradient ? Pass::kQueryGradient : Pass::kValue);
    if (p.d_key) repair(instances, p, Pass::kKeyValueGradient);
  });
}

const Registration<repair_cudnn<false>> kValue("jaxkern_cudnn_repair_fwd", workspace<false>);
const Registration<repair_cudnn<true>> kGradient("jaxkern_cudnn_repair_vjp", workspace<true>);

}  // namespace
}  // namespace jaxkern::attention
