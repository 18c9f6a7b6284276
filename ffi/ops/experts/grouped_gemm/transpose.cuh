// The TransposeRows of problem.h. A warp reads 512 bytes of a row, and writes lines of 128.
#pragma once

#include "cuda/template.cuh"
#include "ops/experts/grouped_gemm/problem.h"

namespace jaxkern::experts {

constexpr int kTransposeWarps = 8;

template <class Config>
constexpr Block kTransposeRowsBlock = {.threads = kTransposeWarps * kWarpSize};

template <class Config>
JAXKERN_KERNEL transpose_rows(const TransposeRows& p) {
  constexpr int kPlaces = TransposeRows::kPlaces, kColumns = TransposeRows::kColumns;
  static_assert(kPlaces == kWarpSize);
  __shared__ float tile[kPlaces][kColumns + 1];  // Padded, so that a column spans all banks.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const unsigned across = ceil_div(p.columns, kColumns), down = p.places / kPlaces;
  const int first_column = blockIdx.x % across * kColumns;
  const int first_place = blockIdx.x / across % down * kPlaces;
  const Position at = p.batch.locate(blockIdx.x / across / down);

#pragma unroll
  for (int pass = 0; pass < kPlaces; pass += kTransposeWarps) {
    const int place = pass + warp;
    const unsigned row = p.sources[at][first_place + place];
#pragma unroll
    for (int first = 0; first < kColumns; first += kWarpSize) {
      const int i = first + lane;
      const bool exists = row < p.row_count && first_column + i < p.columns;
      tile[place][i] = exists ? p.rows[at][int64_t{row} * p.columns + first_column + i] : 0;
    }
  }
  __syncthreads();
#pragma unroll 4
  for (int i = warp; i < kColumns; i += kTransposeWarps) {
    if (first_column + i >= p.columns) return;
    p.out[at][int64_t{first_column + i} * p.places + first_place + lane] = tile[lane][i];
  }
}

}  // namespace jaxkern::experts
