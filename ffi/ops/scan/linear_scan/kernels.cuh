// All three passes of the linear recurrence, as a single-pass scan over affine maps h -> a h + b.
//
// A block takes a tile of blockDim.x sequences by blockDim.y runs of kStepsPerThread steps. Each
// thread composes one run, a block-wide scan combines the runs, and lookback.cuh gives the state
// that enters the tile. Each thread then replays its run from its own incoming state.
//
// Shared memory: the tile's maps, [steps, sequences], so that global accesses are coalesced while
// each thread scans consecutive steps. A row of padding follows each run.
#pragma once

#include "common/pass.h"
#include "ops/scan/linear_scan/lookback.cuh"
#include "ops/scan/linear_scan/problem.h"

namespace jaxkern::scan {

constexpr int kScanThreads = 256;
constexpr int kScanWarps = kScanThreads / kWarpSize;

// 32 KiB of shared memory a tile, so that several are on a multiprocessor and some can wait.
template <class A>
constexpr int kStepsPerThread = 64 / sizeof(A);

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
  for (uint32_t& word : words.at) word = __shfl_up_sync(kFullMask, word, distance);
  return bit_cast<V>(words);
}

template <class V>
struct ScanResult {
  V before, total;
};

// An exclusive scan along threadIdx.y, for each threadIdx.x, and its total.
template <class V, class Join>
__device__ ScanResult<V> block_scan(int width, V local, V identity, Join combine,
                                    V (&warp_totals)[kScanThreads]) {
  const int thread = threadIdx.y * width + threadIdx.x, lane = thread % kWarpSize;
  V before = identity;
  if (width < kWarpSize) {
    for (int distance = width; distance < kWarpSize; distance *= 2) {
      const V earlier = shuffle_up(local, distance);
      if (lane >= distance) local = combine(earlier, local);
    }
    const V previous = shuffle_up(local, width);
    if (lane >= width) before = previous;
  }
  warp_totals[thread] = local;
  __syncthreads();
  // Totals are combined by warp, or by row of the block if that is wider.
  const int unit = max(kWarpSize, width);
  ScanResult<V> result = {before, identity};
  for (int start = 0; start < kScanThreads; start += unit) {
    if (start == (thread & -unit)) result.before = combine(result.total, before);
    result.total = combine(result.total, warp_totals[start + unit - width + threadIdx.x]);
  }
  return result;
}

// kWidth is blockDim.x, or 0 for any. Knowing it turns most index arithmetic into constants.
template <class T, Pass kPass, int kWidth>
__global__ void __launch_bounds__(kScanThreads, 4)
    linear_scan_kernel(const LinearScan<T> p, const Tiling<Accum<T>> tiling) {
  using A = Accum<T>;
  using Map = Affine<A>;
  constexpr int R = kStepsPerThread<A>;
  constexpr bool kBackward = kPass == Pass::kGradient;
  __shared__ Map maps[(R + 1) * kScanThreads];
  __shared__ Map warp_totals[kScanThreads];
  __shared__ Map level_prefixes[kScanWarps][kWarpSize];

  const int width = kWidth ? kWidth : blockDim.x;
  const int height = kWidth ? kScanThreads / kWidth : blockDim.y;
  const int tile = blockIdx.x / tiling.strips;
  const int64_t first_sequence = int64_t{blockIdx.x % tiling.strips} * width;
  const bool is_valid = first_sequence + threadIdx.x < tiling.sequences;
  const Position lane =
      Batch{p.batch.size(), p.channels}.locate(is_valid ? first_sequence + threadIdx.x : 0);
  const Position at = p.batch.locate(lane.group);
  const int channel = lane.item;
  const auto channel_value = [&](const Items<const A>& x) { return x ? x[at][channel] : A(0); };

  // For global memory, this thread has every height-th step of the tile from `first`.
  const int first = tile * height * R + threadIdx.y;
  const int remaining = is_valid ? p.steps - first : 0;
  const int step_stride = p.reverse ? -p.channels : p.channels;  // From one t to the next.
  const int64_t start = p.offset(kBackward ? p.steps - 1 - first : first) + channel;
  const auto offset = [&](int i) {
    return int64_t{kBackward ? -step_stride : step_stride} * (i * height);
  };
  const auto has = [&](int i) { return i * height < remaining; };
  const auto is_t0 = [&](int i) {
    return kBackward ? i * height == remaining - 1 : i == 0 && first == 0;
  };
  const auto map_at = [&](int i) -> Map& {
    // R and height are powers of two, so the two terms can be padded apart.
    const auto padded = [](unsigned step) { return step + step / R; };
    return maps[(padded(i * height) + padded(threadIdx.y)) * width + threadIdx.x];
  };
  const auto fetch = [&](const Items<const T>& x, int64_t shift, auto wanted) {
    Values<RawElement<T>, R> values = {};
    if (!x) return values;
    const T* const from = keep_in_register(x[at] + start + shift);
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (has(i) && wanted(i)) values[i] = RawElement<T>::load(from + offset(i));
    }
    return values;
  };
  const auto always = [](int) { return true; };
  const auto fetch_previous_h = [&] {
    return fetch(p.h, -step_stride, [&](int i) { return !is_t0(i); });
  };

  const A decay = channel_value(p.decay);
  const auto decay_at = [&](int t) { return p.a ? widen(p.a[at][p.offset(t) + channel]) : decay; };
  A initial = channel_value(p.initial);
  if (kBackward && !is_finite(initial)) initial = state_before(decay_at(0), initial);
  const auto a =
      fetch(p.a, kBackward ? step_stride : 0, [&](int i) { return !kBackward || i || first; });
  const auto source = fetch(p.source, 0, always);
  Map* const run = &maps[threadIdx.y * (R + 1) * width + threadIdx.x];
  if constexpr (kBackward) {
    // The map that follows that of step t has a[t], and so shows a reset to d_a[t]. The padding
    // takes that place at the end of a run.
    const int last = max(p.steps - (tile * height + int(threadIdx.y) + 1) * R, 0);
    run[R * width] = Map::of_step(decay_at(last), 0);
  }
#pragma unroll
  for (int i = 0; i < R; ++i) {
    map_at(i) = Map::of_step(!has(i) ? A(1) : p.a ? widen(a[i]) : decay, widen(source[i]));
  }
  if (kPass == Pass::kTangent && (p.tangent.a || p.tangent.decay)) {
    const auto d_a = fetch(p.tangent.a, 0, always), h = fetch_previous_h();
    const A d_decay = channel_value(p.tangent.decay);
#pragma unroll
    for (int i = 0; i < R; ++i) {
      if (!has(i)) break;
      const A before = is_t0(i) ? initial : widen(h[i]);
      Map& map = map_at(i);
      map.shift += (widen(d_a[i]) + d_decay) * (map.resets() && !is_finite(before) ? A(0) : before);
    }
  }
  __syncthreads();

  Map local = run[0];
#pragma unroll
  for (int i = 1; i < R; ++i) local = local.then(run[i * width]);
  const ScanResult<Map> runs = block_scan(
      width, local, Map::identity(), [](Map f, Map g) { return f.then(g); }, warp_totals);

  A state = kBackward ? A(0) : kPass == Pass::kValue ? initial : channel_value(p.tangent.initial);
  if (tiling.tiles > 1) {  // Then a tile is at most a warp wide.
    const int thread = threadIdx.y * width + threadIdx.x, level = thread / kWarpSize;
    const int levels = 1 + (31 - __clz(tile | 1)) / kTreeBits;
    if (level < levels && thread % kWarpSize < width && is_valid) {
      const ScanTree<A> tree(tiling.nodes + first_sequence + threadIdx.x, tiling.sequences,
                             tiling.tiles, tile);
      level_prefixes[level][threadIdx.x] = tree.exchange(level, runs.total);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = is_valid ? levels : 0; i > 0; --i) {
      state = level_prefixes[i - 1][threadIdx.x](state);
    }
  }

  Values<RawElement<T>, R> h = {};
  if (kBackward && (p.gradient.a || p.gradient.decay)) h = fetch_previous_h();
  state = runs.before(state);
#pragma unroll
  for (int i = 0; i < R; ++i) {
    state = run[i * width](state);
    run[i * width].shift = state;
    // From here on, a scale of 0 says that d_a[t] ignores an h[t-1] that is not finite.
    if (kBackward) run[i * width].scale = run[(i + 1) * width].resets() ? A(0) : state;
  }
  __syncthreads();

  T *out = keep_in_register(p.out[at] + start), *d_a = keep_in_register(p.gradient.a[at] + start);
  A d_decay = 0;
#pragma unroll
  for (int i = 0; i < R; ++i) {
    if (!has(i)) break;
    const A result = map_at(i).shift;
    if (!kBackward || p.out) out[offset(i)] = narrow<T>(result);
    if constexpr (kBackward) {
      const A before = is_t0(i) ? initial : widen(h[i]);
      const A term = result * (map_at(i).scale == A(0) && !is_finite(before) ? A(0) : before);
      if (p.gradient.a) d_a[offset(i)] = narrow<T>(term);
      d_decay += term;
    }
  }
  if constexpr (kBackward) {
    if (p.gradient.initial && remaining > 0 && (remaining - 1) % height == 0 &&
        remaining <= R * height) {
      const A first_result = map_at((remaining - 1) / height).shift;
      p.gradient.initial[at][channel] = weighted(decay_at(0), first_result);
    }
    if (p.gradient.decay) {
      const auto add = [](Map f, Map g) { return Map{f.scale, f.shift + g.shift}; };
      const A sum =
          block_scan(width, Map{1, d_decay}, Map::identity(), add, warp_totals).total.shift;
      if (threadIdx.y == 0 && is_valid) {
        tiling.decay_parts[(lane.group * tiling.tiles + tile) * p.channels + channel] = sum;
      }
    }
  }
}

}  // namespace jaxkern::scan
