// How the selective scan's kernels divide the work and move a tile.
//
// A block takes 32 channels by 4 * kStatesPerThread states through a chunk of time. Each channel
// has four threads, which keep its states in registers. Inputs pass through shared memory one tile
// of 16 steps at a time, with the loads of the next tile already in flight.
//
// Time is split into chunks only if there are too few sequences to fill the card. A first launch
// then writes each chunk's summary, the affine map that it applies to the incoming state.
//
// A gradient whose partial sums would be large runs in windows of time, one launch after another.
#pragma once

#include "cuda/pack.cuh"
#include "ops/scan/selective_scan/problem.h"

namespace jaxkern {

constexpr int kBlockChannels = 32;
constexpr int kThreadsPerChannel = 4;
constexpr int kBlockThreads = kBlockChannels * kThreadsPerChannel;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;
// The blocks that a multiprocessor has registers for.
constexpr int resident_scan_blocks(bool is_one_recurrence, int states_per_thread) {
  return is_one_recurrence && states_per_thread <= 4 ? 4 : 3;
}

template <class T>
struct WorkSplit {
  unsigned channel_blocks, state_blocks, chunks;
  int chunk_tiles;
  // With several state blocks, sums over states are finished by a second kernel. These are for y or
  // its tangent, or for d_x and d_dt.
  PartialSums<T> first, second;
  // With several chunks, what each does to the state that enters it: [items, chunks, d, n].
  float2* summaries;
  // Where this launch's window starts. The partial sums over states and channels cover only that.
  int first_tile = 0;
};

// A summary's decay where a segment starts inside the chunk, so that the state is dropped.
constexpr float kResetsState = -1;

// 2^(dt * rate). Just under 1 the hardware's result is 3e-8 too low on average, which adds up over
// a long memory. The offset cancels that at no cost, and is too small to move 2^0.
__device__ inline float decay_factor(float dt, float rate) {
  return exp2_approx(fmaf(dt, rate, 4e-8f));
}

// The channel, states and chunk that a thread works on.
template <class T, int kStatesPerThread>
struct ThreadContext {
  using States = Values<float, kStatesPerThread>;
  static constexpr int kBlockStates = kThreadsPerChannel * kStatesPerThread;

  const SelectiveScan<T>& p;
  const WorkSplit<T>& split;
  int channel_block, state_block, chunk;
  int64_t item;
  Position at;
  int begin, end;          // Tiles.
  int state_lane, column;  // Within the channel, and within the block.
  int swizzle = 0;         // Register i holds state i ^ swizzle of this thread's.

  __device__ ThreadContext(const SelectiveScan<T>& p, const WorkSplit<T>& split, unsigned chunks,
                           int first_chunk)
      : p(p), split(split) {
    unsigned index = blockIdx.x;
    channel_block = index % split.channel_blocks;
    index /= split.channel_blocks;
    state_block = index % split.state_blocks;
    index /= split.state_blocks;
    chunk = first_chunk + index % chunks;
    item = index / chunks;
    at = p.batch.locate(item);
    begin = split.first_tile + chunk * split.chunk_tiles;
    end = min(p.tiles, begin + split.chunk_tiles);
    // Shared memory serves a wide read twice as fast if lanes 1 or 2 apart want the same address.
    // So bits 1 and 2 of the lane pick states and the others a channel: both kinds of read qualify.
    state_lane = threadIdx.x >> 1 & 3;
    column = (threadIdx.x >> 3 << 1) + (threadIdx.x & 1);
  }

  __device__ int channel() const { return channel_block * kBlockChannels + column; }

  // Calls visit(i, state) for each register that holds a real state.
  template <class Visit>
  __device__ void for_states(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kStatesPerThread; ++i) {
      const int state = state_block * kBlockStates + state_lane * kStatesPerThread + (i ^ swizzle);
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
    F* const first =
        keep_in_register(checkpoints + int64_t{tile} * p.states * p.channels + channel());
    for_states([&](int i, int state) { visit(i, first + int64_t{state} * p.channels); });
  }

  __device__ States restore(const float* checkpoints, int tile) const {
    States h = {};
    for_checkpoint(checkpoints, tile, [&](int i, const float* from) { h[i] = __ldg(from); });
    return h;
  }

  __device__ float2* summary(int chunk_index) const {
    return split.summaries + (item * split.chunks + chunk_index) * p.channels * p.states;
  }

  // `dt_sum` is the chunk's sum of dt.
  __device__ void summarize(const States& increment, const States& rate, float dt_sum,
                            bool resets) const {
    for_states([&](int i, int state) {
      summary(chunk)[int64_t{channel()} * p.states + state] = {
          resets ? kResetsState : exp2_approx(rate[i] * dt_sum), increment[i]};
    });
  }

  // Takes `h` through the chunks from `first` up to this one, in steps of `direction`.
  __device__ States propagate(States h, int first, int direction) const {
    const float2* maps = summary(first) + int64_t{channel()} * p.states;
#pragma unroll 4
    for (int remaining = (chunk - first) * direction; remaining > 0; --remaining) {
      Values<float2, kStatesPerThread> map = {};
      for_states([&](int i, int state) { map[i] = __ldg(maps + state); });
#pragma unroll
      for (int i = 0; i < kStatesPerThread; ++i) {
        h[i] = map[i].x == kResetsState ? map[i].y : map[i].x * h[i] + map[i].y;
      }
      maps += int64_t{direction} * p.channels * p.states;
    }
    return h;
  }

  __device__ int steps_in(int tile) const { return min(kTileSteps, p.steps - tile * kTileSteps); }

  // The ids of this lane's step and the one before. Comparing them here would wait for the loads.
  __device__ int2 segment_ids(int tile) const {
    const int t = tile * kTileSteps + threadIdx.x % kTileSteps;
    if (!p.segment_ids || t == 0 || t >= p.steps) return {};
    return {__ldg(p.segment_ids[at] + t - 1), __ldg(p.segment_ids[at] + t)};
  }
};

// One item's arrays. A block keeps these in shared memory: registers are scarce, and recomputing an
// address for each tile costs as much as several steps of the scan.
template <class T>
struct SequencePointers {
  const T *x, *dt, *B, *C;

  __device__ static SequencePointers of(const ScanInputs<T>& in, Position at) {
    return {in.x[at], in.dt[at], in.B[at], in.C[at]};
  }
};

// Where a sum over states goes: the result, or this state block's part of it, or nowhere.
template <class T>
struct Destination {
  T* whole;
  float* part;

  // `skipped` is the number of elements before the window.
  __device__ static Destination of(const PartialSums<T>& sums, int64_t item, int state_block,
                                   int64_t skipped = 0) {
    if (!sums) return {};
    if (sums.count == 1) return {sums.total_of(item) - skipped, nullptr};
    return {nullptr, sums.part(item * sums.count + state_block) - skipped};
  }
};

// One thread's elements of a tile of kWidth columns of a [steps, width] array. A warp covers
// whole rows, so accesses are coalesced at any alignment.
template <int kWidth>
class TileElements {
 public:
  static constexpr int kCount = ceil_div(kTileSteps * kWidth, kBlockThreads);  // Consecutive steps.

  __device__ TileElements(int steps, int width, int first_column)
      : steps_(first_column + column() < width && row(0) < kTileSteps ? steps - row(0) : 0),
        width_(width),
        offset_(int64_t{row(0)} * width + first_column + column()) {}

  __device__ static int column() { return threadIdx.x % kWidth; }
  __device__ static int row(int i) { return threadIdx.x / kWidth * kCount + i; }

  // Calls visit(i, address) for those that are inside the array.
  template <class U, class Visit>
  __device__ void for_each(U* array, int tile, Visit visit) const {
    const int remaining = steps_ - tile * kTileSteps;
    U* const first = keep_in_register(array + (offset_ + int64_t{tile * kTileSteps} * width_));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < remaining) visit(i, first + int64_t{width_} * i);
    }
  }

  template <class T>
  __device__ Values<RawElement<T>, kCount> read(const T* array, int tile) const {
    Values<RawElement<T>, kCount> values = {};
    for_each(array, tile, [&](int i, const T* from) { values[i] = RawElement<T>::load(from); });
    return values;
  }

  template <class T>
  __device__ Values<RawElement<T>, kCount> read_or_zeros(const T* array, int tile) const {
    return array ? read(array, tile) : Values<RawElement<T>, kCount>{};
  }

  template <class T, class Value>
  __device__ void write(const Destination<T>& to, int tile, Value value) const {
    if (T* whole = to.whole) {
      for_each(whole, tile, [&](int i, T* element) { *element = narrow<T>(value(i)); });
    } else if (float* part = to.part) {
      for_each(part, tile, [&](int i, float* element) { *element = value(i); });
    }
  }

 private:
  int steps_, width_;
  int64_t offset_;
};

// A block's u = dt * x and dt, laid out so that one read gives two steps.
class StepInputs {
 public:
  __device__ float2 operator()(int t, int column) const {
    const float4 pair = pairs_[t / 2][column];
    return t % 2 ? float2{pair.z, pair.w} : float2{pair.x, pair.y};
  }

  // Stores inputs(i) for this thread's elements.
  template <class Inputs>
  __device__ void fill(Inputs inputs) {
    using Elements = TileElements<kBlockChannels>;
#pragma unroll
    for (int i = 0; i < Elements::kCount; i += 2) {
      const float2 even = inputs(i), odd = inputs(i + 1);
      pairs_[Elements::row(i) / 2][Elements::column()] = {even.x, even.y, odd.x, odd.y};
    }
  }

 private:
  float4 pairs_[kTileSteps / 2][kBlockChannels];
};

// Where segments start, or the sequence ends, in a tile. Most have neither, and skip those tests.
struct TileBoundaries {
  int steps;
  unsigned starts;  // Bit i: a segment starts at step i.

  __device__ TileBoundaries(int steps, int2 segment_ids)
      : steps(steps), starts(__ballot_sync(kFullMask, segment_ids.x != segment_ids.y)) {}

  template <class Body>
  __device__ void dispatch(Body body) const {
    if (steps == kTileSteps && starts == 0) return body.template operator()<false>();
    body.template operator()<true>();
  }
};

}  // namespace jaxkern
