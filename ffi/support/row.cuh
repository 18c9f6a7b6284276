// The one row reduction, and the ways to walk a row.
//
// A team of blockDim.x threads works on a row. It is a power of two up to a warp, and then the
// block holds blockDim.y teams, or it is a whole block. Every thread of a block must reach each
// reduction: a team with no row left walks one of width 0.
#pragma once

#include <algorithm>
#include <bit>

#include "support/pack.cuh"

namespace jaxkern {

// Combines runs of `lanes` lanes, rounded up to a power of two.
template <class A, int N, class Combine>
__device__ void reduce_lanes(Values<A, N>& values, int lanes, Combine combine) {
  const auto exchange = [&](int distance) {
#pragma unroll
    for (A& value : values.at) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  };
  if (lanes >= kWarp) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) exchange(distance);
  } else {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) exchange(distance);
  }
}

// Gives every thread of the team the same N results, combined in a fixed order.
template <class A, int N, class Combine>
__device__ Values<A, N> reduce_team(Values<A, N> values, A identity, Combine combine) {
  reduce_lanes(values, blockDim.x, combine);
  if (blockDim.x <= kWarp) return values;

  __shared__ Values<A, N> of_warp[kWarp];
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  __syncthreads();  // The previous reduction may still be reading.
  if (lane == 0) of_warp[threadIdx.x / kWarp] = values;
  __syncthreads();
  const int source = lane & (kAllLanes >> __clz(warps - 1));
  for (A& value : values.at) value = identity;
  if (source < warps) values = of_warp[source];
  reduce_lanes(values, warps, combine);
  return values;
}

template <class A, int N>
__device__ Values<A, N> team_sum(Values<A, N> values) {
  return reduce_team(values, A{0}, [](A a, A b) { return a + b; });
}

template <class A>
__device__ A team_sum(A value) {
  return team_sum(Values<A, 1>{value})[0];
}

template <class A>
__device__ A team_max(A value) {
  return reduce_team(Values<A, 1>{value}, value, [](A a, A b) { return fmax(a, b); })[0];
}

// The block for teams of about `threads` threads, `most` at most.
inline dim3 team_block(int64_t threads, int most, int small_block = 128) {
  if (threads > kWarp) return dim3(std::min<int64_t>(ceil_div(threads, kWarp) * kWarp, most));
  const unsigned team = std::bit_ceil(static_cast<unsigned>(threads));
  return dim3(team, small_block / team);
}

__device__ inline int64_t team_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// This thread's share of the rows of some width, for kernels that pass over a row several times.
//
// It takes packs of kPack elements and keeps kHeld of them in registers; with kHeld = 0 a row of
// any width is read again on each pass. A pack's elements are kSpread apart: 1 moves it with one
// instruction, but needs aligned rows of whole packs. Otherwise kSpread threads interleave their
// packs, so that single elements are still coalesced.
// Hints to the caches help only if a team's loads cover whole lines.
template <int kPackSize, int kHeldPacks, int kSpreadSize = 1, bool kHintsCaches = false>
struct Share {
  static constexpr int kPack = kPackSize, kHeld = kHeldPacks, kSpread = kSpreadSize;
  static constexpr bool kHinted = kHintsCaches;
  static constexpr int kSlots = kHeld ? kHeld : 1;

  int width;

  __device__ static int step() { return blockDim.x * kPack; }
  __device__ static int column_of(int slot) {
    return slot * step() + threadIdx.x / kSpread * kSpread * kPack + threadIdx.x % kSpread;
  }

  // Calls visit(slot, column) for each pack that starts inside the row.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    if constexpr (kHeld) {
#pragma unroll
      for (int slot = 0; slot < kHeld; ++slot) {
        if (column_of(slot) < width) visit(slot, column_of(slot));
      }
    } else {
#pragma unroll 1
      for (int column = column_of(0); column < width; column += step()) visit(0, column);
    }
  }

  // Whether element i of such a pack is inside too. Those that are not read as 0.
  __device__ bool has(int column, int i) const {
    return kSpread == 1 || i * kSpread < width - column;
  }

  template <class T>
  __device__ Pack<T, kPack> read(const T* row, int column) const {
    constexpr Reuse kReuse = kHeld && kHinted ? Reuse::kNone : Reuse::kLikely;
    if constexpr (kSpread == 1) return load<kPack, kReuse>(row + column);
    const T* first = pinned(row + column);
    Values<T, kPack> elements = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (has(column, i)) elements[i] = load<1>(first + i * kSpread).words[0];
    }
    return bit_cast<Pack<T, kPack>>(elements);
  }

  template <class T>
  __device__ void write(T* row, int column, const Values<Wide<T>, kPack>& values) const {
    if constexpr (kSpread == 1) return store(row + column, values);
    T* first = pinned(row + column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (has(column, i)) first[i * kSpread] = narrow<T>(values[i]);
    }
  }

  // Calls use(i, value) for each element of a pack of `row`, unless the row is null.
  template <class T, class Use>
  __device__ void with(const T* row, int column, Use use) const {
    if (!row) return;
    if constexpr (kSpread == 1) {
      const auto values = load<kPack>(row + column).values();
#pragma unroll
      for (int i = 0; i < kPack; ++i) use(i, values[i]);
    } else {
      const T* first = pinned(row + column);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (has(column, i)) use(i, load<1>(first + i * kSpread).values()[0]);
      }
    }
  }
};

// The elements of one row in a thread's share. A null row reads as zeros if it may be absent.
template <class T, class Share>
class Row {
 public:
  __device__ Row(const T* data, Share share, bool may_be_absent = false)
      : data_(data), share_{may_be_absent && !data ? 0 : share.width} {
    // No branch between the loads, so that all of them are in flight together.
#pragma unroll
    for (int slot = 0; slot < Share::kHeld; ++slot) {
      const int column = Share::column_of(slot);
      if (Share::kSpread > 1 || column < share_.width) held_[slot] = share_.read(data, column);
    }
  }

  __device__ const T* data() const { return data_; }

  // Stops the compiler from keeping the last pass's widened values, in twice the registers.
  __device__ void forget_widening() {
#pragma unroll
    for (auto& pack : held_) {
      for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
    }
  }

  __device__ Values<Wide<T>, Share::kPack> operator()(int slot, int column) const {
    if (Share::kHeld || share_.width == 0) return held_[slot].values();
    return share_.read(data_, column).values();
  }

 private:
  const T* data_;
  Share share_;
  Pack<T, Share::kPack> held_[Share::kSlots] = {};
};

// Asks L2 for a row that the team will load next. Unlike a load, this takes no registers.
template <class T>
__device__ void prefetch_row(const T* row, int width) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int column = threadIdx.x * kLine; column < width; column += blockDim.x * kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
  }
}

// How many packs each thread of `stream_row` requests before it uses the first.
constexpr int kPacksInFlight = 4;

// For kernels that pass over a row once, whatever its alignment. Calls use(column, fetched) with
// the result of fetch.operator()<N>(column), where N is kPack, or 1 at the row's ragged ends.
template <int kPack, class T, class Fetch, class Use>
__device__ void stream_row(const T* row, int width, Fetch fetch, Use use) {
  const int past_boundary = reinterpret_cast<uintptr_t>(row) / sizeof(T) % kPack;
  const int begin = min(width, (kPack - past_boundary) % kPack);
  const int end = width - (width - begin) % kPack;
  const int step = blockDim.x * kPack;

  for (int first = begin + threadIdx.x * kPack; first < end; first += kPacksInFlight * step) {
    decltype(fetch.template operator()<kPack>(0)) fetched[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + i * step < end) fetched[i] = fetch.template operator()<kPack>(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + i * step < end) use(first + i * step, fetched[i]);
    }
  }
  if constexpr (kPack > 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < begin + width - end; i += blockDim.x) {
      const int column = i < begin ? i : end + i - begin;
      use(column, fetch.template operator()<1>(column));
    }
  }
}

}  // namespace jaxkern
