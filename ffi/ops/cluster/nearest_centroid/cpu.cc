// Only for narrow points, a vector of them at a time. Wide ones use XLA's matmuls.
#include "cpu/simd.h"
#include "ops/cluster/nearest_centroid/read.h"
#include "xla/handler.h"

namespace jaxkern::cluster {
namespace {

constexpr int kPoints = 64;

template <class A, int kWidth>
void label(const A (&x)[kWidth][kPoints], const A* centroids, int count, int32_t* labels) {
  A best[kPoints];
  std::fill_n(best, kPoints, std::numeric_limits<A>::infinity());
  for (int j = 0; j < count; ++j, centroids += kWidth) {
    for_each_lane(kPoints, [&](int i) {
      A sum = 0;
#pragma GCC unroll 8
      for (int c = 0; c < kWidth; ++c) sum += (x[c][i] - centroids[c]) * (x[c][i] - centroids[c]);
      labels[i] = sum < best[i] ? j : labels[i];
      best[i] = sum < best[i] ? sum : best[i];
    });
  }
}

template <class T, int kWidth>
void label_tile(const NearestNarrow<T, kWidth>& p, Position at, int64_t first) {
  const int64_t count = std::min<int64_t>(kPoints, p.points - first);
  Accum<T> x[kWidth][kPoints] = {};
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < std::min(p.width, kWidth); ++c) {
      x[c][i] = widen(p.x[at][(first + i) * p.width + c]);
    }
  }
  int32_t labels[kPoints] = {};
  label(x, p.centroids[at], p.count, labels);
  std::copy_n(labels, count, p.labels[at] + first);
}

template <class T, int kWidth>
Job nearest(const NearestNarrow<T, kWidth>& p) {
  const int64_t tiles = ceil_div(p.points, kPoints);
  const auto run = [=](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      label_tile(p, p.batch.locate(tile / tiles), tile % tiles * kPoints);
    }
  };
  return {range_stage(p.batch.size() * tiles, int64_t{kPoints} * p.count, run)};
}

Job handle(const Call& call) {
  return dispatch_narrow(call, [](const auto& p) { return nearest(p); });
}

const Registration<handle> kValue("jaxkern_nearest_centroid_fwd");

}  // namespace
}  // namespace jaxkern::cluster
