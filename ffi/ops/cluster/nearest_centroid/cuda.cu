#include "cuda/launch.cuh"
#include "ops/cluster/nearest_centroid/narrow.cuh"
#include "ops/cluster/nearest_centroid/read.h"
#include "ops/cluster/nearest_centroid/second_look.cuh"
#include "ops/cluster/nearest_centroid/wide.cuh"
#include "xla/handler.h"

namespace jaxkern {
namespace {

template <class T, int kWidth>
void launch_narrow(const NearestNarrow<T, kWidth>& p, cudaStream_t stream) {
  constexpr int kFewerColumns = kWidth * 3 / 4;
  const int64_t blocks = ceil_div(p.points, kNarrowThreads * kNarrowPoints<kWidth>);
  launch(p.width <= kFewerColumns ? nearest_narrow_kernel<T, kWidth, kFewerColumns>
                                  : nearest_narrow_kernel<T, kWidth, kWidth>,
         {p.batch.size() * blocks, kNarrowThreads}, stream, p, blocks);
}

template <class T>
void launch_wide(const NearestWide<T>& p, cudaStream_t stream) {
  if (!are_pack_aligned(p.bias.data, p.center.data)) {
    throw std::invalid_argument("bias or center is not aligned");
  }
  // One block's search runs beside another's GEMMs, so two must fit.
  const int chunks_that_fit =
      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) / 2 / sizeof(Chunk<T>);
  const int point_slots =
      p.chunks <= std::max(chunks_that_fit - kStages, kStages) ? p.chunks : kStages;
  const int64_t blocks = ceil_div(p.points, kPointTile);
  launch(nearest_wide_kernel<T>,
         {p.batch.size() * blocks, kWideThreads, (kStages + point_slots) * sizeof(Chunk<T>)},
         stream, p, blocks, point_slots,
         {p.width % kPackSize<T> == 0 && are_pack_aligned(p.x.data),
          are_pack_aligned(p.centroids.data)});
}

template <class T>
void launch_second_look(const NearestWide<T>& first, const Call& call, cudaStream_t stream) {
  const int k = call.size("is_crowded", -1);
  const SecondLook<T> p = {first.batch,
                           first.points,
                           first.width,
                           k,
                           first.x,
                           call.input<float>("exact_centroids", {k, first.width}),
                           call.input<bool>("is_crowded", {k}),
                           first.labels};
  const int64_t blocks = ceil_div(p.points, kSecondLookThreads);
  launch(second_look_kernel<T>, {p.batch.size() * blocks, kSecondLookThreads}, stream, p, blocks);
}

void handle(const Call& call, cudaStream_t stream) {
  if (!call.has("bias")) {
    return dispatch_narrow(call, [&](const auto& p) { launch_narrow(p, stream); });
  }
  dispatch<Float16, BFloat16, float>(call.dtype("points"), [&]<class T>() {
    const NearestWide<T> p = read_wide<T>(call);
    launch_wide(p, stream);
    launch_second_look(p, call, stream);
  });
}

const Registration<handle> kValue("jaxkern_nearest_centroid_fwd");

}  // namespace
}  // namespace jaxkern
