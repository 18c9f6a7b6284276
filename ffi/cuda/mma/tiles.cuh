// The operands of a tensor-core GEMM: a tile in shared memory, and two kinds in registers.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/mma/tile_array.h"

namespace jaxkern {

__device__ inline int thread_in_warpgroup() { return threadIdx.x % kWarpgroupSize; }

// The shuffle tells the compiler that the value is uniform across the warp.
__device__ inline int warpgroup_index() {
  return __shfl_sync(kFullMask, threadIdx.x / kWarpgroupSize, 0);
}

// Hides where a value came from. ptxas would compute a cheap one again in each turn of a loop.
__device__ inline uint32_t pinned(uint32_t value) {
  return __shfl_sync(kFullMask, value, threadIdx.x % kWarpSize);
}

// For the first two warpgroups. A barrier number in a register would reserve all 16 barriers.
__device__ inline void warpgroup_sync() {
  if (threadIdx.x < kWarpgroupSize) {
    named_barrier_sync<1>(kWarpgroupSize);
  } else {
    named_barrier_sync<2>(kWarpgroupSize);
  }
}

// For the helper of pipeline.cuh, or any other one warpgroup of a block.
__device__ inline void helper_sync() { named_barrier_sync<3>(kWarpgroupSize); }

// 128 bytes of each of a matrix's rows, with Hopper's 128-byte swizzle: each row's packs are
// permuted, so that a column of packs spans all banks.
template <class T, int kRows>
struct alignas(1024) SmemTile {
  static constexpr int kColumns = kTileColumns<T>;
  using TilePack = Pack<T, kPackSize<T>>;

  TilePack packs[kRows][kPacksPerTileRow];

  __device__ TilePack& at(int row, int pack) { return packs[row][pack ^ row % 8]; }
  __device__ const TilePack& at(int row, int pack) const { return packs[row][pack ^ row % 8]; }

  __device__ static int thread_column() { return threadIdx.x % kPacksPerTileRow * kPackSize<T>; }

  // Calls visit(pack, row) for this thread's packs, all of which start at thread_column().
  template <int kThreads, class Visit>
  __device__ void for_thread_packs(Visit visit) {
    constexpr int kStep = kThreads / kPacksPerTileRow;
    static_assert(kRows % kStep == 0 && kStep % 8 == 0);
    const int row = threadIdx.x / kPacksPerTileRow;
    TilePack* const first = &at(row, threadIdx.x % kPacksPerTileRow);
#pragma unroll
    for (int i = 0; i < kRows; i += kStep) visit(first[i * kPacksPerTileRow], row + i);
  }

  // Starts to copy `rows` aligned rows of `columns` elements, in whole packs. The rest is zeros.
  template <int kThreads>
  __device__ void load_async(const T* from, int64_t stride, int rows, int columns) {
    from += threadIdx.x / kPacksPerTileRow * stride + thread_column();
    if (thread_column() >= columns) rows = 0;
    for_thread_packs<kThreads>([&](TilePack& pack, int row) {
      cp_async(&pack, from, row < rows);
      from += kThreads / kPacksPerTileRow * stride;
    });
  }

  // The same for rows of any alignment and length, one element at a time.
  template <int kThreads>
  __device__ void load_unaligned(const T* from, int64_t stride, int rows, int columns) {
    for_thread_packs<kThreads>([&](TilePack& pack, int row) {
      Values<T, kPackSize<T>> elements = {};
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (row < rows && thread_column() + i < columns) {
          elements[i] = from[row * stride + thread_column() + i];
        }
      }
      pack = bit_cast<TilePack>(elements);
    });
  }
};

// One thread's part of a GEMM's result: two rows, 8 apart, and two of every eight columns.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 4;  // Elements in each of the two rows.

  Values<float, 4> groups[kColumns / 8];

  __device__ float& at(int half, int i) { return groups[i / 2][2 * half + i % 2]; }

  __device__ static int row(int half) {
    return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + 8 * half;
  }
  __device__ static int row_in_warpgroup(int half) { return unsigned(row(half)) % kWarpgroupRows; }
  // Element i is in column first_column() + offset(i).
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }
  __device__ static constexpr int offset(int i) { return i / 2 * 8 + i % 2; }
};

// An accumulator rounded to 16 bits, as the left operand of the next GEMM.
template <class T, int kColumns>
struct FragmentA {
  Values<uint32_t, 4> steps[kColumns / 16];

  // Elements i and i + 1, for even i.
  __device__ uint32_t& pair(int half, int i) { return steps[i / 4][half + i % 4]; }
  __device__ float at(int half, int i) const {
    return Pack<T, 2>{steps[i / 4][half + i % 4 / 2 * 2]}.values()[i % 2];
  }

  // Rounds element(half, i), which counts as Accumulator::at does.
  template <class Element>
  __device__ static FragmentA of(Element element) {
    FragmentA fragment;
#pragma unroll
    for (int i = 0; i < kColumns / 4; i += 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Values<float, 2> both = {element(half, i), element(half, i + 1)};
        fragment.pair(half, i) = Pack<T, 2>::from_values(both).words[0];
      }
    }
    return fragment;
  }
};

// What one warpgroup copies and multiplies at a time: 64 rows, and in 16 bits 64 columns.
template <class T>
using SquareTile = SmemTile<T, kTileSize>;
constexpr size_t kTileBytes = sizeof(SquareTile<BFloat16>);

// Calls visit(pack, address, is_inside) for this thread's part of a warpgroup's copy of a tile.
template <class T, class Tile, class Visit>
__device__ void for_copied_packs(const TileArray<T>& array, Tile& tile, TileIndex index,
                                 Visit visit) {
  constexpr int kRowStep = kWarpgroupSize / kPacksPerTileRow;
  const int pack = thread_in_warpgroup() % kPacksPerTileRow;
  const int column = index.column + pack * kPackSize<T>;
  T* const first = array.items[index.at] + index.head * array.head_stride + column;
#pragma unroll
  for (int i = 0; i < kTileSize; i += kRowStep) {
    const int row = i + thread_in_warpgroup() / kPacksPerTileRow;
    const bool is_inside = unsigned(index.row + row) < array.rows && index.head < array.heads &&
                           column < array.columns;
    visit(tile.at(row, pack), first + (index.row + row) * array.row_stride, is_inside);
  }
}

// Which axis of a GEMM's operand is contiguous: the inner one, or that of the result.
enum class Major { kK, kMN };

// Where row `row` of the four 8 x 8 matrices of a fragment's step is in a tile.
template <bool kTransposed, class Tile>
__device__ auto* fragment_row(Tile& tile, int step, int matrix, int row) {
  const int warp = thread_in_warpgroup() / kWarpSize;
  return kTransposed ? &tile.at(16 * step + matrix / 2 * 8 + row, 2 * warp + matrix % 2)
                     : &tile.at(16 * warp + matrix % 2 * 8 + row, 2 * step + matrix / 2);
}

// A tile, or its transpose, in the registers of a warpgroup.
template <bool kTransposed = false, class T>
__device__ FragmentA<T, kTileSize> load_fragment(const SquareTile<T>& tile) {
  const int lane = threadIdx.x % kWarpSize;
  FragmentA<T, kTileSize> fragment;
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    fragment.steps[step] =
        ldmatrix_x4<kTransposed>(fragment_row<kTransposed>(tile, step, lane / 8, lane % 8));
  }
  return fragment;
}

// The entries of a vector that belong to this thread's columns of an accumulator.
__device__ inline Values<float, kTileSize / 4> load_by_column(const float* vector) {
  Values<float, kTileSize / 4> values;
#pragma unroll
  for (int i = 0; i < kTileSize / 4; i += 2) {
    const int column = Accumulator<kTileSize>::first_column() + Accumulator<kTileSize>::offset(i);
    const float2 both = *reinterpret_cast<const float2*>(vector + column);
    values[i] = both.x;
    values[i + 1] = both.y;
  }
  return values;
}

// Calls visit(half, i) for each of a thread's elements of a 64 x 64 accumulator.
template <class Visit>
__device__ void for_each_element(Visit visit) {
#pragma unroll
  for (int i = 0; i < kTileSize / 2; ++i) visit(i % 2, i / 2);
}

// Reduces over the four lanes that hold one row of an accumulator.
template <class Combine>
__device__ float quad_reduce(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kFullMask, value, 1));
  return combine(value, __shfl_xor_sync(kFullMask, value, 2));
}

__device__ inline float quad_sum(float x) {
  return quad_reduce(x, [](float a, float b) { return a + b; });
}
__device__ inline float quad_max(float x) {
  return quad_reduce(x, [](float a, float b) { return fmaxf(a, b); });
}

// Sums over the eight lanes that copy one row of a tile.
__device__ inline float octet_sum(float x) {
  x = quad_sum(x);
  return x + __shfl_xor_sync(kFullMask, x, 4);
}

// Lane i of a quad gets word i of each. So the pairs of four groups of columns become packs.
__device__ inline Values<uint32_t, 4> quad_transpose(Values<uint32_t, 4> words) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t a = words[low], b = words[low + bit];
      const uint32_t received = __shfl_xor_sync(kFullMask, is_upper ? a : b, bit);
      words[low] = is_upper ? received : a;
      words[low + bit] = is_upper ? b : received;
    }
  }
  return words;
}

}  // namespace jaxkern
