// Writes a consumer's result while it multiplies its next task, so tensor cores do not wait.
//
// The result is rounded, which frees the accumulator. Two square tiles, one from each half, go to
// shared memory, and the other two wait in registers for their turn. Each call of step() stores 16
// rows of two tiles in whole packs. A bias and an activation are applied there too.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/experts/activation.cuh"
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
  int group;  // Whose bias it has.
};

// How far a block's second half of columns is from its first. A gated activation needs both of its
// factors in one block, so then the halves are far apart.
template <class Config, class T>
__device__ int half_stride_of(const GemmOutput<T>& out) {
  return Config::kGating == Gating::kHalves ? out.columns / 2 : kHalfColumns;
}

// `row` and `column` are those of the stored matrix, with its parts joined.
template <class Config>
__device__ auto* result_at(const GemmOutput<typename Config::T>& out, int matrix, int row,
                           int column) {
  int rows = Config::kTransposesResult ? out.columns : out.rows;
  int columns = Config::kTransposesResult ? out.rows : out.columns;
  void* part = out.result;
  const auto halve = [&](int& index, int& size) {
    size /= 2;
    if (index < size) return;
    index -= size;
    part = out.second_part;
  };
  if constexpr (Config::kParted == Parted::kAlongRows) halve(row, rows);
  if constexpr (Config::kParted == Parted::kAlongColumns) halve(column, columns);
  return static_cast<typename Config::Result*>(part) + (int64_t{matrix} * rows + row) * columns +
         column;
}

// The activation of the result's column `column`, and of the column that gates it.
template <class Config>
__device__ auto* activated_at(const GemmOutput<typename Config::T>& out, int matrix, int row,
                              int column) {
  const int width = out.columns >> (Config::kGating != Gating::kNone);
  return out.activated + (int64_t{matrix} * out.rows + row) * width +
         (column >> (Config::kGating == Gating::kInterleaved));
}

template <class Config>
class Epilogue {
  using T = typename Config::T;
  using Packed = Pack<T, kPackSize<T>>;
  static constexpr bool kPairsHalves = Config::kGating == Gating::kHalves;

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
    load_biases(0);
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
    uint4 first = reinterpret_cast<const uint4&>(staging_[0].at(row, pack));
    uint4 second = reinterpret_cast<const uint4&>(staging_[1].at(row, pack));
    if constexpr (Config::kHasBias) {
      first = plus(first, biases_[0]);
      second = plus(second, biases_[1]);
    }
    if (pass == kPassesPerTile - 1) {
      warpgroup_sync();
      if (part == 0) stage(held_[0], held_[1]);
      if (part == 0) load_biases(1);
    }
    if constexpr (Config::kTransposesResult) {
      const int to = tile_.column + part * kTileSize + row,
                column = tile_.row + pack * kPackSize<T>;
      if (column >= out_.rows) return;
      if (to < out_.columns) store_pack(to, column, first);
      if (to + kHalfColumns < out_.columns) store_pack(to + kHalfColumns, column, second);
      return;
    }

    const unsigned to = __shfl_sync(kFullMask, destination_, pass, kPacksPerTileRow);
    const int column = tile_.column + part * kTileSize + pack * kPackSize<T>;
    const int half_stride = half_stride_of<Config>(out_);
    const bool has_second = column + half_stride < out_.columns;
    if (to >= out_.rows || !(kPairsHalves ? has_second : column < out_.columns)) return;
    if (!kHasActivation<Config> || out_.result) {
      store_pack(to, column, first);
      if (has_second) store_pack(to, column + half_stride, second);
    }
    if constexpr (kHasActivation<Config>) {
#pragma unroll(Config::kGating == Gating::kInterleaved ? 2 : 1)
      for (int half = 0; half < 1 + (has_second && !kPairsHalves); ++half, first = second) {
        store_activated(bit_cast<Packed>(first), bit_cast<Packed>(second), tile_.row + row,
                        column + half * kHalfColumns);
      }
    }
  }

 private:
  static constexpr int kSteps = kColumnTiles / kStagingTiles * kPassesPerTile;

  __device__ static int thread_row() { return thread_in_warpgroup() / kPacksPerTileRow; }

  __device__ void store_pack(int row, int column, uint4 pack) const {
    *reinterpret_cast<uint4*>(result_at<Config>(out_, tile_.matrix, row, column)) = pack;
  }

  // A step before their use, so that no step waits for them.
  __device__ void load_biases(int part) {
    if constexpr (!Config::kHasBias) return;
    const T* const bias = out_.bias[{batch_.locate(tile_.matrix).group, tile_.group}];
    const int first =
        tile_.column + part * kTileSize + threadIdx.x % kPacksPerTileRow * kPackSize<T>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column =
          min(first + half * half_stride_of<Config>(out_), out_.columns - kPackSize<T>);
      biases_[half] = bit_cast<uint4>(load<kPackSize<T>>(bias + column));
    }
  }

  __device__ static uint4 plus(uint4 pack, uint4 terms) {
    using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;
    const auto add = [](uint32_t a, uint32_t b) {
      return bit_cast<uint32_t>(__hadd2(bit_cast<Pair>(a), bit_cast<Pair>(b)));
    };
    return {add(pack.x, terms.x), add(pack.y, terms.y), add(pack.z, terms.z), add(pack.w, terms.w)};
  }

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

  __device__ void store_activated(Packed first, Packed second, int row, int column) const {
    constexpr int kStep = Config::kGating == Gating::kInterleaved ? 2 : 1;
    const auto x = first.values(), y = second.values();
    Values<float, kPackSize<T> / kStep> values;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; i += kStep) {
      values[i / kStep] = activate<Config>(x[i], kPairsHalves ? y[i] : x[i + kStep - 1]).value;
    }
    store(activated_at<Config>(out_, tile_.matrix, row, column), values);
  }

  const GemmOutput<T>& out_;
  const Batch batch_;
  SquareTile<T>* const staging_;
  FragmentA<T, kTileSize> held_[kStagingTiles];
  uint4 biases_[kStagingTiles];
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
    constexpr bool kPairsHalves = Config::kGating == Gating::kHalves;
    constexpr int kHalfCount = Accumulator<kHalfColumns>::kCount;
    const int first = tile.column + result.first_column();
    const int half_stride = half_stride_of<Config>(out_);
    // Calls visit(i, column) for each pair of elements that exists, in the first `halves` halves.
    const auto for_each_pair = [&](int halves, auto visit) {
#pragma unroll
      for (int i = 0; i < halves * kHalfCount; i += 2) {
        const int start = first + i / kHalfCount * half_stride;
        const int end = kPairsHalves && i < kHalfCount ? half_stride : out_.columns;
        const int offset = result.offset(i % kHalfCount);
        if (offset < end - start) visit(i, start + offset);
      }
    };
    const Position at = batch_.locate(tile.matrix);
    if constexpr (Config::kHasBias) {
      for_each_pair(2, [&](int i, int column) {
        const auto terms = load<2>(out_.bias[{at.group, tile.group}] + column).values();
#pragma unroll
        for (int j = 0; j < 4; ++j) result.at(j / 2, i + j % 2) += terms[j % 2];
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.row + result.row_in_warpgroup(half);
      if (row < tile.first_row || row >= out_.rows) continue;
      const unsigned to = Config::kScattersRows ? out_.destinations[at][row] : row;
      if (out_.result && to < out_.rows) {
        float* const start = result_at<Config>(out_, tile.matrix, to, 0);
        for_each_pair(2, [&](int i, int column) {
          store(Config::kParted == Parted::kAlongColumns
                    ? result_at<Config>(out_, tile.matrix, to, column)
                    : start + column,
                Values<float, 2>{result.at(half, i), result.at(half, i + 1)});
        });
      }
      if constexpr (kHasActivation<Config>) {
        T* const start = activated_at<Config>(out_, tile.matrix, row, 0);
        const auto activated = [&](int i, int j) {
          return activate<Config>(result.at(half, i), result.at(half, j)).value;
        };
        for_each_pair(kPairsHalves ? 1 : 2, [&](int i, int column) {
          if constexpr (Config::kGating == Gating::kInterleaved) {
            start[unsigned(column) / 2] = activated(i, i + 1);
          } else {
            const int j = i + kPairsHalves * kHalfCount;
            store(start + column, Values<float, 2>{activated(i, j), activated(i + 1, j + 1)});
          }
        });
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
