#include "ops/sparse/scatter/atomics.cuh"
#include "ops/sparse/scatter/launch.cuh"

namespace jaxkern::sparse {
namespace {

constexpr int64_t kMaxTableBlocks = 1024;
constexpr int64_t kCacheCells = 4096;
constexpr int kElementwiseThreads = 256;
constexpr int kLongSegment = 64;  // Entries, on average.

bool fits_tables(int64_t segments, int64_t accum_bytes) {
  return segments * accum_bytes <= kTableBytes;
}

// The span that gives about `blocks` blocks, of `minimum` elements or more.
template <class Lane>
Tiling split_among(int64_t blocks, int64_t minimum, int64_t items, int count, int width) {
  const Tiling unsplit = Tiling::of<Lane>(count, width, count);
  const int64_t spans = std::max<int64_t>(blocks / (items * unsplit.strips), 1);
  const int64_t step = minimum / unsplit.lanes;
  return Tiling::of<Lane>(count, width, ceil_div(count, spans * step) * step);
}

Tiling table_tiling(int64_t blocks, int64_t items, int count, int width) {
  return split_among<OneColumn>(blocks, kTableThreads * kTableRows, items, count, width);
}

template <bool kMasked, class T, class Combine>
void by_tables(const Reduce<T>& p, Combine combine, const Call& call, cudaStream_t stream) {
  using A = Accum<T>;
  const auto kernel = segment_tables_kernel<T, kMasked, Combine>;
  const size_t bytes = (p.segments + 1) * kTableThreads * sizeof(A);
  const int64_t blocks = std::min(resident_blocks(kernel, kTableThreads, bytes), kMaxTableBlocks);
  const Tiling tiling = table_tiling(blocks, p.batch.size(), p.count, p.width);
  const int64_t elements = p.batch.size() * p.segments * p.width;
  A* const parts = tiling.spans > 1 ? call.workspace<A>(elements * tiling.spans).data() : nullptr;
  launch(kernel, {tiling.workers(p.batch), kTableThreads, bytes}, stream, p, combine, tiling,
         parts);
  if (!parts) return;
  launch(segment_parts_kernel<A, Combine>, warps(elements), stream, p.totals, combine, p.batch,
         p.segments, p.width, parts, tiling.spans);
}

template <bool kMasked, class Lane, class T, class Combine, class Cells>
void launch_atomics(const Reduce<T>& p, Combine combine, Cells cells, cudaStream_t stream) {
  const Tiling tiling = split_among<Lane>(2 * multiprocessor_count(), kAtomicThreads * Lane::kRows,
                                          p.batch.size(), p.count, p.width);
  const int entries = std::min(tiling.span, p.count), slot_cells = tiling.lanes * Lane::kCount;
  const int slots = std::min<int64_t>(std::bit_ceil<unsigned>(std::min(p.segments, entries)),
                                      kCacheCells / slot_cells);
  const unsigned threads = std::min<int64_t>(
      ceil_div(int64_t{entries} * tiling.lanes, kWarpSize * Lane::kRows) * kWarpSize,
      kAtomicThreads);
  const size_t slot_bytes = slot_cells * sizeof(typename Cells::Cell) + sizeof(int);
  launch(segment_atomics_kernel<T, kMasked, Lane, Combine, Cells>,
         {tiling.workers(p.batch), threads, slots * slot_bytes}, stream, p, combine, tiling, cells,
         slots);
}

template <bool kMasked, class T, class Combine, class Cells>
void add_to_cells(const Reduce<T>& p, Combine combine, Cells cells, cudaStream_t stream) {
  const int64_t elements = p.batch.size() * p.segments * p.width;
  check_cuda(cudaMemsetAsync(cells.cells, 0, elements * sizeof(*cells.cells), stream));
  if constexpr (!kMasked && std::is_same_v<Cells, SumCells<float>>) {
    // Before sm_90, a lane's four atomics would touch each sector four times.
    if (p.width % FourColumns::kCount == 0 && are_pack_aligned(p.values.data, cells.cells) &&
        ptx_version(segment_atomics_kernel<T, kMasked, FourColumns, Combine, Cells>) >= 90) {
      return launch_atomics<kMasked, FourColumns>(p, combine, cells, stream);
    }
  }
  launch_atomics<kMasked, OneColumn>(p, combine, cells, stream);
}

template <bool kMasked, class T, class Combine>
void by_atomics(const Reduce<T>& p, Combine combine, const Call& call, cudaStream_t stream) {
  using A = Accum<T>;
  const int64_t elements = p.batch.size() * p.segments * p.width;
  const bool is_long = p.count / p.segments >= kLongSegment;
  const auto reduce_into = [&]<class Cells>(Cells cells) {
    add_to_cells<kMasked>(p, combine, cells, stream);
    if (std::is_same_v<Cells, SumCells<A>> && cells.cells == p.totals.data && !p.totals.divisors) {
      return;
    }
    launch(segment_cells_kernel<A, Cells>,
           {ceil_div(elements, kElementwiseThreads), kElementwiseThreads}, stream, p.totals, cells,
           p.batch, p.segments, p.width);
  };
  const auto accum_totals = [&] {
    const bool is_accum_type = p.totals.storage == Totals<A>::kAccum;
    return is_accum_type ? static_cast<A*>(p.totals.data) : call.workspace<A>(elements).data();
  };
  if constexpr (!std::is_same_v<Combine, Sum<A>>) {
    if constexpr (sizeof(A) == 4) {
      return reduce_into(
          ExtremumCells<A>{reinterpret_cast<uint32_t*>(accum_totals()), combine, false, is_long});
    }
  } else if (!p.is_deterministic || std::is_integral_v<A>) {
    return reduce_into(SumCells<A>{accum_totals()});
  } else if constexpr (std::is_same_v<A, float> && !kMasked) {
    double* const sums = reinterpret_cast<double*>(call.workspace<A>(3 * elements).data());
    uint32_t* const magnitudes = reinterpret_cast<uint32_t*>(sums + elements);
    add_to_cells<false>(p, combine, ExtremumCells<A>{magnitudes, {false}, true, is_long}, stream);
    return reduce_into(ExactCells{sums, magnitudes, int(std::bit_width(unsigned(p.count))) + 1});
  }
  throw std::invalid_argument("these entries must be sorted first");
}

}  // namespace

int64_t unsorted_workspace(const Sizes& sizes) {
  const int64_t items = sizes.at("items"), elements = items * sizes.at("k") * sizes.at("f");
  if (fits_tables(sizes.at("k"), sizes.at("accum_bytes"))) {
    const int spans = table_tiling(kMaxTableBlocks, items, sizes.at("n"), sizes.at("f")).spans;
    return spans > 1 ? elements * spans : 0;
  }
  return sizes.at("is_deterministic") ? 3 * elements : sizes.at("is_accum_type") ? 0 : elements;
}

void reduce_unsorted(const Call& call, cudaStream_t stream) {
  dispatch_reduce(call, [&]<class T>(const Reduce<T>& p) {
    if (p.rows || p.weights || p.mask.weights || call.option<bool>("empty_is_zero")) {
      throw std::invalid_argument("a graph's entries must be sorted");
    }
    p.dispatch([&]<bool kMasked>(auto combine) {
      if (fits_tables(p.segments, sizeof(Accum<T>))) {
        by_tables<kMasked>(p, combine, call, stream);
      } else {
        by_atomics<kMasked>(p, combine, call, stream);
      }
    });
  });
}

}  // namespace jaxkern::sparse
