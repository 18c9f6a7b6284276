#include "cuda/launch.cuh"
#include "ops/sampling/sample/kernels.cuh"
#include "ops/sampling/sample/read.h"
#include "xla/handler.h"

namespace jaxkern::sampling {
namespace {

void handle(const Call& call, cudaStream_t stream) {
  dispatch_sample(call, [&]<class T>(const Sample<T>& p) {
    const dim3 block(std::bit_ceil<unsigned>(std::clamp(p.width, kWarpSize, kTokenGroups)));
    launch(p.log_prob ? sample_kernel<T, true> : sample_kernel<T, false>, {p.batch.size(), block},
           stream, p);
  });
}

const Registration<handle> kValue("jaxkern_sample_fwd");

}  // namespace
}  // namespace jaxkern::sampling
