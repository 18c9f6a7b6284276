#include "cuda/launch.cuh"
#include "ops/cluster/nearest_centroid/narrow.cuh"
#include "ops/cluster/nearest_centroid/read.h"
#include "xla/handler.h"

namespace jaxkern::cluster {
namespace {

template <class T, int kWidth>
void launch_narrow(const NearestNarrow<T, kWidth>& p, cudaStream_t stream) {
  constexpr int kFewerColumns = kWidth * 3 / 4;
  const int64_t blocks = ceil_div(p.points, kNarrowThreads * kNarrowPoints<kWidth>);
  launch(p.width <= kFewerColumns ? nearest_narrow_kernel<T, kWidth, kFewerColumns>
                                  : nearest_narrow_kernel<T, kWidth, kWidth>,
         {p.batch.size() * blocks, kNarrowThreads}, stream, p, blocks);
}

void handle(const Call& call, cudaStream_t stream) {
  dispatch_narrow(call, [&](const auto& p) { launch_narrow(p, stream); });
}

const Registration<handle> kValue("jaxkern_nearest_centroid_fwd");

}  // namespace
}  // namespace jaxkern::cluster
