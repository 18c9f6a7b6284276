#include "segments/launch.cuh"
#include "segments/transposed.cuh"

namespace jaxkern {
namespace {

template <class T>
void launch_transposed(const Spread<T>& p, cudaStream_t stream) {
  const auto run = [&]<class Lane>() {
    const int teams = kWarp / Tiling::of<Lane>(p.count, p.width, 1).lanes;
    const Tiling tiling = Tiling::of<Lane>(p.count, p.width, teams * kSpreadRows<Lane>);
    launch(p.contest ? segment_spread_kernel<T, Lane, true> : segment_spread_kernel<T, Lane, false>,
           warps(tiling.workers(p.batch)), stream, p, tiling);
  };
  dispatch_columns(p, run, p.cotangents.data, p.out.data);
}

template <class T>
void launch_transposed(const Dots<T>& p, cudaStream_t stream) {
  const auto run = [&]<class Lane>() {
    const int teams = kWarp / Tiling::of<Lane>(p.count, p.width, 1).lanes;
    const Tiling tiling = Tiling::of<Lane>(p.count, p.width, teams);
    launch(segment_dots_kernel<T, Lane>, warps(p.batch.size() * tiling.spans), stream, p, tiling);
  };
  dispatch_columns(p, run, p.cotangents.data);
}

void handle(const Call& call, cudaStream_t stream) {
  if (call.has("cotangents")) {
    return dispatch_transposed(call, [&](const auto& p) { launch_transposed(p, stream); });
  }
  call.option("is_sorted") ? reduce_sorted(call, stream) : reduce_unsorted(call, stream);
}

int64_t workspace(const Sizes& sizes) {
  return sizes.at("is_sorted") ? sorted_workspace(sizes) : unsorted_workspace(sizes);
}

const SegmentTargets<handle> kTargets(workspace);

}  // namespace
}  // namespace jaxkern
