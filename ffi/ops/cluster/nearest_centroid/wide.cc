#include "ops/cluster/nearest_centroid/wide.h"
#include "cuda/mma/tensor_map.h"
#include "ops/cluster/nearest_centroid/read.h"
#include "xla/handler.h"

namespace jaxkern::cluster {
namespace {

template <class T>
NearestWide<T> read_wide(const Call& call) {
  const int n = call.size("points", -2), d = call.size("points", -1);
  const int k = checked_centroid_count(call, kCentroidTile);
  const int chunks = ceil_div(d * sizeof(T), kChunkBytes);
  const int padded = chunks * (kChunkBytes / sizeof(T));
  NearestWide<T> p = {call.batch(),
                      n,
                      d,
                      k,
                      chunks,
                      call.input<T>("points", {n, d}),
                      call.input<T>("centroids", {k, padded}),
                      call.input<float>("bias", {k}),
                      call.input<float>("center", {padded}, Presence(sizeof(T) == 4)),
                      call.output<int32_t>("labels", {n})};
  if (!are_pack_aligned(p.bias.data, p.center.data)) {
    throw std::invalid_argument("bias or center is not aligned");
  }
  p.are_points_aligned = d % kPackSize<T> == 0 && are_pack_aligned(p.x.data);
  p.are_centroids_aligned = are_pack_aligned(p.centroids.data);
  return p;
}

// Returns false if the points are misaligned, or too few to fill the card.
template <class T>
bool launch_pipelined(const NearestWide<T>& p, const Instances& instances) {
  if (!instances.has("pipelined_search") || !p.are_points_aligned || !p.are_centroids_aligned) {
    return false;
  }
  const Instance kernel = instances["pipelined_search"];
  const int tasks = ceil_div(p.points, kernel.setting("consumers") * kConsumerPoints);
  if (p.batch.size() * tasks < instances.device.multiprocessors) return false;
  const Tiler tiler(instances, p.batch);
  kernel.launch({instances.device.multiprocessors},
                PipelinedSearch<T>{tiler.rows_first(p.x, p.points, 1, p.width),
                                   tiler.rows_first(p.centroids, p.count, 1, p.chunks * kTileSize),
                                   p.bias, p.labels, p.batch, tasks});
  return true;
}

void search(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  dispatch<Float16, BFloat16, float>(call.dtype("points"), [&]<class T>() {
    const NearestWide<T> p = read_wide<T>(call);
    const Instance second_look = instances["second_look"];
    const int k = call.size("is_crowded", -1);
    const SecondLook<T> again = {p.batch,
                                 p.points,
                                 p.width,
                                 k,
                                 p.x,
                                 call.input<float>("exact_centroids", {k, p.width}),
                                 call.input<bool>("is_crowded", {k}),
                                 p.labels,
                                 unsigned(ceil_div(p.points, second_look.setting("threads")))};
    if (!launch_pipelined(p, instances)) {
      instances["wide_search"].launch({p.batch.size() * ceil_div(p.points, kCentroidTile)}, p);
    }
    second_look.launch({p.batch.size() * again.blocks}, again);
  });
}

const Registration<search> kSearch("jaxkern_wide_centroid_search_fwd");

}  // namespace
}  // namespace jaxkern::cluster
