// Writes a consumer's result while it multiplies its next task, so tensor cores do not wait.
//
// The result is rounded, which frees the accumulator. Two square tiles, one from each half, go to
// shared memory, and the other two wait in registers for their turn. Each call of step() stores 16
// rows of two tiles in whole packs. An activation is computed there too.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/experts/activation.h"
#include "ops/experts/grouped_gemm/schedule.cuh"

namespace jaxkern::experts {

constexpr int kStagingTiles = 2;
constexpr int kRowsPerPass = kWarpgroupSize / kPacksPerTileRow;  // A pack for each thread.
constexpr int kPassesPerTile = kTileSize / kRowsPerPass;

// What a consumer needs of a task.
struct ResultTile {
  int steps;
  int matrix;          // Which of the output's matrices.
  int row, first_row;  // Rows before first_row belong to another group.
  int column;
};

// How far a block's second half of columns is from its first. A gated activation needs both of its
// factors in one block, so then the halves are far apart.
template <class Config>
__device__ int half_stride_of(const GemmOutput<typename Config::T>& out) {
  return is_gated(Config::kActivation) ? out.columns / 2 : kHalfColumns;
}

template <class Config>
class Epilogue {
  using T = typename Config::T;
  static constexpr bool kIsGated = is_gated(Config::kActivation);

 public:
  __device__ Epilogue(const GemmOutput<T>& out, Batch batch, SquareTile<T>* staging)
      : out_(out), batch_(batch), staging_(staging) {}

  // The last result must be finished.
  __device__ void start(Accumulator<kBlockColumns>& result, ResultTile tile) {
    const auto rounded = [&](int j) {
      return FragmentA<T, kTileSize>::of(
          [&](int half, int i) { return result.at(half, j * kTileSize / 4 + i); });
    };
    stage(rounded(0), rounded(2));
    held_[0] = rounded(1);
    held_[1] = rounded(3);
    tile_ = tile;
    done_ = 0;
    // Of the eight lanes that store a row, lane i looks up the row of pass i.
    const int row = tile.row + threadIdx.x % kPassesPerTile * kRowsPerPass + thread_row();
    destination_ = row < tile.first_row ? -1 : row;
    if (Config::kScattersRows && row >= tile.first_row) {
      destination_ = out_.destinations[batch_.locate(tile.matrix)][row];
    }
  }

  __device__ bool is_finished() const { return done_ == kSteps; }

  __device__ void step() {
    const int part = done_ / kPassesPerTile, pass = done_ % kPassesPerTile;
    ++done_;
    if (pass == 0) warpgroup_sync();
    const int row = pass * kRowsPerPass + thread_row(), pack = threadIdx.x % kPacksPerTileRow;
    const uint4 first = reinterpret_cast<const uint4&>(staging_[0].at(row, pack));
    const uint4 second = reinterpret_cast<const uint4&>(staging_[1].at(row, pack));
    if (pass == kPassesPerTile - 1) {
      warpgroup_sync();
      if (part == 0) stage(held_[0], held_[1]);
    }
    if constexpr (Config::kTransposesResult) {
      const int to = tile_.column + part * kTileSize + row,
                column = tile_.row + pack * kPackSize<T>;
      T* const packs =
          out_.narrow + (int64_t{tile_.matrix} * out_.columns + to) * out_.rows + column;
      if (column >= out_.rows) return;
      if (to < out_.columns) store_pack(packs, first);
      if (to + kHalfColumns < out_.columns)
        store_pack(packs + int64_t{kHalfColumns} * out_.rows, second);
      return;
    }

    const unsigned to = __shfl_sync(kFullMask, destination_, pass, kPacksPerTileRow);
    const int column = tile_.column + part * kTileSize + pack * kPackSize<T>;
    const int half_stride = half_stride_of<Config>(out_);
    const bool has_second = column + half_stride < out_.columns;
    if (to >= out_.rows || !(kIsGated ? has_second : column < out_.columns)) return;
    if (Config::kActivation == Activation::kNone || out_.narrow) {
      T* const packs =
          out_.narrow + (int64_t{tile_.matrix} * out_.rows + to) * out_.columns + column;
      store_pack(packs, first);
      if (has_second) store_pack(packs + half_stride, second);
    }
    if constexpr (Config::kActivation != Activation::kNone) {
      const int64_t own_row = int64_t{tile_.matrix} * out_.rows + tile_.row + row;
      store_activated(first, second, has_second,
                      out_.activated + own_row * (kIsGated ? half_stride : out_.columns) + column);
    }
  }

 private:
  static constexpr int kSteps = kColumnTiles / kStagingTiles * kPassesPerTile;

  __device__ static int thread_row() { return thread_in_warpgroup() / kPacksPerTileRow; }
  __device__ static void store_pack(T* to, uint4 pack) { *reinterpret_cast<uint4*>(to) = pack; }

  __device__ void stage(const FragmentA<T, kTileSize>& first,
                        const FragmentA<T, kTileSize>& second) {
    if constexpr (Config::kTransposesResult) {
      store_fragment<true>(staging_[0], first);
      store_fragment<true>(staging_[1], second);
    } else {
      store_fragment(staging_[0], first);
      store_fragment(staging_[1], second);
    }
  }

  __device__ void store_activated(uint4 first, uint4 second, bool has_second, T* to) const {
    using Packed = Pack<T, kPackSize<T>>;
#pragma unroll 1
    for (int half = 0; half < 1 + (has_second && !kIsGated); ++half) {
      auto values = bit_cast<Packed>(first).values();
#pragma unroll
      for (float& value : values.at) value = activate<Config::kActivation>(value).value;
      if (kIsGated) {
        const auto factors = bit_cast<Packed>(second).values();
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) values[i] *= factors[i];
      }
      store(to + half * kHalfColumns, values);
      first = second;
    }
  }

  const GemmOutput<T>& out_;
  const Batch batch_;
  SquareTile<T>* const staging_;
  FragmentA<T, kTileSize> held_[kStagingTiles];
  ResultTile tile_;
  int destination_, done_ = kSteps;
};

// Four lanes write a whole sector, so a float32 result needs no pass through shared memory.
template <class Config>
  requires std::is_same_v<typename Config::Result, float>
class Epilogue<Config> {
  using T = typename Config::T;

 public:
  __device__ Epilogue(const GemmOutput<T>& out, Batch batch, SquareTile<T>*)
      : out_(out), batch_(batch) {}

  __device__ void start(Accumulator<kBlockColumns>& result, ResultTile tile) const {
    constexpr bool kIsGated = is_gated(Config::kActivation);
    constexpr int kHalfCount = Accumulator<kHalfColumns>::kCount;
    const int column = tile.column + result.first_column();
    const int half_stride = half_stride_of<Config>(out_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + result.row_in_warpgroup(half);
      if (row < tile.first_row || row >= out_.rows) continue;
      // Stores element(i) for a half of the block's columns, from `first` up to `end`.
      const auto store_half = [&](float* array, int row, int width, int first, int end,
                                  auto element) {
        float* const to = array + (int64_t{tile.matrix} * out_.rows + row) * width + first;
#pragma unroll
        for (int i = 0; i < kHalfCount; i += 2) {
          if (result.offset(i) >= end - first) continue;
          *reinterpret_cast<float2*>(to + result.offset(i)) = {element(i), element(i + 1)};
        }
      };
      const auto store_both = [&](float* array, int row, auto finish) {
        const int width = out_.columns;
        store_half(array, row, width, column, kIsGated ? half_stride : width,
                   [&](int i) { return finish(result.at(half, i)); });
        store_half(array, row, width, column + half_stride, width,
                   [&](int i) { return finish(result.at(half, kHalfCount + i)); });
      };
      const unsigned to =
          Config::kScattersRows ? out_.destinations[batch_.locate(tile.matrix)][row] : row;
      if (out_.wide && to < out_.rows) store_both(out_.wide, to, [](float x) { return x; });
      const auto activated = [](float x) { return activate<Config::kActivation>(x).value; };
      if constexpr (kIsGated) {
        store_half(out_.activated, row, half_stride, column, half_stride, [&](int i) {
          return activated(result.at(half, i)) * result.at(half, kHalfCount + i);
        });
      } else if constexpr (Config::kActivation != Activation::kNone) {
        store_both(out_.activated, row, activated);
      }
    }
  }

  __device__ bool is_finished() const { return true; }
  __device__ void step() {}

 private:
  const GemmOutput<T>& out_;
  const Batch batch_;
};

}  // namespace jaxkern::experts
