#include <bit>

#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/scan/linear_scan/kernels.cuh"
#include "ops/scan/linear_scan/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

// How a problem is cut into tiles, and what that needs of the workspace.
struct Plan {
  dim3 block;
  int64_t tiles, nodes;

  Plan(int64_t steps, int64_t channels, int run) {
    // A tile is up to a warp of channels wide, or wider if sequences are too short to fill it.
    const int64_t for_channels = std::min<int64_t>(std::bit_ceil<uint64_t>(channels), kWarpSize);
    const int64_t for_steps = kScanThreads / std::bit_ceil<uint64_t>(ceil_div(steps, run));
    const unsigned width = std::max(for_channels, for_steps);
    block = dim3(width, kScanThreads / width);
    tiles = ceil_div(steps, block.y * run);
    nodes = tiles > 1 ? nodes_below(kScanWarps + 1, tiles) : 0;
  }

  int64_t workspace(int64_t sequences, bool sums_decay) const {
    return (2 * nodes + (sums_decay ? tiles : 0)) * sequences;
  }
};

int64_t workspace(const Sizes& sizes) {
  const int run = sizes.at("accum_bytes") == 4 ? kStepsPerThread<float> : kStepsPerThread<double>;
  return Plan(sizes.at("t"), sizes.at("c"), run)
      .workspace(sizes.at("groups") * sizes.at("items") * sizes.at("c"), sizes.count("d_decay"));
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_linear_scan(call, kPass, [&]<class T>(const LinearScan<T>& p) {
    using A = Accum<T>;
    const Plan plan(p.steps, p.channels, kStepsPerThread<A>);
    const int64_t sequences = p.batch.size() * p.channels;
    const int64_t strips = ceil_div(sequences, plan.block.x);
    A* const scratch = call.workspace<A>(plan.workspace(sequences, bool(p.gradient.decay))).data();
    const Tiling<A> tiling = {sequences, static_cast<int>(plan.tiles),
                              static_cast<unsigned>(strips), reinterpret_cast<Affine<A>*>(scratch),
                              scratch + 2 * plan.nodes * sequences};
    if (plan.nodes > 0) {
      check_cuda(
          cudaMemsetAsync(scratch, 0xff, plan.nodes * sequences * sizeof(Affine<A>), stream));
    }
    launch(plan.block.x == kWarpSize ? linear_scan_kernel<T, kPass, kWarpSize>
                                     : linear_scan_kernel<T, kPass, 0>,
           {strips * plan.tiles, plan.block}, stream, p, tiling);
    reduce_partials<A>(stream, {tiling.decay_parts, p.gradient.decay.data, p.batch.size(),
                                plan.tiles, p.channels});
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_linear_scan_fwd", workspace);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_linear_scan_jvp", workspace);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_linear_scan_vjp", workspace);

}  // namespace
}  // namespace jaxkern::scan
