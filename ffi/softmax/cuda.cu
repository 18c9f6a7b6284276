#include "softmax/kernels.cuh"
#include "softmax/read.h"
#include "support/handler.h"
#include "support/launch.cuh"

namespace jaxkern {
namespace {

// Half of a thread's registers. The more it holds, the fewer rows need a cluster.
template <Pass kPass>
constexpr int kHeldPacks = kPass == Pass::kValue ? 8 : 4;
constexpr int kNarrowTeam = 4;  // The smallest whose loads still fill the sectors that they touch.
constexpr int kShortRowPacks = 512;  // Up to here, more threads with fewer packs are faster.
constexpr int kMassSize = sizeof(Mass<float>) / sizeof(float);

template <Pass kPass>
int64_t count_slices(int64_t width, int64_t pack) {
  return ceil_div(width, kSoftmaxThreads * kHeldPacks<kPass> * pack);
}

template <Pass kPass>
int64_t workspace(const Sizes& sizes) {
  const int64_t slices = count_slices<kPass>(sizes.at("n"), kPackBytes / sizes.at("wide_bytes"));
  return slices == 1 ? 0 : sizes.at("groups") * sizes.at("items") * slices * kMassSize;
}

template <class T, bool kDirected, class Share>
void launch_softmax(const Softmax<T>& p, Slices<Wide<T>> slices, const Call& call,
                    cudaStream_t stream) {
  const auto kernel = softmax_kernel<T, kDirected, Share>;
  const int64_t packs = ceil_div(slices.width, Share::kPack);
  const int64_t least = std::max<int64_t>(std::min<int64_t>(packs, kNarrowTeam), Share::kSpread);
  const dim3 block = team_block(std::max(ceil_div(packs, Share::kHeld), least), kSoftmaxThreads);
  Grid grid = {ceil_div(p.batch.size(), block.y) * slices.count, block};
  if (slices.count == 1 || (slices.count <= kLargestCluster && has_clusters(kernel))) {
    grid.cluster = slices.count;
    return launch(kernel, grid, stream, p, slices);
  }
  slices.masses =
      reinterpret_cast<Mass<Wide<T>>*>(call.workspace<Wide<T>>(grid.blocks * kMassSize).data());
  for (const Phase phase : {Phase::kMeasure, Phase::kFinish}) {
    slices.phase = phase;
    launch(kernel, grid, stream, p, slices);
  }
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    constexpr int kPack = kPackSize<T>, kWarpWidth = kWarp * kHeldPacks<kPass> * kPack;
    const Softmax<T> p = read_softmax<T>(call, kPass);
    const unsigned count = count_slices<kPass>(p.width, kPack);
    const int even = ceil_div(p.width, int64_t{count} * kWarpWidth) * kWarpWidth;
    const auto use = [&]<int kSpread, int kHeld = kHeldPacks<kPass>>() {
      launch_softmax<T, kPass != Pass::kValue, Share<kPack, kHeld, kSpread>>(
          p, {count, std::min(even, p.width), Phase::kBoth}, call, stream);
    };
    if (p.width % kPack == 0 && are_pack_aligned(p.x.data, p.direction.data, p.out.data)) {
      if (p.width <= kShortRowPacks * kPack) return use.template operator()<1, 4>();
      return use.template operator()<1>();
    }
    if (p.width <= kWarpWidth / 2) return use.template operator()<kNarrowTeam>();
    use.template operator()<kWarp>();
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_softmax_fwd", workspace<Pass::kValue>);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_softmax_jvp",
                                                    workspace<Pass::kTangent>);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_softmax_vjp",
                                                      workspace<Pass::kGradient>);

}  // namespace
}  // namespace jaxkern
