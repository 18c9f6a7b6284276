// 64 inputs and 64 outputs of a 16-bit weight in shared memory, with the interface of
// ops/quantized/matmul/square.cuh.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/linear/few_rows/problem.h"

namespace jaxkern::linear {

template <class Config>
class DenseSquare {
  using T = typename Config::T;
  static constexpr int kRowsPerPass = kWarpgroupSize / kPacksPerTileRow;

 public:
  struct Table {};

  // A line runs down the stored matrix or, if kTransposed, across it.
  template <bool kTransposed>
  class Line {
   public:
    __device__ Line(const Part<T>& part, int64_t matrix, int first_feature)
        : stride_(kTransposed ? Config::kInner : part.outputs) {
      const int row = own_row() + (kTransposed ? first_feature : 0);
      const int column = SquareTile<T>::thread_column() + (kTransposed ? 0 : first_feature);
      first_ =
          part.dense + matrix * part.outputs * Config::kInner + int64_t{row} * stride_ + column;
      rows_left_ = (kTransposed ? part.outputs : Config::kInner) - row;
      columns_left_ = stride_ - column;
    }

    __device__ void load_async(DenseSquare& to, int step) const {
      const int down = kTransposed ? 0 : step * kTileSize, across = step * kTileSize - down;
      const T* const first = first_ + int64_t{down} * stride_ + across;
      const int rows = across < columns_left_ ? rows_left_ - down : 0;
      auto* const packs = &to.tile_.at(own_row(), threadIdx.x % kPacksPerTileRow);
#pragma unroll
      for (int row = 0; row < kTileSize; row += kRowsPerPass) {
        auto& pack = packs[row * kPacksPerTileRow];
        const T* const from = first + int64_t{row} * stride_;
        const bool exists = Config::kIsWhole || row < rows;
        if constexpr (Config::kIsAligned) {
          cp_async(&pack, from, exists);
        } else {
          pack = bit_cast<Pack<T, 8>>(load_words<false>(from, exists));
        }
      }
    }

   private:
    __device__ static int own_row() { return thread_in_warpgroup() / kPacksPerTileRow; }

    const T* first_;
    int stride_, rows_left_, columns_left_;
  };

  __device__ auto by_output(const Table&, int) const { return load_fragment<true>(tile_); }
  __device__ auto by_input(const Table&, int) const { return load_fragment<false>(tile_); }

 private:
  SquareTile<T> tile_;
};

}  // namespace jaxkern::linear
