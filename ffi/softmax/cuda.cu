#include "softmax/kernels.cuh"
#include "softmax/read.h"
#include "support/handler.h"
#include "support/launch.cuh"

namespace jaxkern {
namespace {

constexpr int kHeldPacks = 4;   // A derivative keeps 64 values of them in registers.
constexpr int kNarrowTeam = 4;  // The smallest whose loads still fill the sectors that they touch.
constexpr int kMassSize = sizeof(Mass<float>) / sizeof(float);

// Smaller blocks overlap more loads with reductions, as long as a cluster of them holds the row.
int64_t count_slices(int64_t width, int64_t pack) {
  const int64_t threads = ceil_div(width, kHeldPacks * pack);
  if (threads <= kSoftmaxThreads) return 1;
  const int64_t of_half_blocks = ceil_div(threads, kSoftmaxThreads / 2);
  return of_half_blocks <= kLargestCluster ? of_half_blocks : ceil_div(threads, kSoftmaxThreads);
}

int64_t workspace(const Sizes& sizes) {
  const int64_t widest = count_slices(sizes.at("n"), kPackBytes / sizes.at("wide_bytes"));
  if (widest == 1) return 0;
  const int64_t slices = std::max<int64_t>(widest, kLargestCluster);
  return sizes.at("groups") * sizes.at("items") * slices * kMassSize;
}

template <class T, bool kDirected, class Share>
void launch_softmax(const Softmax<T>& p, Slices<Wide<T>> slices, const Call& call,
                    cudaStream_t stream) {
  const auto kernel = softmax_kernel<T, kDirected, Share>;
  const int64_t packs = ceil_div(slices.width, Share::kPack);
  const int64_t least = std::max<int64_t>(std::min<int64_t>(packs, kNarrowTeam), Share::kSpread);
  const dim3 block = team_block(std::max(ceil_div(packs, kHeldPacks), least), kSoftmaxThreads);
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
    constexpr int kPack = kPackSize<T>, kWarpWidth = kWarp * kHeldPacks * kPack;
    const Softmax<T> p = read_softmax<T>(call, kPass);
    const unsigned count = count_slices(p.width, kPack);
    const int even = ceil_div(p.width, int64_t{count} * kWarpWidth) * kWarpWidth;
    const auto use = [&]<int kSpread>() {
      launch_softmax<T, kPass != Pass::kValue, Share<kPack, kHeldPacks, kSpread>>(
          p, {count, std::min(even, p.width), Phase::kBoth}, call, stream);
    };
    if (p.width % kPack == 0 && are_pack_aligned(p.x.data, p.direction.data, p.out.data)) {
      return use.template operator()<1>();
    }
    if (p.width <= kWarpWidth / 2) return use.template operator()<kNarrowTeam>();
    use.template operator()<kWarp>();
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_softmax_fwd", workspace);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_softmax_jvp", workspace);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_softmax_vjp", workspace);

}  // namespace
}  // namespace jaxkern
