// Rounds a tile for one orientation or for both, and reads it once.
//
// A thread has 8 x 8 elements, and 16 lanes have whole rows. Shared memory has each warp's maxima
// of the columns, and the transposed codes on their way to whole lines of global memory.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/experts/activation.cuh"
#include "ops/experts/fp8/problem.h"

namespace jaxkern::experts {

constexpr int kPatchSize = 8, kPatches = kFp8Step / kPatchSize;
constexpr int kRoundingWarps = kPatches * kPatches / kWarpSize;

// The largest magnitude so far. Compared as bits, a NaN is the largest of all.
struct Largest {
  uint32_t bits = 0x05000000;  // 2^-117, whose factor is still finite.

  __device__ void add(float x) { bits = max(bits, __float_as_uint(x) & 0x7fffffff); }
  __device__ void add(Largest other) { bits = max(bits, other.bits); }
  __device__ void add_lanes(int first_bit, int end) {
#pragma unroll
    for (int bit = first_bit; bit < end; bit *= 2) {
      bits = max(bits, __shfl_xor_sync(kFullMask, bits, bit));
    }
  }
  __device__ float scale() const { return __uint_as_float(bits) * (1.f / 448); }
  __device__ float factor() const { return 448 / __uint_as_float(bits); }
};

// The power of two that a column's scale maps to 128. Any other one gives the same rounding, but
// for tiny elements. So a column that is not far smaller than the tile's largest takes that one's.
__device__ inline float column_unit(Largest own, Largest of_tile) {
  constexpr uint32_t kExponent = 0x7f800000, kMaxDistance = 8 << 23;
  const bool is_near = of_tile.bits - own.bits <= kMaxDistance || own.bits == Largest().bits;
  return __uint_as_float((is_near && of_tile.bits < kExponent ? of_tile : own).bits & kExponent);
}

struct RoundingMemory {
  uint2 codes[kFp8Step][kPatches];
  Largest maxima[kRoundingWarps][kFp8Step], of_warps[kRoundingWarps];
  float factors[kFp8Step];
};

template <class Element>
__device__ uint2 eight_codes(Element element) {
  const auto word = [&](int i) {
    return to_float8_pair<false>(element(i), element(i + 1)) |
           to_float8_pair<false>(element(i + 2), element(i + 3)) << 16;
  };
  return {word(0), word(4)};
}

template <class T>
using Patch = Values<Pack<T, kPatchSize>, kPatchSize>;

// Where a block's tile is, and a thread's patch in it.
struct RoundedTile {
  Position at;
  int index, column_tile;
  RowSpan span;

  __device__ static int down() { return threadIdx.x / kPatches; }
  __device__ static int across() { return threadIdx.x % kPatches; }
  __device__ int64_t row() const { return span.start + down() * kPatchSize; }
  __device__ int rows() const { return span.size - down() * kPatchSize; }
  __device__ int column() const { return column_tile * kFp8Step + across() * kPatchSize; }

  // Calls visit(i, address, exists) for each row of the patch.
  template <class T, class Visit>
  __device__ void for_rows(const T* matrix, int columns, Visit visit) const {
    const T* const first = matrix + row() * columns + column();
#pragma unroll
    for (int i = 0; i < kPatchSize; ++i) {
      visit(i, first + int64_t{i} * columns, i < rows() && column() < columns);
    }
  }
};

template <class Config, class T>
__device__ void round_tile(const RoundToFp8<T>& p, RoundedTile where, const Patch<T>& patch) {
  RoundingMemory& shared = *dynamic_shared_memory<RoundingMemory>();
  const auto [at, tile, column_tile, span] = where;
  const int down = where.down(), across = where.across(), warp = threadIdx.x / kWarpSize;
  const int first_column = column_tile * kFp8Step, column = where.column(), rows = where.rows();
  const int64_t row = where.row();
  Values<float, kPatchSize> x[kPatchSize];
#pragma unroll
  for (int i = 0; i < kPatchSize; ++i) x[i] = patch[i].values();

  Largest of_tile;
  if constexpr (Config::kIsWeight) {
#pragma unroll
    for (int i = 0; i < kPatchSize * kPatchSize; ++i)
      of_tile.add(x[i / kPatchSize][i % kPatchSize]);
    of_tile.add_lanes(1, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) shared.of_warps[warp] = of_tile;
    __syncthreads();
#pragma unroll
    for (const Largest largest : shared.of_warps) of_tile.add(largest);
  }

  if constexpr (Config::kKeepsRows) {
#pragma unroll
    for (int i = 0; i < kPatchSize; ++i) {
      Largest largest = of_tile;
      if constexpr (!Config::kIsWeight) {
#pragma unroll
        for (const float value : x[i].at) largest.add(value);
        largest.add_lanes(1, kPatches);
      }
      if (i >= rows) continue;
      const float factor = largest.factor();
      *reinterpret_cast<uint2*>(p.codes[at] + (row + i) * p.column_tiles * kFp8Step + column) =
          eight_codes([&](int j) { return x[i][j] * factor; });
      if (across == i)
        p.scales[at][int64_t{column_tile} * p.tiles.rows + row + i] = largest.scale();
    }
  }

  if constexpr (Config::kTransposes) {
    if constexpr (!Config::kIsWeight) {
#pragma unroll
      for (int j = 0; j < kPatchSize; ++j) {
        Largest largest;
#pragma unroll
        for (const auto& values : x) largest.add(values[j]);
        largest.add_lanes(kPatches, kWarpSize);
        if (down % 2 == 0) shared.maxima[warp][across * kPatchSize + j] = largest;
        of_tile.add(largest);
      }
      of_tile.add_lanes(1, kPatches);
      if (threadIdx.x % kWarpSize == 0) shared.of_warps[warp] = of_tile;
      __syncthreads();
    }
    if (const int own = threadIdx.x; own < kFp8Step) {
      float scale = of_tile.scale(), factor = of_tile.factor();
      if constexpr (!Config::kIsWeight) {
        Largest largest;
#pragma unroll
        for (int i = 0; i < kRoundingWarps; ++i) {
          largest.add(shared.maxima[i][own]);
          of_tile.add(shared.of_warps[i]);
        }
        const float unit = column_unit(largest, of_tile);
        scale = unit / 128, factor = 128 / unit;
      }
      shared.factors[own] = factor;
      if (first_column + own < p.columns) {
        p.transposed_scales[at][int64_t{tile} * p.columns + first_column + own] = scale;
      }
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kPatchSize; ++j) {
      const float factor = shared.factors[across * kPatchSize + j];
      shared.codes[across * kPatchSize + j][down ^ across] =
          eight_codes([&](int i) { return x[i][j] * factor; });
    }
    __syncthreads();
    const int64_t to = first_column + down * kPatchSize;
#pragma unroll
    for (int j = 0; j < kPatchSize && to < p.columns; ++j) {
      E4m3* const line = p.transposed_codes[at] + ((to + j) * p.tiles.groups + tile) * kFp8Step;
      reinterpret_cast<uint2*>(line)[across] = shared.codes[down * kPatchSize + j][down ^ across];
    }
  }
}

constexpr int kRoundingThreads = kRoundingWarps * kWarpSize;

// An activation's cotangent, and any second argument, wait in shared memory.
template <class Config>
constexpr Block kRoundToFp8Block = {kRoundingThreads,
                                    sizeof(RoundingMemory) + kHasActivation<Config> *
                                                                 Config::kParts * kRoundingThreads *
                                                                 sizeof(Patch<typename Config::T>),
                                    2};

// A block has the same tile of each of the activation's arguments.
template <class Config>
JAXKERN_KERNEL round_to_fp8(const RoundToFp8<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kParts = Config::kParts;
  const int across = p.column_tiles / kParts, rest = blockIdx.x / across;
  const Position at = p.tiles.batch.locate(rest / p.tiles.groups);
  const int index = rest % p.tiles.groups;
  const RowSpan span = p.tiles.of(at, index);
  if (span.size == 0) return;
  const auto tile = [&](int part) {
    return RoundedTile{at, index, int(blockIdx.x % across + part * across), span};
  };

  using Row = Pack<T, kPatchSize>;
  const auto waiting = [](int part, int i) -> Row& {
    Row* const rows = reinterpret_cast<Row*>(dynamic_shared_memory<RoundingMemory>() + 1);
    return rows[(part * kPatchSize + i) * kRoundingThreads + threadIdx.x];
  };
  if constexpr (kHasActivation<Config>) {
    static_assert(sizeof(Row) == kPackBytes);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const T* const matrix = part ? p.x[at] : p.u[at];
      tile(part).for_rows(matrix, part ? p.columns : p.columns / kParts,
                          [&](int i, const T* from, bool exists) {
                            cp_async(&waiting(part, i), exists ? from : matrix, exists);
                          });
    }
  }
  Patch<T> patch = {};
  Values<unsigned, kPatchSize> sources;
  if constexpr (Config::kGathersRows) {
#pragma unroll
    for (int i = 0; i < kPatchSize; ++i) {
      sources[i] = i < tile(0).rows() ? p.sources[at][tile(0).row() + i] : -1;
    }
  }
  tile(0).for_rows(p.x[at], p.columns, [&](int i, const T* from, bool exists) {
    if constexpr (Config::kGathersRows) {
      exists &= sources[i] < p.x_rows;
      from = p.x[at] + int64_t{sources[i]} * p.columns + tile(0).column();
    }
    if (exists) patch[i] = load<kPatchSize, Reuse::kNone>(from);
  });
  if constexpr (kHasActivation<Config>) {
    cp_async_wait_all();
#pragma unroll
    for (int i = 0; i < kPatchSize; ++i) {
      const auto u = Row(waiting(0, i)).values();
      auto first = patch[i].values(), second = Row(waiting(kParts - 1, i)).values();
#pragma unroll
      for (int j = 0; j < kPatchSize; ++j) {
        // Padding has no cotangent, and the slope there may not be finite.
        const Activated y = activate<Config>(first[j], second[j]);
        first[j] = u[j] == 0 ? 0 : u[j] * y.first_slope;
        second[j] = u[j] == 0 ? 0 : u[j] * y.second_slope;
      }
      patch[i] = Row::from_values(first);
      if (kParts > 1) waiting(1, i) = Row::from_values(second);
    }
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int i = 0; i < kPatchSize && part > 0; ++i) patch[i] = waiting(1, i);
    round_tile<Config>(p, tile(part), patch);
  }
}

}  // namespace jaxkern::experts
