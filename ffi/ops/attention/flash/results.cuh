// How a warpgroup stores its 64 rows of a result, and flags those that the repair must compute.
#pragma once

#include "cuda/mma/tiles.cuh"
#include "ops/attention/problem.h"

namespace jaxkern::attention {

// Where the rows are in a result of shape [rows, heads, width].
struct ResultRows {
  Position at;
  int64_t global_head;  // It counts through the batch and the result's heads.
  int head, heads, rows;
  int own_row;  // The first of this thread's two.

  // Stores element(half, i) in kWidth columns, from `first_column` on. Returns 0, or NaN if any is
  // not finite.
  template <int kWidth, class Result, class Element>
  __device__ float store(Items<Result> array, int width, int first_column, Element element) const {
    using Layout = Accumulator<kWidth>;
    // In 16 bits, the four lanes of a row exchange pairs so that each stores a whole pack.
    constexpr int kPairs = sizeof(Result) == 2 ? 4 : 1;
    const int lane_column = first_column + threadIdx.x % 4 * 2 * kPairs;
    float check = 0;
    Result* const of_head = array[at] + int64_t{head} * width + lane_column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row + 8 * half;
      Result* const to = of_head + int64_t{row} * heads * width;
      const int end = row < rows ? width - lane_column : 0;
#pragma unroll
      for (int first = 0; first < Layout::kCount; first += 2 * kPairs) {
        Values<Pack<Result, 2>, kPairs> pairs;
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
          const Values<float, 2> both = {element(half, first + 2 * j),
                                         element(half, first + 2 * j + 1)};
          check = fmaf(both[0] + both[1], 0, check);
          pairs[j] = Pack<Result, 2>::from_values(both);
        }
        using Word = VectorWord<sizeof(pairs)>;
        Word word = bit_cast<Word>(pairs);
        if constexpr (kPairs > 1) {
          word = bit_cast<Word>(quad_transpose(bit_cast<Values<uint32_t, 4>>(pairs)));
        }
        // The compiler would split a plain store.
        if (Layout::offset(first) < end) {
          __stwb(reinterpret_cast<Word*>(to + Layout::offset(first)), word);
        }
      }
    }
    return check;
  }

  // Takes the sum of what `store` returned. A Flag of 16 bits sets only the half numbered `half`.
  template <class Flag = int32_t>
  __device__ void flag_for_repair(int32_t* flags, float check, int half = 0) const {
    const bool is_flagged = __any_sync(kFullMask, check != 0);
    if (threadIdx.x % kWarpSize > 0) return;
    int32_t* const flag = flags + (global_head * padded_length(rows) + own_row) / kRowsPerFlag;
    reinterpret_cast<Flag*>(flag)[half] = is_flagged ? ~0 : 0;
  }
};

}  // namespace jaxkern::attention
