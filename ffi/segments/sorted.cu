#include "segments/launch.cuh"
#include "segments/runs.cuh"

namespace jaxkern {
namespace {

// Several waves of a card. Longer spans carry less, and shorter ones leave a shorter last wave.
constexpr int64_t kWorkersWanted = 1 << 14;
constexpr int64_t kShortestSpan = 32, kLongestSpan = 512;  // For rows of a warp's width or more.

int64_t span_for(int64_t items, int64_t count, int64_t width) {
  const int64_t rows_in_warp = std::bit_ceil<uint64_t>(ceil_div(kWarp, width));
  const int64_t strips = ceil_div(width, kWarp * SpreadColumns::kCount);
  const int64_t even = std::bit_floor<uint64_t>(items * count * strips / kWorkersWanted);
  return std::clamp(even, kShortestSpan * rows_in_warp, kLongestSpan * rows_in_warp);
}

// Counts in wide elements, and keeps each piece aligned to a pack.
int64_t whole_packs(int64_t elements) { return ceil_div(elements, 4) * 4; }

int64_t flag_elements(int64_t items, int64_t segments) {
  return whole_packs(items + ceil_div(items * segments, sizeof(int32_t)));
}

template <class T>
void reduce_level(const Reduce<T>& p, Ledger<Wide<T>> ledger, Scratch<Wide<T>>& scratch,
                  cudaStream_t stream) {
  using A = Wide<T>;
  const int64_t items = p.batch.size(), span = span_for(items, p.count, p.width);
  const int carried = p.count > span ? 2 * ceil_div(p.count, span) : 0;
  ledger.carried = carried ? scratch.take(whole_packs(items * carried * p.width)) : nullptr;
  ledger.carried_ids = reinterpret_cast<int32_t*>(scratch.take(whole_packs(items * carried)));
  p.dispatch([&]<bool kContested, class Combine>(Combine combine) {
    const auto run = [&]<class Lane>() {
      const Tiling tiling = Tiling::of<Lane>(p.count, p.width, span);
      const int in_warp = Lane::kCount == 1 ? 1 : kWarp / tiling.lanes;
      launch(segment_runs_kernel<T, Lane, kContested, Combine>,
             warps(ceil_div(tiling.workers(p.batch), in_warp)), stream, p, combine, tiling, ledger);
    };
    dispatch_columns(p, run, p.totals.data, ledger.carried);
  });
  if (!carried) return;

  const int64_t elements = int64_t{carried} * p.width;
  Reduce<A> next = {{p.batch, carried, p.segments, carried, p.width}};
  next.ids = {ledger.carried_ids, p.batch.items * carried, carried};
  next.values = {ledger.carried, p.batch.items * elements, elements};
  next.reduction = p.contest ? Reduction::kSum : p.reduction;
  next.totals = p.totals;
  ledger.ascents = nullptr;
  reduce_level(next, ledger, scratch, stream);
}

}  // namespace

int64_t sorted_workspace(const Sizes& sizes) {
  const int64_t items = sizes.at("items"), width = sizes.at("f");
  int64_t elements = flag_elements(items, sizes.at("k"));
  for (int64_t count = sizes.at("n"), span; count > (span = span_for(items, count, width));) {
    count = 2 * ceil_div(count, span);
    elements += whole_packs(items * count * width) + whole_packs(items * count);
  }
  return elements;
}

void reduce_sorted(const Call& call, cudaStream_t stream) {
  dispatch_reduce(call, [&]<class T>(const Reduce<T>& p) {
    using A = Wide<T>;
    Scratch<A> scratch(call);
    const int64_t items = p.batch.size(), flags = flag_elements(items, p.segments);
    int32_t* const ascents = reinterpret_cast<int32_t*>(scratch.take(flags));
    check_cuda(cudaMemsetAsync(ascents, 0, flags * sizeof(int32_t), stream));
    const Ledger<A> ledger = {nullptr, nullptr, reinterpret_cast<uint8_t*>(ascents + items),
                              ascents};
    reduce_level(p, ledger, scratch, stream);
    launch(segment_gaps_kernel<A>,
           warps(ceil_div(items * p.segments, kWarp) * ceil_div(p.width, kFilledColumns)), stream,
           p.totals, ledger, items, p.segments, p.width);
  });
}

}  // namespace jaxkern
