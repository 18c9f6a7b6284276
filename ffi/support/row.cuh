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

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

template <class A, int N, class Combine>
__device__ void reduce_lanes(Values<A, N>& values, int lanes, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], distance));
    }
  }
}

// Gives every thread of the team the same N results, combined in a fixed order.
template <class A, int N, class Combine>
__device__ Values<A, N> reduce_team(Values<A, N> values, A identity, Combine combine) {
  reduce_lanes(values, blockDim.x, combine);
  if (blockDim.x <= kWarp) return values;

  __shared__ A of_warp[N][kWarp];
  const int warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  __syncthreads();  // The previous reduction may still be reading.
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) of_warp[i][threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
  const int source = lane & ((1 << (32 - __clz(warps - 1))) - 1);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = source < warps ? of_warp[i][source] : identity;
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

// For kernels that pass over a row several times: each thread takes packs of kPack elements, and
// keeps kHeld of them in registers. With kHeld = 0 a row of any width is read again on each pass.
template <int kPackSize, int kHeldPacks>
struct RowLayout {
  static constexpr int kPack = kPackSize, kHeld = kHeldPacks, kSlots = kHeld ? kHeld : 1;

  // Calls visit(slot, column) for each of this thread's packs.
  template <class Visit>
  __device__ static void for_each(int width, Visit visit) {
    if constexpr (kHeld) {
#pragma unroll
      for (int slot = 0; slot < kHeld; ++slot) {
        const int column = (slot * blockDim.x + threadIdx.x) * kPack;
        if (column < width) visit(slot, column);
      }
    } else {
#pragma unroll 2
      for (int column = threadIdx.x * kPack; column < width; column += blockDim.x * kPack) {
        visit(0, column);
      }
    }
  }
};

// This thread's share of a row. A null row reads as zeros.
template <class T, class Layout>
class Row {
 public:
  __device__ Row(const T* data, int width) : data_(data) {
    if constexpr (Layout::kHeld) {
      Layout::for_each(data ? width : 0, [&](int slot, int column) {
        held_[slot] = load<Layout::kPack>(data + column);
      });
    }
  }

  __device__ Values<Wide<T>, Layout::kPack> operator()(int slot, int column) const {
    if (Layout::kHeld || !data_) return held_[slot].values();
    return load<Layout::kPack>(data_ + column).values();
  }

 private:
  const T* data_;
  Pack<T, Layout::kPack> held_[Layout::kSlots] = {};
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
