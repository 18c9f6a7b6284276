// The selective scan's gradient. With u = dt * x and g the gradient of h, going back in time,
//
//   g[t] = decay[t+1] * g[t+1] + d_y[t] * C[t],   z[t] = g[t] * decay[t] * h[t-1]
//
//   over states:    d_u = sum g * B,    d_x = d_u * dt,   d_dt = d_u * x + sum z * A
//   over channels:  d_B = sum g * u,    d_C = sum d_y * h
//   over time:      d_A = sum z * dt
//
// tile.cuh describes the division of work. Tiles are visited last to first, by backward_walk.cuh.
// A block takes its states in slices of 16, one after another for each tile. The slices share the
// tile's inputs by channel, and add up their sums over states.
//
// The walk leaves no registers for loads in flight, so inputs come by cp.async.
//
// Shared memory: GradientMemory, and then each thread's registers for each slice.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/scan/selective_scan/backward_walk.cuh"

namespace jaxkern::scan {

constexpr int kMaxSlices = 4;  // Three blocks still fit a multiprocessor's shared memory.

// A part of a matrix, as it is in global memory.
template <class U, int kRows, int kColumns, int kPadding = 0>
struct alignas(kPackBytes) RawTile {
  U at[kRows][kColumns + kPadding];

  // kThreads threads copy `rows` by `columns` elements, and zeros for the rest. Rows that are not
  // aligned go through registers, and the others arrive later.
  template <int kThreads>
  __device__ void load(const U* from, int stride, int rows, int columns, bool is_aligned) {
    if (is_aligned) {
      for_pieces<kThreads, kPackSize<U>>(
          from, stride, rows, columns,
          [&](int, U& to, const U* source, bool exists) { cp_async(&to, source, exists); });
      return;
    }
    Values<U, kRows * kColumns / kThreads> values = {};
    for_pieces<kThreads, 1>(from, stride, rows, columns,
                            [&](int i, U&, const U* source, bool exists) {
                              if (exists) values[i] = *source;
                            });
    for_pieces<kThreads, 1>(from, stride, rows, columns,
                            [&](int i, U& to, const U*, bool) { to = values[i]; });
  }

 private:
  template <int kThreads, int kPiece, class Visit>
  __device__ void for_pieces(const U* from, int stride, int rows, int columns, Visit visit) {
    constexpr int kAcross = kColumns / kPiece, kDown = kThreads / kAcross;
    const int row = threadIdx.x % kThreads / kAcross, column = threadIdx.x % kAcross * kPiece;
    from = keep_in_register(from + (int64_t{row} * stride + column));
    if (column >= columns) rows = 0;
#pragma unroll
    for (int i = 0; i < kRows / kDown; ++i, from += int64_t{kDown} * stride) {
      visit(i, at[row + i * kDown][column], from, row + i * kDown < rows);
    }
  }
};

template <class T>
struct GradientMemory {
  enum { kX, kDt, kCotangent };
  enum { kB, kC };
  WalkMemory walk;
  RawTile<T, kTileSteps, kBlockChannels> by_channel[3];
  RawTile<T, kTileSteps, kSliceStates> by_state[2];
  RawTile<float, kSliceStates, kBlockChannels, kPackSize<float>> checkpoint;
  QuadPack x[kBlockThreads];  // For each thread's TileElements.

  // Registers are scarce, so the block's pointers are here too.
  const T *channel_inputs[3], *state_inputs[2];
  const float* checkpoints;
  const int32_t* ids;
  Destination<T> d_x, d_dt;
  float* channel_parts[2];
};

// What a block with several slices has besides. Each pack belongs to one thread.
struct SliceMemory {
  QuadPack d_u[kBlockThreads], d_exponent[kBlockThreads];  // Of the slices so far.
  struct {
    QuadPack rate[kBlockThreads], g[kBlockThreads], d_A[kBlockThreads];
  } waiting[kMaxSlices - 1];  // A queue of the other slices' registers.
};

template <class T>
size_t gradient_shared_bytes(int slices) {
  return sizeof(GradientMemory<T>) + (slices > 1 ? sizeof(SliceMemory) : 0);
}

// The sum of part(i) for each i under kParts.
template <int kParts, class Part>
__device__ Quad sum_parts(Part part) {
  Quad sum = part(0).values();
#pragma unroll
  for (int i = 1; i < kParts; ++i) {
    const QuadPack term = part(i);
#pragma unroll
    for (int r = 0; r < 4; ++r) sum[r] += term.words[r];
  }
  return sum;
}

template <class T, class Map>
__global__ void __launch_bounds__(kBlockThreads, kResidentGradientBlocks)
    selective_scan_backward_kernel(const __grid_constant__ SelectiveScan<T> p,
                                   const __grid_constant__ WorkSplit<T> split) {
  using Elements = TileElements<kBlockChannels>;
  using StateElements = TileElements<kSliceStates>;
  using Memory = GradientMemory<T>;
  using States = Values<float, Map::kCount>;
  constexpr bool kHasFewStates = Map::kBlockStates < kSliceStates;
  Memory& shared = *dynamic_shared_memory<Memory>();
  SliceMemory& by_slice = *reinterpret_cast<SliceMemory*>(&shared + 1);

  const ThreadContext<T, Map> thread(p, split, split.chunks, 0);
  const int slices =
      kHasFewStates ? 1 : min(split.slices, (p.states - thread.first_state - 1) / kSliceStates + 1);
  const int first_channel = thread.channel_block * kBlockChannels;
  const Elements by_channel(p.steps, p.channels, first_channel);
  if (threadIdx.x == 0) {
    shared.channel_inputs[Memory::kX] = p.in.x[thread.at] + first_channel;
    shared.channel_inputs[Memory::kDt] = p.in.dt[thread.at] + first_channel;
    shared.channel_inputs[Memory::kCotangent] =
        (p.cotangent.y ? p.cotangent.y : p.in.x)[thread.at] + first_channel;
    shared.state_inputs[Memory::kB] = p.in.B[thread.at];
    shared.state_inputs[Memory::kC] = p.in.C[thread.at];
    shared.checkpoints = p.saved[thread.at] + first_channel;
    shared.ids = p.segment_ids[thread.at];
    const int64_t skipped = int64_t{split.first_tile} * kTileSteps;
    shared.d_x =
        Destination<T>::of(split.first, thread.item, thread.state_block, skipped * p.channels);
    shared.d_dt =
        Destination<T>::of(split.second, thread.item, thread.state_block, skipped * p.channels);
    const int64_t part = thread.item * split.channel_blocks + thread.channel_block;
    shared.channel_parts[0] = p.gradient.B ? p.gradient.B.part(part) - skipped * p.states : nullptr;
    shared.channel_parts[1] = p.gradient.C ? p.gradient.C.part(part) - skipped * p.states : nullptr;
  }
  __syncthreads();

  // The first three warps each copy an input by channel, and the last those by state.
  const auto load = [&](int tile, int slice) {
    const int warp = threadIdx.x / kWarpSize, step = tile * kTileSteps;
    const int state = thread.slice(slice).first_state, channels = p.channels - first_channel;
    if (warp == kBlockWarps - 1) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        shared.by_state[i].template load<kWarpSize>(
            shared.state_inputs[i] + (int64_t{step} * p.states + state), p.states, p.steps - step,
            p.states - state, split.are_states_aligned);
      }
    } else if (slice == 0) {
      const int steps = warp == Memory::kCotangent && !p.cotangent.y ? 0 : p.steps - step;
      shared.by_channel[warp].template load<kWarpSize>(
          shared.channel_inputs[warp] + int64_t{step} * p.channels, p.channels, steps, channels,
          split.are_channels_aligned);
    }
    shared.checkpoint.template load<kBlockThreads>(
        shared.checkpoints + (int64_t{tile} * p.states + state) * p.channels, p.channels,
        p.states - state, channels, split.are_channels_aligned);
  };
  load(thread.end - 1, 0);
  int2 ids = thread.segment_ids(shared.ids, thread.end - 1);

  States rate, g, d_A;
  int queue_head = 0;
  // The slice in registers joins the queue, and the next one takes its place.
  const auto rotate = [&] {
    if (slices == 1) return;
    const auto swap = [](States& registers, QuadPack* packs) {
      using Own = Pack<float, Map::kCount>;
      Own& own = reinterpret_cast<Own&>(packs[threadIdx.x]);
      const Own waiting = own;
      own = Own::from_values(registers);
      registers = waiting.values();
    };
    auto& head = by_slice.waiting[queue_head];
    swap(rate, head.rate), swap(g, head.g), swap(d_A, head.d_A);
    if (++queue_head == slices - 1) queue_head = 0;
  };
#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    const auto states = thread.slice(slice);
    rate = states.rates();
    g = states.propagate(states.read(p.cotangent.state), split.chunks - 1, -1);
    d_A = {};
    rotate();
  }
  cp_async_wait_all();
  __syncthreads();

  for (int tile = thread.end - 1, slice = 0; tile >= thread.begin;) {
    WalkMemory& walk = shared.walk;
    if (slice == 0) {
      Quad x, dt, d_y;
#pragma unroll
      for (int i = 0; i < Elements::kCount; ++i) {
        const auto read = [&](int input) {
          return widen(shared.by_channel[input].at[Elements::row(i)][Elements::column()]);
        };
        x[i] = read(Memory::kX), dt[i] = read(Memory::kDt), d_y[i] = read(Memory::kCotangent);
      }
      walk.u_dt.fill([&](int i) { return float2{x[i] * dt[i], dt[i]}; });
      shared.x[threadIdx.x] = QuadPack::from_values(x);
#pragma unroll
      for (int i = 0; i < Elements::kCount; i += 2) {
        walk.d_y[Elements::row(i) / 2][Elements::column()] = {d_y[i], d_y[i + 1]};
      }
    }
    const int pair = StateElements::row(0) / 2, state = StateElements::column();
    Quad B_C;
#pragma unroll
    for (int i = 0; i < 4; ++i) B_C[i] = widen(shared.by_state[i % 2].at[2 * pair + i / 2][state]);
    States checkpoint;
#pragma unroll
    for (int r = 0; r < Map::kCount; ++r) {
      checkpoint[r] = shared.checkpoint.at[Map::state(r)][Map::column(r)];
    }
    walk.B[pair][state] = {B_C[0], B_C[2]};
    walk.C[pair][state] = {B_C[1], B_C[3]};
    const TileBoundaries boundaries(thread.steps_in(tile), ids);
    __syncthreads();

    const bool is_last = slice == slices - 1;
    const int next_tile = tile - is_last, next_slice = is_last ? 0 : slice + 1;
    if (next_tile >= thread.begin) {
      load(next_tile, next_slice);
      ids = thread.segment_ids(shared.ids, next_tile);
    }
    boundaries.dispatch([&]<bool kHasBoundaries>() {
      const States term = walk_tile<Map, kHasBoundaries>(walk, boundaries, rate, checkpoint, g);
#pragma unroll
      for (int r = 0; r < Map::kCount; ++r) d_A[r] += term[r];
    });
    rotate();
    cp_async_wait_all();
    __syncthreads();

    Quad by_step =
        sum_parts<kChannelParts>([&](int i) { return walk.over_channels(pair, i, state); });
#pragma unroll
    for (int distance = Map::kBlockStates; distance < kSliceStates; distance *= 2) {
      for (float& sum : by_step.at) sum += __shfl_xor_sync(kFullMask, sum, distance);
    }
    Quad d_u, d_exponent;
#pragma unroll
    for (int i = 0; i < Elements::kCount; i += 2) {
      const Quad sums = sum_parts<kStateParts>([&](int part) {
        return walk.over_states(Elements::row(i) / 2, part, Elements::column());
      });
      d_u[i] = sums[0], d_exponent[i] = sums[1], d_u[i + 1] = sums[2], d_exponent[i + 1] = sums[3];
    }
    if (slice > 0) {
      const QuadPack earlier_u = by_slice.d_u[threadIdx.x],
                     earlier = by_slice.d_exponent[threadIdx.x];
#pragma unroll
      for (int i = 0; i < Elements::kCount; ++i) {
        d_u[i] += earlier_u.words[i];
        d_exponent[i] += earlier.words[i];
      }
    }
    if (is_last) {
      const QuadPack x = shared.x[threadIdx.x];
      Quad d_x, d_dt;
#pragma unroll
      for (int i = 0; i < Elements::kCount; ++i) {
        d_x[i] = d_u[i] * walk.u_dt.own(i).y;
        d_dt[i] = d_u[i] * x.words[i] + d_exponent[i] * (1 / kLog2E);
      }
      by_channel.write(shared.d_x, tile, [&](int i) { return d_x[i]; });
      by_channel.write(shared.d_dt, tile, [&](int i) { return d_dt[i]; });
    } else {
      by_slice.d_u[threadIdx.x] = QuadPack::from_values(d_u);
      by_slice.d_exponent[threadIdx.x] = QuadPack::from_values(d_exponent);
    }
    const StateElements by_state(p.steps, p.states, thread.slice(slice).first_state);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (!shared.channel_parts[which]) continue;
      by_state.for_each(shared.channel_parts[which], tile,
                        [&](int i, float* to) { *to = by_step[2 * i + which]; });
    }
    tile = next_tile, slice = next_slice;
  }

#pragma unroll 1
  for (int slice = 0; slice < slices; ++slice) {
    const auto states = thread.slice(slice);
    if (p.gradient.A) {
      float* const part = p.gradient.A.part(thread.item * split.chunks + thread.chunk);
      if (split.chunks == 1 && thread.end < p.tiles) {  // A later window has left its sum there.
        const States later = states.gather([&](int64_t index) { return part[index]; });
#pragma unroll
        for (int r = 0; r < Map::kCount; ++r) d_A[r] += later[r];
      }
      states.write(part, d_A);
    }
    if (p.gradient.initial && thread.chunk == 0) states.write(p.gradient.initial[thread.at], g);
    rotate();
  }
}

}  // namespace jaxkern::scan
