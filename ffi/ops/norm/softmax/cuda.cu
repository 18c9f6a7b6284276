#include "cuda/launch.cuh"
#include "ops/norm/softmax/kernels.cuh"
#include "ops/norm/softmax/read.h"
#include "xla/handler.h"

namespace jaxkern::norm {
namespace {

// Half of a thread's registers. The more it holds, the fewer rows need a cluster.
template <Pass kPass>
constexpr int kHeldPacks = kPass == Pass::kValue ? 8 : 4;
constexpr int kMinThreadsPerRow = 4;  // Fewer would not fill the sectors that their loads touch.
constexpr int kShortRowPacks = 512;   // Up to here, more threads with fewer packs are faster.
constexpr int kStatsSize = sizeof(SoftmaxStats<float>) / sizeof(float);

template <Pass kPass>
int64_t count_slices(int64_t width, int64_t pack) {
  return ceil_div(width, kSoftmaxThreads * kHeldPacks<kPass> * pack);
}

template <Pass kPass>
int64_t workspace(const Sizes& sizes) {
  const int64_t slices = count_slices<kPass>(sizes.at("n"), kPackBytes / sizes.at("accum_bytes"));
  return slices == 1 ? 0 : sizes.at("groups") * sizes.at("items") * slices * kStatsSize;
}

// Whether each row starts as far into a pack in all of the arrays.
template <class T>
bool are_aligned_alike(const Softmax<T>& p) {
  const auto is_like_x = [&](const auto& other) {
    const int64_t start = reinterpret_cast<intptr_t>(other.data) / sizeof(T) -
                          reinterpret_cast<intptr_t>(p.x.data) / sizeof(T);
    const int64_t group = p.batch.groups > 1 ? other.group_stride - p.x.group_stride : 0;
    const int64_t item = p.batch.items > 1 ? other.item_stride - p.x.item_stride : 0;
    return !other || (start | group | item) % kPackSize<T> == 0;
  };
  return is_like_x(p.tangent) && is_like_x(p.out);
}

template <class T, bool kHasTangent, class Layout, bool kRagged>
void launch_softmax(const Softmax<T>& p, Slices<Accum<T>> slices, const Call& call,
                    cudaStream_t stream) {
  const auto kernel = softmax_kernel<T, kHasTangent, Layout, kRagged>;
  const int64_t packs = ceil_div(slices.width, Layout::kPack);
  const int64_t minimum =
      std::max<int64_t>(std::min<int64_t>(packs, kMinThreadsPerRow), Layout::kStride);
  const dim3 block = row_block(std::max(ceil_div(packs, Layout::kHeld), minimum), kSoftmaxThreads);
  LaunchConfig grid = {ceil_div(p.batch.size(), block.y) * slices.count, block};
  if (slices.count == 1 ||
      (slices.count <= kMaxClusterSize && cluster_fits(kernel, block, slices.count))) {
    grid.cluster = slices.count;
    if (kHasTangent && slices.count > 1) {
      slices.rows_ahead = resident_clusters(kernel, block, 0, slices.count) / 2;
    }
    return launch(kernel, grid, stream, p, slices);
  }
  slices.stats = reinterpret_cast<SoftmaxStats<Accum<T>>*>(
      call.workspace<Accum<T>>(grid.blocks * kStatsSize).data());
  for (const Phase phase : {Phase::kStatistics, Phase::kNormalize}) {
    slices.phase = phase;
    launch(kernel, grid, stream, p, slices);
  }
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    constexpr int kPack = kPackSize<T>, kWarpWidth = kWarpSize * kHeldPacks<kPass> * kPack;
    const Softmax<T> p = read_softmax<T>(call, kPass);
    const unsigned count = count_slices<kPass>(p.width, kPack);
    const int slice_width = ceil_div(p.width, int64_t{count} * kWarpWidth) * kWarpWidth;
    const auto use = [&]<int kStride, int kHeld = kHeldPacks<kPass>, bool kRagged = false>() {
      launch_softmax<T, kPass != Pass::kValue, RowLayout<kPack, kHeld, kStride>, kRagged>(
          p, {count, std::min(slice_width, p.width), Phase::kBoth}, call, stream);
    };
    if (p.width % kPack == 0 && are_pack_aligned(p.x.data, p.tangent.data, p.out.data)) {
      if (p.width <= kShortRowPacks * kPack) return use.template operator()<1, 4>();
      return use.template operator()<1>();
    }
    if (p.width <= kWarpWidth / 2) return use.template operator()<kMinThreadsPerRow>();
    if (are_aligned_alike(p)) return use.template operator()<1, kHeldPacks<kPass>, true>();
    use.template operator()<kWarpSize>();
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_softmax_fwd", workspace<Pass::kValue>);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_softmax_jvp",
                                                    workspace<Pass::kTangent>);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_softmax_vjp",
                                                      workspace<Pass::kGradient>);

}  // namespace
}  // namespace jaxkern::norm
