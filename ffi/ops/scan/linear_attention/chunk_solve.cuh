// Solves (I + M diag(beta)) N = M for a chunk's strictly lower triangular M, in blocks of 16 steps.
//
// Each warp first inverts one diagonal block by forward substitution. It then finds 16 rows of N^T,
// from left to right, on tensor cores:
//
//   N^T[I] = (M^T[I] - sum over J < I of N^T[J] diag(beta) M^T[J, I]) inverse[I]^T
//
// Repeated keys magnify any rounding of M, so each operand is the sum of two 16-bit parts.
//
// Shared memory: M^T's diagonal blocks in float32. The caller lends two tiles for both parts of
// M^T, with the inverses in place of those blocks.
#pragma once

#include "ops/scan/linear_attention/chunk.cuh"

namespace jaxkern::scan {

class alignas(kPackBytes) ChunkSolver {
  static constexpr int kBlock = 16, kBlocks = kChunkSteps / kBlock;
  enum { kHigh, kLow };
  using Words = Values<uint32_t, 4>;

 public:
  // Called by one warpgroup. `x` has M^T above its diagonal, and becomes N^T.
  template <class T>
  __device__ void solve(ChunkAccumulator& x, const float* beta, SquareTile<T>* parts) {
    const int warp = thread_in_warpgroup() / kWarpSize;
    for_each_element([&](int half, int i) {
      if (is_lower(half, i)) x.at(half, i) = 0;
      if (i / 4 == warp) diagonal_[row_of(half)][column_of(i) % kBlock] = x.at(half, i);
    });
    const ChunkFragment<T> high = rounded<T>(x);
    store_fragment(parts[kHigh], high);
    store_fragment(parts[kLow], ChunkFragment<T>::of([&](int half, int i) {
                     return x.at(half, i) - high.at(half, i);
                   }));
    __syncwarp();
    invert_diagonal_block(warp, beta, parts);
    helper_sync();

    const auto column_beta = load_by_column(beta);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block < warp) continue;
      const auto sum = split<T>(block, [&](int half, int i) { return x.at(half, i); });
      x.groups[2 * block] = x.groups[2 * block + 1] = {};
      add_product(x, sum, parts, block, block);
      const auto solved =
          split<T>(block, [&](int half, int i) { return -column_beta[i] * x.at(half, i); });
#pragma unroll
      for (int later = block + 1; later < kBlocks; ++later)
        add_product(x, solved, parts, block, later);
    }
    helper_sync();
  }

 private:
  // A lane finds one column. The two half warps do the same, and each stores one part.
  template <class T>
  __device__ void invert_diagonal_block(int block, const float* beta, SquareTile<T>* parts) {
    const int column = threadIdx.x % kBlock, part = threadIdx.x / kBlock % 2;
    Values<float, kBlock> x;
#pragma unroll
    for (int i = 0; i < kBlock; ++i) x[i] = i == column;
#pragma unroll
    for (int step = 0; step < kBlock - 1; ++step) {
      const int row = block * kBlock + step;
      const float factor = -beta[row] * x[step];
#pragma unroll
      for (int i = step + 1; i < kBlock; ++i) x[i] = fmaf(diagonal_[row][i], factor, x[i]);
    }
    const auto high = Pack<T, kBlock>::from_values(x).values();
#pragma unroll
    for (int pack = 0; pack < 2; ++pack) {
      Values<float, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = x[8 * pack + i] - (part ? high[8 * pack + i] : 0);
      store(reinterpret_cast<T*>(&parts[part].at(block * kBlock + column, 2 * block + pack)),
            values);
    }
  }

  // The two parts of one block of columns, as left operands.
  template <class T, class Element>
  __device__ static Values<Words, 2> split(int block, Element element) {
    const auto high =
        FragmentA<T, kBlock>::of([&](int half, int i) { return element(half, 4 * block + i); });
    const auto low = FragmentA<T, kBlock>::of(
        [&](int half, int i) { return element(half, 4 * block + i) - high.at(half, i); });
    return {high.steps[0], low.steps[0]};
  }

  template <class T>
  __device__ static void add_product(ChunkAccumulator& x, const Values<Words, 2>& left,
                                     const SquareTile<T>* parts, int row_block, int column_block) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int part = kLow; part >= kHigh; --part) {
      const Words right = ldmatrix_x4<true>(
          &parts[part].at(row_block * kBlock + lane % 16, 2 * column_block + lane / 16));
#pragma unroll
      for (int left_part = kLow - part; left_part >= kHigh; --left_part) {
        mma_sync<T>(x.groups[2 * column_block], left[left_part], right[0], right[1]);
        mma_sync<T>(x.groups[2 * column_block + 1], left[left_part], right[2], right[3]);
      }
    }
  }

  float diagonal_[kChunkSteps][kBlock + 8];  // Padded against bank conflicts.
};

}  // namespace jaxkern::scan
