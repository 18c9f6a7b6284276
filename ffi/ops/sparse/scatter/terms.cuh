// How a warp reads entries. It is cut into subwarps of `lanes` lanes, and each takes a strip of one
// row at a time. So narrow rows are coalesced across subwarps, and wide rows within one.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/pack.cuh"
#include "ops/sparse/scatter/problem.h"

namespace jaxkern::sparse {

// Divides a problem among workers, which are warps or blocks: each gets a strip of columns of a
// span of consecutive entries.
struct Tiling {
  int lanes, strips, span, spans;

  struct Tile {
    int64_t item;
    int strip, span, begin, end;
  };

  template <class Columns>
  static Tiling of(int count, int width, int64_t span) {
    const int packs = ceil_div(width, Columns::kPacked ? Columns::kCount : 1);
    const int lanes = std::bit_ceil<unsigned>(std::clamp(packs, Columns::kMinLanes, kWarpSize));
    return {lanes, int(ceil_div(width, lanes * Columns::kCount)), int(span),
            int(ceil_div(count, span))};
  }

  JAXKERN_INLINE int64_t workers(Batch batch) const { return batch.size() * spans * strips; }

  __device__ Tile tile(int64_t worker, int count) const {
    const int64_t row = worker / strips, item = row / spans;
    const int index = row - item * spans, begin = index * span;
    return {item, int(worker - row * strips), index, begin, begin + min(span, count - begin)};
  }

  __device__ int subwarp_of(int thread) const { return thread >> (__ffs(lanes) - 1); }
};

__device__ inline int64_t warp_index() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

// A lane's columns: one aligned pack, or single elements a warp apart.
template <int kColumns, bool kInOnePack>
struct Columns {
  static constexpr int kCount = kColumns;
  static constexpr bool kPacked = kInOnePack;
  static constexpr int kMinLanes = kCount == 1 ? 1 : 4;
  static constexpr int kRows = kCount == 1 || kPacked ? 8 : 4;  // In flight at once.

  template <class T>
  using Loaded = std::conditional_t<kPacked, Pack<T, kCount>, Values<RawElement<T>, kCount>>;

  int width, first;

  __device__ Columns(int width, int lanes, int strip)
      : width(width),
        first(strip * lanes * kCount + (threadIdx.x & (lanes - 1)) * (kPacked ? kCount : 1)) {}

  // Where this lane reads the first row. A column past the width reads the last, with no branch.
  template <class T>
  __device__ const T* in(const T* rows) const {
    return keep_in_register(rows + min(first, width - (kPacked ? kCount : 1)));
  }

  template <class T>
  __device__ Loaded<T> read(const T* local, unsigned row) const {
    const T* const from = local + uint64_t{row} * unsigned(width);
    if constexpr (kPacked) {
      return load<kCount>(from);
    } else {
      Loaded<T> loaded;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        loaded[i] = RawElement<T>::load(from + (first + i * kWarpSize < width ? i * kWarpSize : 0));
      }
      return loaded;
    }
  }

  template <class T>
  __device__ static Values<Accum<T>, kCount> widened(const Loaded<T>& loaded) {
    if constexpr (kPacked) {
      return loaded.values();
    } else {
      Values<Accum<T>, kCount> values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = widen(loaded[i]);
      return values;
    }
  }

  template <class T>
  __device__ void write(T* row, const Values<Accum<T>, kCount>& values) const {
    if constexpr (kPacked) {
      if (first < width) store(row + first, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + i * kWarpSize < width) row[first + i * kWarpSize] = narrow<T>(values[i]);
      }
    }
  }
};

// For atomics that add four floats at once. A subwarp may be a single lane.
struct FourColumns : Columns<4, true> {
  using Columns::Columns;
  static constexpr int kMinLanes = 1, kRows = 4;
};

using OneColumn = Columns<1, false>;
using StridedColumns = Columns<4, false>;
template <class T>
using PackedColumns = Columns<kPackSize<T>, true>;

// The terms of one item's entries. Unless kIndirect, they have neither rows nor weights.
template <class T, class Lane, bool kMasked, bool kIndirect>
class Terms {
 public:
  using A = Accum<T>;
  using Total = Values<A, Lane::kCount>;
  using Loaded = typename Lane::template Loaded<T>;
  static constexpr int kRows = Lane::kRows / (kMasked && Lane::kPacked ? 2 : 1);
  static constexpr int kColumns = Lane::kCount;
  static constexpr bool kHasMask = kMasked;

  struct Index {
    int id, row;  // The row is negative if there is none.
    A weight = 1, mask_weight = 1;
  };

  struct Entry : Index {
    Loaded value = {}, input, extremum;
  };

  __device__ Terms(const Entries<T>& p, Position at, Lane columns)
      : p_(p),
        columns_(columns),
        ids_(p.ids[at]),
        rows_(kIndirect ? or_null(p.rows, at) : nullptr),
        values_(columns.in(p.values[at])),
        inputs_(kMasked ? columns.in(p.mask.inputs[at]) : nullptr),
        extrema_(kMasked ? columns.in(p.mask.extrema[at]) : nullptr),
        weights_(kIndirect ? or_null(p.weights, at) : nullptr),
        mask_weights_(kIndirect ? or_null(p.mask.weights, at) : nullptr) {}

  __device__ int id(int j) const { return p_.checked(__ldg(ids_ + j)); }

  // Requests the entries first + i * step. Those from `end` on are dropped.
  template <int N>
  __device__ void fetch(int first, int step, int end, Entry (&entries)[N]) const {
    if constexpr (Lane::kCount == 1 && !kMasked && N == kRows) {
      if (step == 1 && N <= end - first && are_packed_scalars()) return fetch_packs(first, entries);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) static_cast<Index&>(entries[i]) = load_index(first + i * step, end);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      check(entries[i], first + i * step, end);
      read(entries[i]);
    }
  }

  // Separate from `check`, so that nothing waits for these loads.
  __device__ Index load_index(int j, int end) const {
    j = max(min(j, end - 1), 0);
    Index index = {__ldg(ids_ + j), rows_ ? __ldg(rows_ + j) : j};
    if (weights_) index.weight = __ldg(weights_ + j);
    if (kMasked && mask_weights_) index.mask_weight = __ldg(mask_weights_ + j);
    return index;
  }

  __device__ void check(Index& index, int j, int end) const {
    index.id = j < end ? p_.checked(index.id) : kDropped;
    if (kIndirect && index.row >= p_.row_count) index.row = -1;
  }

  __device__ void read(Entry& entry) const {
    const int row = kIndirect ? max(entry.row, 0) : entry.row;
    if (has_values()) entry.value = columns_.read(values_, row);
    if constexpr (kMasked) {
      const int id = max(entry.id, 0);
      entry.input = columns_.read(inputs_, p_.mask.is_reversed ? id : row);
      entry.extremum = columns_.read(extrema_, p_.mask.is_reversed ? row : id);
    }
  }

  template <class Combine>
  __device__ void add(Total& total, const Entry& entry, Combine combine) const {
    const Total term = (*this)(entry);
#pragma unroll
    for (int i = 0; i < Lane::kCount; ++i) {
      if (!kIndirect || entry.row >= 0) total[i] = combine(total[i], term[i]);
    }
  }

  __device__ Total operator()(const Entry& entry) const {
    Total term = Lane::template widened<T>(entry.value);
    for (A& value : term.at)
      value = !has_values() ? entry.weight : kIndirect ? weighted(entry.weight, value) : value;
    if constexpr (kMasked) {
      const Total input = Lane::template widened<T>(entry.input);
      const Total extremum = Lane::template widened<T>(entry.extremum);
#pragma unroll
      for (int i = 0; i < Lane::kCount; ++i) {
        if (!ArgmaxMask<T>::is_selected(entry.mask_weight, input[i], extremum[i])) term[i] = 0;
      }
    }
    return term;
  }

 private:
  // Values are absent only when entries are counted, either as integers or under a mask.
  __device__ bool has_values() const { return !(kMasked || std::is_integral_v<T>) || p_.values; }

  __device__ bool are_packed_scalars() const {
    const auto addresses = reinterpret_cast<uintptr_t>(ids_) | reinterpret_cast<uintptr_t>(values_);
    return p_.width == 1 && !rows_ && !weights_ && addresses % kPackBytes == 0;
  }

  __device__ void fetch_packs(int first, Entry (&entries)[kRows]) const {
    const auto ids = load<kRows>(ids_ + first);
    Values<T, kRows> values = {};
    if (has_values()) values = bit_cast<Values<T, kRows>>(load<kRows>(values_ + first));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      entries[i].id = p_.checked(ids.words[i]);
      entries[i].row = 0;
      entries[i].value[0] = RawElement<T>::of(values[i]);
    }
  }

  const Entries<T>& p_;
  Lane columns_;
  const int32_t *ids_, *rows_;
  const T *values_, *inputs_, *extrema_;
  const A *weights_, *mask_weights_;
};

// Combines the same column of a warp's subwarps.
template <class A, class Combine>
__device__ A reduce_subwarps(A value, int lanes, Combine combine) {
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

}  // namespace jaxkern::sparse
