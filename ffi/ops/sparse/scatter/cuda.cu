#include "ops/sparse/scatter/launch.cuh"
#include "ops/sparse/scatter/transposed.cuh"

namespace jaxkern::sparse {
namespace {

template <class T>
void launch_transposed(const Gather<T>& p, cudaStream_t stream) {
  const auto run = [&]<class Lane>() {
    const int subwarps = kWarpSize / Tiling::of<Lane>(p.count, p.width, 1).lanes;
    const Tiling tiling = Tiling::of<Lane>(p.count, p.width, subwarps * kGatherRows<Lane>);
    launch(p.mask ? segment_gather_kernel<T, Lane, true> : segment_gather_kernel<T, Lane, false>,
           warps(tiling.workers(p.batch)), stream, p, tiling);
  };
  dispatch_columns(p, run, p.cotangents.data, p.out.data);
}

template <class T>
void launch_transposed(const Dots<T>& p, cudaStream_t stream) {
  const auto run = [&]<class Lane>() {
    const int subwarps = kWarpSize / Tiling::of<Lane>(p.count, p.width, 1).lanes;
    const Tiling tiling = Tiling::of<Lane>(p.count, p.width, subwarps);
    launch(segment_dots_kernel<T, Lane>, warps(p.batch.size() * tiling.spans), stream, p, tiling);
  };
  dispatch_columns(p, run, p.cotangents.data);
}

void handle(const Call& call, cudaStream_t stream) {
  if (call.has("cotangents")) {
    return dispatch_transposed(call, [&](const auto& p) { launch_transposed(p, stream); });
  }
  if (call.option<bool>("is_sorted")) return reduce_sorted(call, stream);
  reduce_unsorted(call, stream);
}

int64_t workspace(const Sizes& sizes) {
  return sizes.at("is_sorted") ? sorted_workspace(sizes) : unsorted_workspace(sizes);
}

const SegmentTargets<handle> kTargets(workspace);

}  // namespace
}  // namespace jaxkern::sparse
