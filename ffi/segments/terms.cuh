// How a warp reads entries. It is cut into teams of `lanes` lanes, and a team takes a strip of one
// row at a time. So narrow rows are coalesced across teams, and wide ones within a team.
#pragma once

#include <algorithm>
#include <bit>

#include "segments/problem.h"
#include "support/pack.cuh"

namespace jaxkern {

// Divides a problem among workers, which are warps or blocks: each gets a strip of a span.
struct Tiling {
  int lanes, strips, span, spans;

  struct Tile {
    int64_t item;
    int strip, span, begin, end;
  };

  template <class Columns>
  static Tiling of(int count, int width, int64_t span) {
    const int packs = ceil_div(width, Columns::kPacked ? Columns::kCount : 1);
    const int lanes = std::bit_ceil<unsigned>(std::min(packs, kWarp));
    return {lanes, int(ceil_div(width, lanes * Columns::kCount)), int(span),
            int(ceil_div(count, span))};
  }

  int64_t workers(Batch batch) const { return batch.size() * spans * strips; }

  __device__ Tile tile(int64_t worker, int count) const {
    const int64_t row = worker / strips, item = row / spans;
    const int index = row - item * spans, begin = index * span;
    return {item, int(worker - row * strips), index, begin, begin + min(span, count - begin)};
  }

  __device__ int team_of(int thread) const { return thread >> (__ffs(lanes) - 1); }
};

__device__ inline int64_t warp_index() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
}

// A lane's columns: one aligned pack, or single elements a warp apart.
template <int kColumns, bool kInOnePack>
struct Columns {
  static constexpr int kCount = kColumns;
  static constexpr bool kPacked = kInOnePack;
  static constexpr int kRows = kCount == 1 ? 8 : 4;  // In flight at once.

  template <class T>
  using Loaded = std::conditional_t<kPacked, Pack<T, kCount>, Values<Unwidened<T>, kCount>>;

  int width, first;

  __device__ Columns(int width, int lanes, int strip)
      : width(width),
        first(strip * lanes * kCount + (threadIdx.x & (lanes - 1)) * (kPacked ? kCount : 1)) {}

  // A column past the width reads the last, which needs no branch.
  template <class T>
  __device__ Loaded<T> read(const T* rows, int row) const {
    const T* const from = rows + int64_t{row} * width;
    if constexpr (kPacked) {
      return load<kCount>(from + min(first, width - kCount));
    } else {
      Loaded<T> loaded;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        loaded[i] = Unwidened<T>::load(from + min(first + i * kWarp, width - 1));
      }
      return loaded;
    }
  }

  template <class T>
  __device__ static Values<Wide<T>, kCount> widened(const Loaded<T>& loaded) {
    if constexpr (kPacked) {
      return loaded.values();
    } else {
      Values<Wide<T>, kCount> values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = widen(loaded[i]);
      return values;
    }
  }

  template <class T>
  __device__ void write(T* row, const Values<Wide<T>, kCount>& values) const {
    if constexpr (kPacked) {
      if (first < width) store(row + first, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + i * kWarp < width) row[first + i * kWarp] = narrow<T>(values[i]);
      }
    }
  }
};

using OneColumn = Columns<1, false>;
using SpreadColumns = Columns<4, false>;
template <class T>
using PackedColumns = Columns<kPackSize<T>, true>;

// The terms of one item's entries. Unless kIndirect, they have neither rows nor weights.
template <class T, class Lane, bool kContested, bool kIndirect>
class Terms {
 public:
  using A = Wide<T>;
  using Total = Values<A, Lane::kCount>;
  using Loaded = typename Lane::template Loaded<T>;
  static constexpr int kRows = Lane::kRows;

  struct Entry {
    int id;
    bool has_row = true;
    A weight = 1, entrant_weight = 1;
    Loaded value = {}, entrant, peak;
  };

  __device__ Terms(const Entries<T>& p, Position at, Lane columns)
      : p_(p),
        columns_(columns),
        ids_(p.ids[at]),
        rows_(kIndirect ? or_null(p.rows, at) : nullptr),
        values_(or_null(p.values, at)),
        entrants_(p.contest.entrants[at]),
        peaks_(p.contest.peaks[at]),
        weights_(kIndirect ? or_null(p.weights, at) : nullptr),
        entrant_weights_(kIndirect ? or_null(p.contest.weights, at) : nullptr) {}

  __device__ int id(int j) const { return p_.checked(__ldg(ids_ + j)); }

  // Requests the entries first + i * step. Those from `end` on are dropped.
  template <int N>
  __device__ void fetch(int first, int step, int end, Entry (&entries)[N]) const {
    if constexpr (Lane::kCount == 1 && !kContested && N == kRows) {
      if (step == 1 && N <= end - first && are_packed_scalars()) return fetch_packs(first, entries);
    }
    int rows[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int j = min(first + i * step, end - 1);
      entries[i].id = __ldg(ids_ + j);
      rows[i] = rows_ ? __ldg(rows_ + j) : j;
      if (weights_) entries[i].weight = __ldg(weights_ + j);
      if (kContested && entrant_weights_) entries[i].entrant_weight = __ldg(entrant_weights_ + j);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      entries[i].has_row = !kIndirect || unsigned(rows[i]) < unsigned(p_.row_count);
      const int row = entries[i].has_row ? rows[i] : 0;
      if (has_values()) entries[i].value = columns_.read(values_, row);
      if constexpr (kContested) {
        const int id = max(p_.checked(entries[i].id), 0);
        entries[i].entrant = columns_.read(entrants_, p_.contest.is_reversed ? id : row);
        entries[i].peak = columns_.read(peaks_, p_.contest.is_reversed ? row : id);
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      entries[i].id = first + i * step < end ? p_.checked(entries[i].id) : kDropped;
    }
  }

  __device__ Total operator()(const Entry& entry) const {
    Total term = Lane::template widened<T>(entry.value);
    for (A& value : term.at) value = has_values() ? entry.weight * value : entry.weight;
    if constexpr (kContested) {
      const Total entrant = Lane::template widened<T>(entry.entrant);
      const Total peak = Lane::template widened<T>(entry.peak);
#pragma unroll
      for (int i = 0; i < Lane::kCount; ++i) {
        if (!Contest<T>::is_won(entry.entrant_weight, entrant[i], peak[i])) term[i] = 0;
      }
    }
    return term;
  }

 private:
  // Only counts go without, and they are of integers or of winners.
  __device__ bool has_values() const { return !(kContested || std::is_integral_v<T>) || values_; }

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
      entries[i].value[0] = Unwidened<T>::of(values[i]);
    }
  }

  const Entries<T>& p_;
  Lane columns_;
  const int32_t *ids_, *rows_;
  const T *values_, *entrants_, *peaks_;
  const A *weights_, *entrant_weights_;
};

// Combines the same column of a warp's teams.
template <class A, class Combine>
__device__ A reduce_teams(A value, int lanes, Combine combine) {
  for (int distance = lanes; distance < kWarp; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace jaxkern
