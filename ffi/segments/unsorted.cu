#include "segments/atomics.cuh"
#include "segments/launch.cuh"

namespace jaxkern {
namespace {

constexpr int64_t kTableBytes = 512;  // A thread's. Three blocks still fit a multiprocessor.
constexpr int64_t kMostTableBlocks = 1024;
constexpr int64_t kCacheCells = 4096;
constexpr int kPlainThreads = 256;

bool fits_tables(int64_t segments, int64_t wide_bytes) {
  return segments * wide_bytes <= kTableBytes;
}

// The span that gives about `blocks` blocks, of `least` elements or more.
Tiling share_among(int64_t blocks, int64_t least, int64_t items, int count, int width) {
  const Tiling whole = Tiling::of<OneColumn>(count, width, count);
  const int64_t spans = std::max<int64_t>(blocks / (items * whole.strips), 1);
  const int64_t step = least / whole.lanes;
  return Tiling::of<OneColumn>(count, width, ceil_div(count, spans * step) * step);
}

Tiling table_tiling(int64_t blocks, int64_t items, int count, int width) {
  return share_among(blocks, kTableThreads * kTableRows, items, count, width);
}

template <bool kContested, class T, class Combine>
void by_tables(const Reduce<T>& p, Combine combine, const Call& call, cudaStream_t stream) {
  using A = Wide<T>;
  const auto kernel = segment_tables_kernel<T, kContested, Combine>;
  const size_t bytes = (p.segments + 1) * kTableThreads * sizeof(A);
  const int64_t blocks = std::min(resident_blocks(kernel, kTableThreads, bytes), kMostTableBlocks);
  const Tiling tiling = table_tiling(blocks, p.batch.size(), p.count, p.width);
  const int64_t elements = p.batch.size() * p.segments * p.width;
  A* const parts = tiling.spans > 1 ? call.workspace<A>(elements * tiling.spans).data() : nullptr;
  launch(kernel, {tiling.workers(p.batch), kTableThreads, bytes}, stream, p, combine, tiling,
         parts);
  if (!parts) return;
  launch(segment_parts_kernel<A, Combine>, warps(elements), stream, p.totals, combine, p.batch,
         p.segments, p.width, parts, tiling.spans);
}

template <bool kContested, class T, class Combine, class Cells>
void add_to_cells(const Reduce<T>& p, Combine combine, Cells cells, cudaStream_t stream) {
  using Cell = typename Cells::Cell;
  constexpr int kWarpElements = kWarp * OneColumn::kRows;
  check_cuda(cudaMemsetAsync(cells.cells, 0, p.batch.size() * p.segments * p.width * sizeof(Cell),
                             stream));
  const Tiling tiling = share_among(2 * multiprocessors(), kAtomicThreads * OneColumn::kRows,
                                    p.batch.size(), p.count, p.width);
  const int entries = std::min(tiling.span, p.count);
  const int slots = std::min<int64_t>(std::bit_ceil<unsigned>(std::min(p.segments, entries)),
                                      kCacheCells / tiling.lanes);
  const unsigned threads = std::min<int64_t>(
      ceil_div(int64_t{entries} * tiling.lanes, kWarpElements) * kWarp, kAtomicThreads);
  launch(segment_atomics_kernel<T, kContested, Combine, Cells>,
         {tiling.workers(p.batch), threads, slots * (tiling.lanes * sizeof(Cell) + sizeof(int))},
         stream, p, combine, tiling, cells, slots);
}

template <bool kContested, class T, class Combine>
void by_atomics(const Reduce<T>& p, Combine combine, const Call& call, cudaStream_t stream) {
  using A = Wide<T>;
  const int64_t elements = p.batch.size() * p.segments * p.width;
  const auto through = [&]<class Cells>(Cells cells) {
    add_to_cells<kContested>(p, combine, cells, stream);
    if (std::is_same_v<Cells, SumCells<A>> && cells.cells == p.totals.data && !p.totals.divisors)
      return;
    launch(segment_cells_kernel<A, Cells>, {ceil_div(elements, kPlainThreads), kPlainThreads},
           stream, p.totals, cells, p.batch, p.segments, p.width);
  };
  const auto wide_totals = [&] {
    const bool is_wide = p.totals.storage == Totals<A>::kWide;
    return is_wide ? static_cast<A*>(p.totals.data) : call.workspace<A>(elements).data();
  };
  if constexpr (!std::is_same_v<Combine, Sum<A>>) {
    if constexpr (sizeof(A) == 4) {
      return through(ExtremeCells<A>{reinterpret_cast<uint32_t*>(wide_totals()), combine, false});
    }
  } else if (!p.is_repeatable || std::is_integral_v<A>) {
    return through(SumCells<A>{wide_totals()});
  } else if constexpr (std::is_same_v<A, float> && !kContested) {
    double* const sums = reinterpret_cast<double*>(call.workspace<A>(3 * elements).data());
    uint32_t* const magnitudes = reinterpret_cast<uint32_t*>(sums + elements);
    add_to_cells<false>(p, combine, ExtremeCells<A>{magnitudes, {false}, true}, stream);
    return through(ExactCells{sums, magnitudes, int(std::bit_width(unsigned(p.count))) + 1});
  }
  throw std::invalid_argument("these entries must be sorted first");
}

}  // namespace

int64_t unsorted_workspace(const Sizes& sizes) {
  const int64_t items = sizes.at("items"), elements = items * sizes.at("k") * sizes.at("f");
  if (fits_tables(sizes.at("k"), sizes.at("wide_bytes"))) {
    const int spans = table_tiling(kMostTableBlocks, items, sizes.at("n"), sizes.at("f")).spans;
    return spans > 1 ? elements * spans : 0;
  }
  return sizes.at("is_repeatable") ? 3 * elements : sizes.at("is_wide") ? 0 : elements;
}

void reduce_unsorted(const Call& call, cudaStream_t stream) {
  dispatch_reduce(call, [&]<class T>(const Reduce<T>& p) {
    if (p.rows || p.weights || p.contest.weights || call.option("empty_is_zero")) {
      throw std::invalid_argument("a graph's entries must be sorted");
    }
    p.dispatch([&]<bool kContested>(auto combine) {
      fits_tables(p.segments, sizeof(Wide<T>)) ? by_tables<kContested>(p, combine, call, stream)
                                               : by_atomics<kContested>(p, combine, call, stream);
    });
  });
}

}  // namespace jaxkern
