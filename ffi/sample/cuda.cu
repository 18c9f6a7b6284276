#include "sample/kernels.cuh"
#include "sample/read.h"
#include "support/handler.h"
#include "support/launch.cuh"

namespace jaxkern {
namespace {

void handle(const Call& call, cudaStream_t stream) {
  dispatch_sample(call, [&]<class T>(const Sample<T>& p) {
    const dim3 block(std::bit_ceil<unsigned>(std::clamp(p.width, kWarp, kTokenGroups)));
    launch(sample_kernel<T>, {p.batch.size(), block}, stream, p);
  });
}

const Registration<handle> kValue("jaxkern_sample_fwd");

}  // namespace
}  // namespace jaxkern
