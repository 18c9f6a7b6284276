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
  using Weights = DenseWeights;
  struct Table {};

  // A line runs down the stored matrix or, if kTransposed, across it.
  template <bool kTransposed>
  class Line {
   public:
    __device__ Line(const Weights& from, int64_t matrix, int first_feature)
        : stride_(from.columns), is_aligned_(from.is_aligned) {
      const int row = own_row() + (kTransposed ? first_feature : 0);
      const int column = SquareTile<T>::thread_column() + (kTransposed ? 0 : first_feature);
      first_ = static_cast<const T*>(from.data) + (matrix * from.rows + row) * stride_ + column;
      rows_left_ = from.rows - row;
      columns_left_ = from.columns - column;
    }

    __device__ void load_async(DenseSquare& to, int step) const {
      auto* const packs = &to.tile_.at(own_row(), threadIdx.x % kPacksPerTileRow);
      if (!is_aligned_) return load_by_element(packs, step);
      for_packs(step, [&](int row, const T* from, bool exists) {
        cp_async(packs + row * kPacksPerTileRow, from, exists);
      });
    }

    __device__ void prefetch(int step) const {
      for_packs(step, [](int, const T* from, bool exists) {
        if (exists) prefetch_to_l2(from);
      });
    }

   private:
    __device__ static int own_row() { return thread_in_warpgroup() / kPacksPerTileRow; }

    template <class Visit>
    __device__ void for_packs(int step, Visit visit) const {
      const int down = kTransposed ? 0 : step * kTileSize, across = step * kTileSize - down;
      const T* const from = first_ + int64_t{down} * stride_ + across;
      const int rows = across < columns_left_ ? rows_left_ - down : 0;
#pragma unroll
      for (int row = 0; row < kTileSize; row += kRowsPerPass) {
        visit(row, from + int64_t{row} * stride_, row < rows);
      }
    }

    __device__ void load_by_element(Pack<T, kPackSize<T>>* packs, int step) const {
      for_packs(step, [&](int row, const T* from, bool exists) {
        T* const to = reinterpret_cast<T*>(packs + row * kPacksPerTileRow);
#pragma unroll 1
        for (int i = 0; i < kPackSize<T>; ++i) to[i] = exists ? from[i] : T{};
      });
    }

    const T* first_;
    int stride_, rows_left_, columns_left_;
    bool is_aligned_;
  };

  __device__ auto by_output(const Table&, int) const { return load_fragment<true>(tile_); }
  __device__ auto by_input(const Table&, int) const { return load_fragment<false>(tile_); }

 private:
  SquareTile<T> tile_;
};

}  // namespace jaxkern::linear
