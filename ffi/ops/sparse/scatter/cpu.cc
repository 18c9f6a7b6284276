// A task owns a range of segments, or has a table of its own for a partition of the entries.
#include <vector>

#include "cpu/simd.h"
#include "ops/sparse/scatter/read.h"

namespace jaxkern::sparse {
namespace {

constexpr int64_t kTargetTasks = 16;
constexpr size_t kMaxCachedCells = 1 << 20;
constexpr int kWideRow = 16;  // From this width, skipping another task's entry costs little.
constexpr int kPrefetchDistance = 8;  // In entries, for gathered rows.

// Long float32 sums are kept in doubles.
template <class A, class Combine>
using CpuAccum = std::conditional_t<std::is_same_v<Combine, Sum<float>>, double, A>;

template <class A>
Sum<CpuAccum<A, Sum<A>>> with_cpu_accum(Sum<A>) {
  return {};
}

template <class A>
Extremum<A> with_cpu_accum(Extremum<A> combine) {
  return combine;
}

// Calls use(column, is_selected) along the row of entry j.
template <class T, class Use>
void for_mask(const Entries<T>& p, Position at, int j, int64_t id, int64_t row, Use use) {
  const ArgmaxMask<T>& mask = p.mask;
  const T* const inputs = mask.inputs[at] + (mask.is_reversed ? id : row) * p.width;
  const T* const extrema = mask.extrema[at] + (mask.is_reversed ? row : id) * p.width;
  const Accum<T> weight = mask.weights ? mask.weights[at][j] : 1;
  for_each_lane(p.width, [&](int i) {
    use(i, ArgmaxMask<T>::is_selected(weight, widen(inputs[i]), widen(extrema[i])));
  });
}

// Adds the entries from `begin` to `end` to `table`, which has the segments from `low` to `high`.
template <bool kMasked, class T, class Cell, class Combine>
void add_entries(const Entries<T>& p, Position at, Combine combine, int begin, int end, int low,
                 int high, Cell* table) {
  const int32_t *const ids = p.ids[at], *const rows = or_null(p.rows, at);
  const T* const values = or_null(p.values, at);
  const Accum<T>* const weights = or_null(p.weights, at);
  const int64_t width = p.width;
  const unsigned owned = high - low, row_count = p.row_count;
  if (!kMasked && width == 1 && !rows && !weights) {
    for (int j = begin; j < end; ++j) {
      const unsigned slot = unsigned(ids[j]) - low;
      if (slot < owned) table[slot] = combine(table[slot], values ? widen(values[j]) : 1);
    }
    return;
  }
  for (int j = begin; j < end; ++j) {
    if (rows && values && j < end - kPrefetchDistance &&
        unsigned(rows[j + kPrefetchDistance]) < row_count) {
      const T* const later = values + rows[j + kPrefetchDistance] * width;
      for (int i = 0; i < std::min<int64_t>(width, 128); i += 64 / sizeof(T)) {
        __builtin_prefetch(later + i);
      }
    }
    const unsigned slot = unsigned(ids[j]) - low, row = rows ? rows[j] : j;
    if (slot >= owned || row >= row_count) continue;
    Cell* const total = table + slot * width;
    const T* const value = values ? values + row * width : nullptr;
    const Accum<T> weight = weights ? weights[j] : 1;
    if constexpr (kMasked) {
      if (!value) {
        for_mask(p, at, j, ids[j], row, [=](int i, bool selected) { total[i] += selected; });
        continue;
      }
      for_mask(p, at, j, ids[j], row, [=](int i, bool selected) {
        const Accum<T> term = weighted(weight, widen(value[i]));
        total[i] += selected ? term : 0;
      });
    } else if (value) {
      for_each_lane(
          width, [=](int i) { total[i] = combine(total[i], weighted(weight, widen(value[i]))); });
    } else {
      for (int i = 0; i < width; ++i) total[i] = combine(total[i], weight);
    }
  }
}

template <class A, class Cell>
void write_totals(const Totals<A>& totals, Position at, int64_t segment, int low, int high,
                  int64_t width, Cell* table) {
  for (int id = low; !std::is_integral_v<A> && totals.divisors && id < high; ++id) {
    const Cell divisor = totals.divisor(at, id);
    for (int64_t i = 0; i < width; ++i) table[(id - low) * width + i] /= divisor;
  }
  totals.at(segment * width, [&]<class Stored>(Stored* to) {
    for (int64_t i = 0; i < (high - low) * width; ++i) to[i] = narrow<Stored>(table[i]);
  });
}

template <class T>
bool are_sorted(const Reduce<T>& p) {
  for (int64_t item = 0; p.is_sorted && item < p.batch.size(); ++item) {
    const Position at = p.batch.locate(item);
    if (at.group && !p.ids.group_stride) break;
    const int32_t* const ids = p.ids[at];
    int descents = 0;
    for (int j = 1; j < p.count; ++j) descents |= ids[j] < ids[j - 1];
    if (descents) return false;
  }
  return p.is_sorted;
}

template <bool kMasked, class T, class Combine>
Job reduce(const Reduce<T>& p, Combine combine, bool zeroes_empty) {
  using Cell = decltype(combine.identity());
  const int64_t items = p.batch.size(), cells = int64_t{p.segments} * p.width;
  const int64_t work = int64_t{p.count} * p.width;
  const int64_t wanted = std::min(ceil_div(kTargetTasks, items), ceil_div(work, kTaskElements));
  const bool is_sorted = are_sorted(p);
  if (zeroes_empty && !is_sorted) throw std::invalid_argument("a graph's entries must be sorted");

  // Private tables pay off if clearing and adding them costs little next to the entries.
  const int64_t partitions = is_sorted ? 1 : std::min(wanted, work / (32 * cells));
  if (partitions > 1) {
    const std::shared_ptr<Cell[]> tables(new Cell[items * partitions * cells]);
    const auto fill = [=](int64_t task) {
      Cell* const table = tables.get() + task * cells;
      std::fill_n(table, cells, combine.identity());
      const int64_t partition = task % partitions;
      add_entries<kMasked>(p, p.batch.locate(task / partitions), combine,
                           partition * p.count / partitions, (partition + 1) * p.count / partitions,
                           0, p.segments, table);
    };
    const auto join = [=](int64_t item) {
      Cell* const table = tables.get() + item * partitions * cells;
      for (int64_t partition = 1; partition < partitions; ++partition) {
        for (int64_t i = 0; i < cells; ++i) {
          table[i] = combine(table[i], table[partition * cells + i]);
        }
      }
      write_totals(p.totals, p.batch.locate(item), item * p.segments, 0, p.segments, p.width,
                   table);
    };
    return {simd_stage(items * partitions, fill), Stage{items, join}};
  }

  const int64_t maximum = is_sorted ? std::max(ceil_div(cells, kTaskElements / 4), wanted)
                          : p.width >= kWideRow ? wanted
                                                : 1;
  const int64_t ranges = std::min<int64_t>(maximum, p.segments);
  const auto own_ranges = [=](int64_t first, int64_t last) {
    // CpuAccum for the next call, since fresh pages can cost more than the sums.
    thread_local std::vector<Cell> cached_table;
    std::vector<Cell> table = std::move(cached_table);
    for (int64_t task = first; task < last; ++task) {
      const int64_t item = task / ranges, range = task % ranges;
      const Position at = p.batch.locate(item);
      const int low = range * p.segments / ranges, high = (range + 1) * p.segments / ranges;
      const int32_t* const ids = p.ids[at];
      const int begin = is_sorted ? std::lower_bound(ids, ids + p.count, low) - ids : 0;
      const int end = is_sorted ? std::lower_bound(ids, ids + p.count, high) - ids : p.count;
      table.assign(int64_t{high - low} * p.width, zeroes_empty ? 0 : combine.identity());
      for (int j = begin; zeroes_empty && j < end; ++j) {
        if (j > begin && ids[j] == ids[j - 1]) continue;
        std::fill_n(&table[int64_t{ids[j] - low} * p.width], p.width, combine.identity());
      }
      add_entries<kMasked>(p, at, combine, begin, end, low, high, table.data());
      write_totals(p.totals, at, item * p.segments + low, low, high, p.width, table.data());
    }
    if (table.capacity() <= kMaxCachedCells) cached_table = std::move(table);
  };
  return {range_stage(items * ranges, (work + cells) / ranges, own_ranges)};
}

// Calls visit(at, j, id) for every entry.
template <class T, class Visit>
Job for_each_entry(const Entries<T>& p, Visit visit) {
  return {range_stage(p.batch.size() * p.count, p.width, [=](int64_t begin, int64_t end) {
    for (int64_t item = begin / p.count; item * p.count < end; ++item) {
      const Position at = p.batch.locate(item);
      const int last = std::min<int64_t>(end - item * p.count, p.count);
      for (int j = std::max<int64_t>(begin - item * p.count, 0); j < last; ++j) {
        visit(at, j, int64_t{p.checked(p.ids[at][j])});
      }
    }
  })};
}

template <class T>
Job transposed(const Gather<T>& p) {
  return for_each_entry(p, [p](Position at, int j, int64_t id) {
    T* const out = p.out[at] + int64_t{j} * p.width;
    if (id == kDropped) {
      std::fill_n(out, p.width, T{});
      return;
    }
    const T* const cotangent = p.cotangents[at] + id * p.width;
    if (!p.mask) {
      if (p.width == 1) {
        *out = *cotangent;
      } else {
        std::copy_n(cotangent, p.width, out);
      }
      return;
    }
    for_mask(p, at, j, id, j, [=](int i, bool selected) {
      const Accum<T> gradient = widen(cotangent[i]);
      out[i] = narrow<T>(selected ? gradient : 0);
    });
  });
}

template <class T>
Job transposed(const Dots<T>& p) {
  return for_each_entry(p, [p](Position at, int j, int64_t id) {
    const int64_t row = p.rows ? p.rows[at][j] : j;
    Accum<T>& out = p.out[at][j];
    out = 0;
    if (id == kDropped || row < 0 || row >= p.row_count) return;
    const T* const value = p.values[at] + row * p.width;
    const T* const cotangent = p.cotangents[at] + id * p.width;
    const T* const extremum = p.mask ? p.mask.extrema[at] + id * p.width : value;
    const Accum<T> weight = p.mask.weights ? p.mask.weights[at][j] : 1;
    const bool counts_all = !p.mask;
    out = sum_over(p.width, [=](int i) {
      const Accum<T> term = widen(value[i]) * widen(cotangent[i]);
      return counts_all | ArgmaxMask<T>::is_selected(weight, widen(value[i]), widen(extremum[i]))
                 ? term
                 : 0;
    });
  });
}

Job handle(const Call& call) {
  if (call.has("cotangents")) {
    return dispatch_transposed(call, [](const auto& p) { return transposed(p); });
  }
  return dispatch_reduce(call, [&](const auto& p) {
    const bool zeroes_empty = p.reduction != Reduction::kSum && call.option<bool>("empty_is_zero");
    return p.dispatch([&]<bool kMasked>(auto combine) {
      return reduce<kMasked>(p, with_cpu_accum(combine), zeroes_empty);
    });
  });
}

const SegmentTargets<handle> kTargets;

}  // namespace
}  // namespace jaxkern::sparse
