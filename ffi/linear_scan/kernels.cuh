// A scan in one pass over memory, with time as parallel as the channels.
//
// A block takes a tile of blockDim.x sequences by blockDim.y runs of kRun steps. It moves the tile
// through shared memory, so that global accesses follow the arrays while each thread scans a run.
// Runs are joined within the block, and tiles through lookback.cuh.
#pragma once

#include "linear_scan/lookback.cuh"
#include "linear_scan/problem.h"
#include "support/pass.h"

namespace jaxkern {

constexpr int kScanThreads = 256;
constexpr int kScanWarps = kScanThreads / kWarp;

// 32 KiB of shared memory a tile, so that several are on a multiprocessor and some can wait.
template <class A>
constexpr int kRun = 64 / sizeof(A);

template <class A>
struct Tiling {
  int64_t sequences;  // Items times channels.
  int tiles;          // Along time.
  unsigned strips;    // Tiles across the sequences.
  Affine<A>* nodes;   // [nodes, sequences]
  A* decay_parts;     // [items, tiles, channels]
};

template <class V>
__device__ V shuffle_up(V value, int distance) {
  auto words = bit_cast<Values<uint32_t, sizeof(V) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_up_sync(kAllLanes, word, distance);
  return bit_cast<V>(words);
}

template <class V>
struct Joined {
  V before, total;
};

// Joins the `own` values of the threads that share threadIdx.x, in the order of threadIdx.y.
template <class V, class Join>
__device__ Joined<V> join_runs(int width, V own, V identity, Join join,
                               V (&of_band)[kScanThreads]) {
  const int thread = threadIdx.y * width + threadIdx.x, lane = thread % kWarp;
  V before = identity;
  if (width < kWarp) {
    for (int distance = width; distance < kWarp; distance *= 2) {
      const V earlier = shuffle_up(own, distance);
      if (lane >= distance) own = join(earlier, own);
    }
    const V previous = shuffle_up(own, width);
    if (lane >= width) before = previous;
  }
  of_band[thread] = own;
  __syncthreads();
  // A band is a warp, or a row of the block if that is wider.
  const int band = max(kWarp, width);
  Joined<V> joined = {before, identity};
  for (int start = 0; start < kScanThreads; start += band) {
    if (start == (thread & -band)) joined.before = join(joined.total, before);
    joined.total = join(joined.total, of_band[start + band - width + threadIdx.x]);
  }
  return joined;
}

// kWidth is blockDim.x, or 0 for any. Knowing it turns most index arithmetic into constants.
template <class T, Pass kPass, int kWidth>
__global__ void __launch_bounds__(kScanThreads, 4)
    linear_scan_kernel(const LinearScan<T> p, const Tiling<Wide<T>> tiling) {
  using A = Wide<T>;
  using Map = Affine<A>;
  constexpr int R = kRun<A>;
  constexpr bool kBackward = kPass == Pass::kGradient;
  __shared__ Map
      maps[(R + 1) * kScanThreads];  // A row of padding after each run spreads the banks.
  __shared__ Map of_band[kScanThreads];
  __shared__ Map of_level[kScanWarps][kWarp];

  const int width = kWidth ? kWidth : blockDim.x,
            height = kWidth ? kScanThreads / kWidth : blockDim.y;
  const int tile = blockIdx.x / tiling.strips;
  const int64_t first_sequence = int64_t{blockIdx.x % tiling.strips} * width;
  const bool is_live = first_sequence + threadIdx.x < tiling.sequences;
  const Position lane =
      Batch{p.batch.size(), p.channels}.locate(is_live ? first_sequence + threadIdx.x : 0);
  const Position at = p.batch.locate(lane.group);
  const int channel = lane.item;
  const auto of_channel = [&](const Items<const A>& x) { return x ? x[at][channel] : A(0); };

  // For global memory, this thread has every height-th step of the tile from `first`.
  const int first = tile * height * R + threadIdx.y;
  const int left = is_live ? p.steps - first : 0;
  const int later = p.reverse ? -p.channels : p.channels;  // From one t to the next.
  const int64_t start = p.offset(kBackward ? p.steps - 1 - first : first) + channel;
  const auto offset = [&](int i) { return int64_t{kBackward ? -later : later} * (i * height); };
  const auto has = [&](int i) { return i * height < left; };
  const auto is_t0 = [&](int i) {
    return kBackward ? i * height == left - 1 : i == 0 && first == 0;
  };
  const auto map_at = [&](int i) -> Map& {
    // R and height are powers of two, so the two terms can be padded apart.
    const auto padded = [](unsigned step) { return step + step / R; };
    return maps[(padded(i * height) + padded(threadIdx.y)) * width + threadIdx.x];
  };
  const auto fetch = [&](const Items<const T>& x, int64_t shift, auto wanted) {
    Values<Unwidened<T>, R> values = {};
    if (!x) return values;
    const T* const from = pinned(x[at] + start + shift);
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (has(i) && wanted(i)) values[i] = Unwidened<T>::load(from + offset(i));
    }
    return values;
  };
  const auto always = [](int) { return true; };
  const auto fetch_previous_h = [&] {
    return fetch(p.h, -later, [&](int i) { return !is_t0(i); });
  };

  const A decay = of_channel(p.decay), initial = of_channel(p.initial);
  const auto a = fetch(p.a, kBackward ? later : 0, [&](int i) { return !kBackward || i || first; });
  const auto source = fetch(p.source, 0, always);
#pragma unroll
  for (int i = 0; i < R; ++i)
    map_at(i) = {!has(i) ? A(1) : p.a ? widen(a[i]) : decay, widen(source[i])};
  if (kPass == Pass::kTangent && (p.tangent.a || p.tangent.decay)) {
    const auto d_a = fetch(p.tangent.a, 0, always), h = fetch_previous_h();
    const A d_decay = of_channel(p.tangent.decay);
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (has(i)) map_at(i).shift += (widen(d_a[i]) + d_decay) * (is_t0(i) ? initial : widen(h[i]));
    }
  }
  __syncthreads();

  Map* const run = &maps[threadIdx.y * (R + 1) * width + threadIdx.x];
  Map own = run[0];
#pragma unroll
  for (int i = 1; i < R; ++i) own = own.then(run[i * width]);
  const Joined<Map> runs =
      join_runs(width, own, Map::identity(), [](Map f, Map g) { return f.then(g); }, of_band);

  A state = kBackward ? A(0) : kPass == Pass::kValue ? initial : of_channel(p.tangent.initial);
  if (tiling.tiles > 1) {  // Then a tile is at most a warp wide.
    const int thread = threadIdx.y * width + threadIdx.x, level = thread / kWarp;
    const int levels = 1 + (31 - __clz(tile | 1)) / kTreeBits;
    if (level < levels && thread % kWarp < width && is_live) {
      const ScanTree<A> tree(tiling.nodes + first_sequence + threadIdx.x, tiling.sequences,
                             tiling.tiles, tile);
      of_level[level][threadIdx.x] = tree.exchange(level, runs.total);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = is_live ? levels : 0; i > 0; --i) state = of_level[i - 1][threadIdx.x](state);
  }

  Values<Unwidened<T>, R> h = {};
  if (kBackward && (p.gradient.a || p.gradient.decay)) h = fetch_previous_h();
  state = runs.before(state);
#pragma unroll
  for (int i = 0; i < R; ++i) run[i * width].shift = state = run[i * width](state);
  __syncthreads();

  T *out = pinned(p.out[at] + start), *d_a = pinned(p.gradient.a[at] + start);
  A d_decay = 0;
#pragma unroll
  for (int i = 0; i < R; ++i) {
    if (!has(i)) break;
    const A result = map_at(i).shift;
    if (!kBackward || p.out) out[offset(i)] = narrow<T>(result);
    if constexpr (kBackward) {
      const A term = result * (is_t0(i) ? initial : widen(h[i]));
      if (p.gradient.a) d_a[offset(i)] = narrow<T>(term);
      d_decay += term;
    }
  }
  if constexpr (kBackward) {
    if (p.gradient.initial && left > 0 && (left - 1) % height == 0 && left <= R * height) {
      const A a0 = p.a ? widen(p.a[at][p.offset(0) + channel]) : decay;
      p.gradient.initial[at][channel] = a0 * map_at((left - 1) / height).shift;
    }
    if (p.gradient.decay) {
      const auto add = [](Map f, Map g) { return Map{f.scale, f.shift + g.shift}; };
      const A sum = join_runs(width, Map{1, d_decay}, Map::identity(), add, of_band).total.shift;
      if (threadIdx.y == 0 && is_live) {
        tiling.decay_parts[(lane.group * tiling.tiles + tile) * p.channels + channel] = sum;
      }
    }
  }
}

}  // namespace jaxkern
