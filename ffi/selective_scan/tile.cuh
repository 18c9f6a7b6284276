// How the selective scan's kernels divide the work and move a tile.
//
// A block takes 32 channels by a slab of 4 * kOwn states through a chunk of time. Four threads
// share a channel, each with kOwn states in registers. Inputs pass through shared memory a tile of
// steps at a time, with the next tile already in flight.
#pragma once

#include "selective_scan/problem.h"
#include "support/pack.cuh"

namespace jaxkern {

constexpr int kStrip = 32;  // Channels a block.
constexpr int kQuad = 4;    // Threads a channel.
constexpr int kStripThreads = kStrip * kQuad;
constexpr int kStripWarps = kStripThreads / kWarp;
// The blocks that a multiprocessor has registers for.
constexpr int kValueBlocks = 4, kDerivativeBlocks = 3;

template <class T>
struct Division {
  unsigned strips, slabs, chunks;
  int chunk_tiles;
  // With several slabs, sums over states are finished by a second kernel. These are for y or its
  // tangent, or for d_x and d_dt.
  PartialSums<T> first, second;
  // With several chunks, what each does to the state that enters it: [items, chunks, d, n].
  float2* summaries;
};

// A summary's decay where a segment starts inside the chunk, so that the state is dropped.
constexpr float kDropsState = -1;

// 2^(dt * rate). Just under 1 the hardware's result is 3e-8 too low on average, which a long memory
// adds up. The offset cancels that at no cost, and is too small to move 2^0.
__device__ inline float decay_of(float dt, float rate) {
  return power_of_two(fmaf(dt, rate, 4e-8f));
}

// A thread's place in the problem.
template <class T, int kOwn>
struct Place {
  using States = Values<float, kOwn>;
  static constexpr int kSlab = kQuad * kOwn;

  const SelectiveScan<T>& p;
  const Division<T>& division;
  int strip, slab, chunk;
  int64_t item;
  Position at;
  int begin, end;    // Tiles.
  int quad, column;  // Within the channel, and within the strip.
  int swizzle = 0;   // Register i holds state i ^ swizzle of this thread's.

  __device__ Place(const SelectiveScan<T>& p, const Division<T>& division, unsigned chunks,
                   int first_chunk)
      : p(p), division(division) {
    unsigned index = blockIdx.x;
    strip = index % division.strips, index /= division.strips;
    slab = index % division.slabs, index /= division.slabs;
    chunk = first_chunk + index % chunks;
    item = index / chunks;
    at = p.batch.locate(item);
    begin = chunk * division.chunk_tiles;
    end = min(p.tiles, begin + division.chunk_tiles);
    // Shared memory serves a wide read twice as fast if lanes 1 or 2 apart want the same address.
    // So bits 1 and 2 of the lane pick states and the others a channel: both kinds of read qualify.
    quad = threadIdx.x >> 1 & 3;
    column = (threadIdx.x >> 3 << 1) + (threadIdx.x & 1);
  }

  __device__ int channel() const { return strip * kStrip + column; }

  // Calls visit(i, state) for each register that holds a real state.
  template <class Visit>
  __device__ void for_states(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int state = slab * kSlab + quad * kOwn + (i ^ swizzle);
      if (channel() < p.channels && state < p.states) visit(i, state);
    }
  }

  // This thread's part of a [channels, states] array whose elements `element(index)` gives.
  template <class Element>
  __device__ States gather(Element element) const {
    States values = {};
    for_states(
        [&](int i, int state) { values[i] = element(int64_t{channel()} * p.states + state); });
    return values;
  }

  __device__ States read(const Items<const float>& from) const {
    return gather([&](int64_t index) { return from ? from[at][index] : 0; });
  }

  __device__ void write(float* to, const States& values) const {
    for_states([&](int i, int state) { to[int64_t{channel()} * p.states + state] = values[i]; });
  }

  // A in base 2, for the hardware's exponential.
  __device__ States rates() const {
    return gather([&](int64_t index) { return p.rate(at.group, index) * kLog2E; });
  }

  // Calls visit(i, address) for this thread's states in one of an item's checkpoints.
  template <class F, class Visit>
  __device__ void for_checkpoint(F* checkpoints, int tile, Visit visit) const {
    F* const first = pinned(checkpoints + int64_t{tile} * p.states * p.channels + channel());
    for_states([&](int i, int state) { visit(i, first + int64_t{state} * p.channels); });
  }

  __device__ States restore(const float* checkpoints, int tile) const {
    States h = {};
    for_checkpoint(checkpoints, tile, [&](int i, const float* from) { h[i] = __ldg(from); });
    return h;
  }

  __device__ float2* summary(int of_chunk) const {
    return division.summaries + (item * division.chunks + of_chunk) * p.channels * p.states;
  }

  // `elapsed` is the chunk's sum of dt.
  __device__ void summarize(const States& added, const States& rate, float elapsed,
                            bool drops) const {
    for_states([&](int i, int state) {
      summary(chunk)[int64_t{channel()} * p.states + state] = {
          drops ? kDropsState : power_of_two(rate[i] * elapsed), added[i]};
    });
  }

  // Takes `h` through the chunks from `first` up to this one, in steps of `direction`.
  __device__ States carry(States h, int first, int direction) const {
    const float2* maps = summary(first) + int64_t{channel()} * p.states;
#pragma unroll 4
    for (int left = (chunk - first) * direction; left > 0; --left) {
      Values<float2, kOwn> map = {};
      for_states([&](int i, int state) { map[i] = __ldg(maps + state); });
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        h[i] = map[i].x == kDropsState ? map[i].y : map[i].x * h[i] + map[i].y;
      maps += int64_t{direction} * p.channels * p.states;
    }
    return h;
  }

  __device__ int steps_in(int tile) const { return min(kTileSteps, p.steps - tile * kTileSteps); }

  // Those of this lane's step and the one before. Comparing them here would wait for the loads.
  __device__ int2 segment_ids(int tile) const {
    const int t = tile * kTileSteps + threadIdx.x % kTileSteps;
    if (!p.segment_ids || t == 0 || t >= p.steps) return {};
    return {__ldg(p.segment_ids[at] + t - 1), __ldg(p.segment_ids[at] + t)};
  }
};

// One item's arrays. A block keeps these in shared memory: registers are scarce, and working an
// address out again for each tile costs as much as several steps of the scan.
template <class T>
struct Series {
  const T *x, *dt, *B, *C;

  __device__ static Series of(const ScanInputs<T>& in, Position at) {
    return {in.x[at], in.dt[at], in.B[at], in.C[at]};
  }
};

// Where a sum over states goes: the result, or this slab's part of it, or nowhere.
template <class T>
struct Destination {
  T* whole;
  float* part;

  __device__ static Destination of(const PartialSums<T>& sums, int64_t item, int slab) {
    if (!sums) return {};
    if (sums.count == 1) return {sums.total + item * sums.width, nullptr};
    return {nullptr, sums.part(item * sums.count + slab)};
  }
};

// One thread's elements of a tile of kWidth columns of a [steps, width] array. A warp covers
// whole rows, so accesses are coalesced at any alignment.
template <int kWidth>
class TileCells {
 public:
  static constexpr int kCount = ceil_div(kTileSteps * kWidth, kStripThreads);  // Consecutive steps.

  __device__ TileCells(int steps, int width, int first_column)
      : steps_(first_column + column() < width && row(0) < kTileSteps ? steps - row(0) : 0),
        width_(width),
        offset_(int64_t{row(0)} * width + first_column + column()) {}

  __device__ static int column() { return threadIdx.x % kWidth; }
  __device__ static int row(int i) { return threadIdx.x / kWidth * kCount + i; }

  // Calls visit(i, address) for those that are inside the array.
  template <class U, class Visit>
  __device__ void for_each(U* array, int tile, Visit visit) const {
    const int left = steps_ - tile * kTileSteps;
    U* const first = pinned(array + (offset_ + int64_t{tile * kTileSteps} * width_));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) visit(i, first + int64_t{width_} * i);
    }
  }

  template <class T>
  __device__ Values<Unwidened<T>, kCount> read(const T* array, int tile) const {
    Values<Unwidened<T>, kCount> values = {};
    for_each(array, tile, [&](int i, const T* from) { values[i] = Unwidened<T>::load(from); });
    return values;
  }

  template <class T>
  __device__ Values<Unwidened<T>, kCount> read_or_zeros(const T* array, int tile) const {
    return array ? read(array, tile) : Values<Unwidened<T>, kCount>{};
  }

  template <class T, class Value>
  __device__ void write(const Destination<T>& to, int tile, Value value) const {
    if (T* whole = to.whole) {
      for_each(whole, tile, [&](int i, T* cell) { *cell = narrow<T>(value(i)); });
    } else if (float* part = to.part) {
      for_each(part, tile, [&](int i, float* cell) { *cell = value(i); });
    }
  }

 private:
  int steps_, width_;
  int64_t offset_;
};

// A strip's u = dt * x and dt, laid out so that one read gives two steps.
class StepFactors {
 public:
  __device__ float2 operator()(int t, int column) const {
    const float4 pair = pairs_[t / 2][column];
    return t % 2 ? float2{pair.z, pair.w} : float2{pair.x, pair.y};
  }

  // Stores factors(i) for this thread's cells.
  template <class Factors>
  __device__ void fill(Factors factors) {
    using Cells = TileCells<kStrip>;
#pragma unroll
    for (int i = 0; i < Cells::kCount; i += 2) {
      const float2 even = factors(i), odd = factors(i + 1);
      pairs_[Cells::row(i) / 2][Cells::column()] = {even.x, even.y, odd.x, odd.y};
    }
  }

 private:
  float4 pairs_[kTileSteps / 2][kStrip];
};

// What is unusual about a tile. Most have nothing, and take a path with no tests.
struct Irregularities {
  int steps;
  unsigned starts;  // Bit i: a segment starts at step i.

  __device__ Irregularities(int steps, int2 segment_ids)
      : steps(steps), starts(__ballot_sync(kAllLanes, segment_ids.x != segment_ids.y)) {}

  template <class Body>
  __device__ void dispatch(Body body) const {
    if (steps == kTileSteps && starts == 0) return body.template operator()<false>();
    body.template operator()<true>();
  }
};

}  // namespace jaxkern
