#include <array>

#include "cuda/launch.cuh"
#include "cuda/mma/tensor_map.cuh"
#include "ops/cluster/nearest_centroid/narrow.cuh"
#include "ops/cluster/nearest_centroid/pipelined.cuh"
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

// False if this problem, or this card, does not suit the kernel.
template <class T>
bool launch_pipelined(const NearestWide<T>& p, cudaStream_t stream) {
  constexpr std::array kKernels = {nearest_pipelined_kernel<T, 1>, nearest_pipelined_kernel<T, 2>,
                                   nearest_pipelined_kernel<T, 3>, nearest_pipelined_kernel<T, 4>};
  static_assert(kKernels.size() == kMaxPipelinedChunks);
  if (p.chunks > kMaxPipelinedChunks || p.width % kPackSize<T> ||
      !are_pack_aligned(p.x.data, p.centroids.data)) {
    return false;
  }
  const auto kernel = kKernels[p.chunks - 1];
  const unsigned threads = max_block_threads(kernel);
  SearchLayout layout = {consumers_in(threads), p.chunks, kMaxPointStages};
  const int tasks = ceil_div(p.points, layout.consumers * kConsumerPoints);
  // Only the build for Hopper has two consumers, and GEMMs that run beside the search.
  if (layout.consumers == 1 || p.batch.size() * tasks < multiprocessor_count()) return false;

  if (layout.shared_bytes(2 * p.chunks) > max_shared_bytes()) layout.point_stages = 1;
  const int stages = stages_for(layout, max_shared_bytes(), kMaxCentroidStages);
  launch(kernel, {multiprocessor_count(), threads, layout.shared_bytes(stages)}, stream,
         {rows_first(p.x, p.batch, p.points, 1, p.width),
          rows_first(p.centroids, p.batch, p.count, 1, p.chunks * kTileSize), p.bias, p.labels,
          p.batch, tasks, layout.point_stages, stages});
  return true;
}

template <class T>
void launch_wide(const NearestWide<T>& p, cudaStream_t stream) {
  if (!are_pack_aligned(p.bias.data, p.center.data)) {
    throw std::invalid_argument("bias or center is not aligned");
  }
  if constexpr (sizeof(T) == 2) {
    if (launch_pipelined(p, stream)) return;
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
