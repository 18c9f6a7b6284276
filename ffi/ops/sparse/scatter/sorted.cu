#include "ops/sparse/scatter/launch.cuh"
#include "ops/sparse/scatter/runs.cuh"

namespace jaxkern::sparse {
namespace {

// Several waves of a card. Longer spans carry less, and shorter ones leave a shorter last wave.
constexpr int64_t kTargetWorkers = 1 << 14;
constexpr int64_t kMinSpan = 32, kMaxSpan = 512;  // For rows of a warp's width or more.

int64_t span_for(int64_t items, int64_t count, int64_t width) {
  const int64_t rows_in_warp = std::bit_ceil<uint64_t>(ceil_div(kWarpSize, width));
  const int64_t strips = ceil_div(width, kWarpSize * StridedColumns::kCount);
  const int64_t even = std::bit_floor<uint64_t>(items * count * strips / kTargetWorkers);
  return std::clamp(even, kMinSpan * rows_in_warp, kMaxSpan * rows_in_warp);
}

// Counts in Accum elements, and keeps each piece aligned to a pack.
int64_t whole_packs(int64_t elements) { return ceil_div(elements, 4) * 4; }

int64_t flag_elements(int64_t items, int64_t segments) {
  return whole_packs(items + ceil_div(items * segments, sizeof(int32_t)));
}

template <class T>
void reduce_level(const Reduce<T>& p, RunState<Accum<T>> state,
                  WorkspaceAllocator<Accum<T>>& scratch, cudaStream_t stream) {
  using A = Accum<T>;
  const int64_t items = p.batch.size(), span = span_for(items, p.count, p.width);
  const int carried = p.count > span ? 2 * ceil_div(p.count, span) : 0;
  state.carried = carried ? scratch.take(whole_packs(items * carried * p.width)) : nullptr;
  state.carried_ids = reinterpret_cast<int32_t*>(scratch.take(whole_packs(items * carried)));
  p.dispatch([&]<bool kMasked, class Combine>(Combine combine) {
    const auto run = [&]<class Lane>() {
      const Tiling tiling = Tiling::of<Lane>(p.count, p.width, span);
      const int in_warp = Lane::kCount == 1 ? 1 : kWarpSize / tiling.lanes;
      launch(segment_runs_kernel<T, Lane, kMasked, Combine>,
             warps(ceil_div(tiling.workers(p.batch), in_warp)), stream, p, combine, tiling, state);
    };
    dispatch_columns(p, run, p.totals.data, state.carried);
  });
  if (!carried) return;

  const int64_t elements = int64_t{carried} * p.width;
  Reduce<A> next = {{p.batch, carried, p.segments, carried, p.width}};
  next.ids = {state.carried_ids, p.batch.items * carried, carried};
  next.values = {state.carried, p.batch.items * elements, elements};
  next.reduction = p.mask ? Reduction::kSum : p.reduction;
  next.totals = p.totals;
  state.ascending_runs = nullptr;
  reduce_level(next, state, scratch, stream);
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
    using A = Accum<T>;
    WorkspaceAllocator<A> scratch(call);
    const int64_t items = p.batch.size(), flags = flag_elements(items, p.segments);
    int32_t* const ascending_runs = reinterpret_cast<int32_t*>(scratch.take(flags));
    check_cuda(cudaMemsetAsync(ascending_runs, 0, flags * sizeof(int32_t), stream));
    const RunState<A> state = {nullptr, nullptr, reinterpret_cast<uint8_t*>(ascending_runs + items),
                               ascending_runs};
    reduce_level(p, state, scratch, stream);
    launch(segment_gaps_kernel<A>,
           warps(ceil_div(items * p.segments, kWarpSize) * ceil_div(p.width, kFilledColumns)),
           stream, p.totals, state, items, p.segments, p.width);
  });
}

}  // namespace jaxkern::sparse
