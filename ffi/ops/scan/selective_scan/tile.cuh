// How the selective scan's kernels divide the work and move a tile.
//
// A block takes 32 channels by some of their states through a chunk of time, and keeps those in
// registers. Except in backward.cuh, each channel has four threads. Inputs pass through shared
// memory one tile of 16 steps at a time, with the loads of the next tile already in flight.
//
// Time is split into chunks only if there are too few sequences to fill the card. A first launch
// then writes each chunk's summary, the affine map that it applies to the incoming state.
//
// A gradient whose partial sums would be large runs in windows of time, one launch after another.
#pragma once

#include <algorithm>

#include "cuda/pack.cuh"
#include "ops/scan/selective_scan/problem.h"

namespace jaxkern::scan {

constexpr int kBlockChannels = 32;
constexpr int kThreadsPerChannel = 4;
constexpr int kBlockThreads = kBlockChannels * kThreadsPerChannel;
constexpr int kBlockWarps = kBlockThreads / kWarpSize;
constexpr int kCommonStatesPerThread = 4;  // One is enough for up to 4 states per channel.
// The blocks that a multiprocessor has registers for.
constexpr int resident_scan_blocks(bool is_one_recurrence, int states_per_thread) {
  return is_one_recurrence && states_per_thread <= 4 ? 4 : 3;
}
constexpr int kResidentGradientBlocks = 3;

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
  // For backward.cuh: the slices of a block's states, and which rows can be copied in packs.
  int slices = 1;
  bool are_channels_aligned = false, are_states_aligned = false;
};

// A summary's decay where a segment starts inside the chunk, so that the state is dropped.
constexpr float kResetsState = -1;

// 2^(dt * rate). Just under 1 the hardware's result is 3e-8 too low on average, which adds up over
// a long memory. The offset cancels that at no cost, and is too small to move 2^0.
__device__ inline float decay_factor(float dt, float rate) {
  return exp2_approx(fmaf(dt, rate, 4e-8f));
}

// Which of a block's channels and states a thread has in register i.
//
// Shared memory serves a wide read twice as fast if lanes 1 or 2 apart want the same address. So
// bits 1 and 2 of the lane pick states and the others a channel: both kinds of read qualify.
template <int kStatesPerThread>
struct OneChannel {
  static constexpr int kCount = kStatesPerThread, kBlockStates = kThreadsPerChannel * kCount;

  __device__ static int state_lane() { return threadIdx.x >> 1 & 3; }
  __device__ static int column(int) { return (threadIdx.x >> 3 << 1) + (threadIdx.x & 1); }
  __device__ static int state(int i) { return state_lane() * kCount + i; }
};

// The channels, states and chunk that a thread works on.
template <class T, class Map>
struct ThreadContext {
  using States = Values<float, Map::kCount>;

  const SelectiveScan<T>& p;
  const WorkSplit<T>& split;
  int channel_block, state_block, chunk;
  int64_t item;
  Position at;
  int begin, end;  // Tiles.
  int first_state;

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
    first_state = state_block * split.slices * Map::kBlockStates;
  }

  __device__ ThreadContext slice(int index) const {
    ThreadContext moved = *this;
    moved.first_state += index * Map::kBlockStates;
    return moved;
  }

  __device__ int channel(int i) const { return channel_block * kBlockChannels + Map::column(i); }

  // Calls visit(i, channels, states) for each register that holds a real state, with its distances
  // from register 0.
  template <class Visit>
  __device__ void for_states(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Map::kCount; ++i) {
      if (channel(i) < p.channels && first_state + Map::state(i) < p.states) {
        visit(i, Map::column(i) - Map::column(0), Map::state(i) - Map::state(0));
      }
    }
  }

  // Calls visit(i, index) with their places in a [channels, states] array.
  template <class Visit>
  __device__ void for_indices(Visit visit) const {
    const int64_t first = int64_t{channel(0)} * p.states + first_state + Map::state(0);
    for_states([&](int i, int channels, int states) {
      visit(i, first + int64_t{channels} * p.states + states);
    });
  }

  // This thread's part of such an array, whose elements `element(index)` gives.
  template <class Element>
  __device__ States gather(Element element) const {
    States values = {};
    for_indices([&](int i, int64_t index) { values[i] = element(index); });
    return values;
  }

  __device__ States read(const Items<const float>& from) const {
    return gather([&](int64_t index) { return from ? from[at][index] : 0; });
  }

  __device__ void write(float* to, const States& values) const {
    for_indices([&](int i, int64_t index) { to[index] = values[i]; });
  }

  // A in base 2, for the hardware's exponential.
  __device__ States rates() const {
    return gather([&](int64_t index) { return p.rate(at.group, index) * kLog2E; });
  }

  // Calls visit(i, address) for this thread's states in one of an item's checkpoints.
  template <class F, class Visit>
  __device__ void for_checkpoint(F* checkpoints, int tile, Visit visit) const {
    const int64_t row = int64_t{tile} * p.states + (first_state + Map::state(0));
    F* const first = keep_in_register(checkpoints + (row * p.channels + channel(0)));
    for_states([&](int i, int channels, int states) {
      visit(i, first + uint64_t(states) * unsigned(p.channels) + channels);
    });
  }

  __device__ States restore(const float* checkpoints, int tile) const {
    States h = {};
    for_checkpoint(checkpoints, tile, [&](int i, const float* from) { h[i] = __ldg(from); });
    return h;
  }

  __device__ float2* summary(int chunk_index) const {
    return split.summaries + (item * split.chunks + chunk_index) * p.channels * p.states;
  }

  // `dt_sum` is the chunk's sum of dt, for this thread's one channel.
  __device__ void summarize(const States& increment, const States& rate, float dt_sum,
                            bool resets) const {
    for_indices([&](int i, int64_t index) {
      summary(chunk)[index] = {resets ? kResetsState : exp2_approx(rate[i] * dt_sum), increment[i]};
    });
  }

  // Takes `h` through the chunks from `first` up to this one, in steps of `direction`.
  __device__ States propagate(States h, int first, int direction) const {
    const float2* maps =
        summary(first) + int64_t{channel(0)} * p.states + first_state + Map::state(0);
#pragma unroll(Map::kCount > 4 ? 1 : 4)
    for (int remaining = (chunk - first) * direction; remaining > 0; --remaining) {
      Values<float2, Map::kCount> map = {};
      for_states([&](int i, int channels, int states) {
        map[i] = __ldg(maps + int64_t{channels} * p.states + states);
      });
#pragma unroll
      for (int i = 0; i < Map::kCount; ++i) {
        h[i] = fmaf(map[i].x, map[i].x == kResetsState ? 0 : h[i], map[i].y);
      }
      maps += int64_t{direction} * p.channels * p.states;
    }
    return h;
  }

  __device__ int steps_in(int tile) const { return min(kTileSteps, p.steps - tile * kTileSteps); }

  // The ids of this lane's step and the one before. Comparing them here would wait for the loads.
  __device__ int2 segment_ids(const int32_t* ids, int tile) const {
    const int t = tile * kTileSteps + threadIdx.x % kTileSteps;
    if (!p.segment_ids || t == 0 || t >= p.steps) return {};
    return {__ldg(ids + t - 1), __ldg(ids + t)};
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
  using Elements = TileElements<kBlockChannels>;

 public:
  __device__ float2 operator()(int t, int column) const {
    const float4 pair = pairs_[t / 2][column];
    return t % 2 ? float2{pair.z, pair.w} : float2{pair.x, pair.y};
  }

  // What this thread stored for its element i.
  __device__ float2 own(int i) const {
    const float4 pair = pairs_[Elements::row(0) / 2 + i / 2][Elements::column()];
    return i % 2 ? float2{pair.z, pair.w} : float2{pair.x, pair.y};
  }

  // Stores inputs(i) for this thread's elements.
  template <class Inputs>
  __device__ void fill(Inputs inputs) {
#pragma unroll
    for (int i = 0; i < Elements::kCount; i += 2) {
      const float2 even = inputs(i), odd = inputs(i + 1);
      pairs_[Elements::row(i) / 2][Elements::column()] = {even.x, even.y, odd.x, odd.y};
    }
  }

 private:
  float4 pairs_[kTileSteps / 2][kBlockChannels];
};

// A tile of B or C. The packs that a channel's threads read at once are adjacent.
template <int kStatesPerThread>
class StateInputs {
  static constexpr int kPack = std::min(kStatesPerThread, 4), kPacks = kStatesPerThread / kPack;
  using Elements = TileElements<kThreadsPerChannel * kStatesPerThread>;

 public:
  __device__ Values<float, kStatesPerThread> operator()(int t, int state_lane) const {
    Values<Pack<float, kPack>, kPacks> own;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) own[i] = packs_[t][i][state_lane];
    return bit_cast<Values<float, kStatesPerThread>>(own);
  }

  template <class T>
  __device__ void fill(const Values<RawElement<T>, Elements::kCount>& loaded) {
    const int state_lane = Elements::column() / kStatesPerThread,
              own = Elements::column() % kStatesPerThread;
#pragma unroll
    for (int i = 0; i < Elements::kCount; ++i) {
      if (kStatesPerThread == 1 && Elements::row(i) >= kTileSteps) break;
      packs_[Elements::row(i)][own / kPack][state_lane].words[own % kPack] = widen(loaded[i]);
    }
  }

 private:
  Pack<float, kPack> packs_[kTileSteps][kPacks][kThreadsPerChannel];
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

}  // namespace jaxkern::scan
