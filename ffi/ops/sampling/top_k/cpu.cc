#include "cpu/simd.h"
#include "ops/sampling/top_k/read.h"
#include "ops/sampling/top_k/select.h"
#include "xla/handler.h"

namespace jaxkern::sampling {
namespace {

// Up to here, a vector pass for each rank beats a selection's branches.
constexpr int kMaxShortRow = 256, kMaxShortRowK = 16;

template <class T>
void rank_short_row(const TopK<T>& p, Position at) {
  Key keys[kMaxShortRow];
  const T* row = p.x[at];
  for_each_lane(p.width, [&](int i) { keys[i] = key_of(row[i], i); });
  Key previous = ~kNoKey;
  for (int rank = 0; rank < p.k; ++rank) {
    Key best = kNoKey;
#pragma omp simd reduction(max : best)
    for (int i = 0; i < p.width; ++i) {
      best = max_key(best, rank == 0 || keys[i] < previous ? keys[i] : kNoKey);
    }
    p.write_rank(at, rank, best);
    previous = best;
  }
}

Job value(const Call& call) {
  return dispatch_top_k(call, [](const auto& p) -> Job {
    return {range_stage(p.batch.size(), p.width, [p](int64_t begin, int64_t end) {
      std::vector<Key> kept;
      for (int64_t row = begin; row < end; ++row) {
        const Position at = p.batch.locate(row);
        if (p.width <= kMaxShortRow && p.k <= kMaxShortRowK) {
          rank_short_row(p, at);
          continue;
        }
        keep_largest(p.x[at], p.width, p.k, kept);
        std::ranges::sort(kept, std::greater{});
        for (int rank = 0; rank < p.k; ++rank) p.write_rank(at, rank, kept[rank]);
      }
    })};
  });
}

template <Pass kPass>
Job derivative(const Call& call) {
  return dispatch_top_k_derivative(call, kPass, []<class T>(const TopKDerivative<T>& p) -> Job {
    return {
        range_stage(p.batch.size(), p.is_gather ? p.k : p.width, [p](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const Position at = p.batch.locate(row);
            if (!p.is_gather) std::fill_n(p.to[at], p.width, T{});
            for (int rank = 0; rank < p.k; ++rank) p.move(at, rank);
          }
        })};
  });
}

const Registration<value> kValue("jaxkern_top_k_fwd");
const Registration<derivative<Pass::kTangent>> kTangent("jaxkern_top_k_jvp");
const Registration<derivative<Pass::kGradient>> kGradient("jaxkern_top_k_vjp");

}  // namespace
}  // namespace jaxkern::sampling
