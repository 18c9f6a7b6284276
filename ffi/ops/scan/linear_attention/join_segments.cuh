// The state that enters each segment of time, in float32. A segment takes the state S to
// transition S + increment. In reverse, the order is backward and the transitions are transposed.
//
// A block carries kJoinColumns of one head's state through all segments, and a thread has part of
// one row. Shared memory holds those columns, and the current transition.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/scan/linear_attention/problem.h"

namespace jaxkern {

constexpr int kJoinColumns = 16;
constexpr int kJoinThreads = 256;

struct JoinSegments {
  Batch batch;
  int segments, heads, key_width, value_width;
  bool reverse;
  Items<const float> transitions;  // [segments, heads, key_width, key_width]
  Items<const float> increments;   // [segments, heads, key_width, value_width], as `incoming` is.
  Items<const float> initial;      // Optional
  Items<float> incoming;

  JAXKERN_INLINE int column_tiles() const { return ceil_div(value_width, kJoinColumns); }
};

struct alignas(kPackBytes) JoinMemory {
  float state[kMaxChunkedKeyWidth][kJoinColumns];
  float transition[kMaxChunkedKeyWidth][kMaxChunkedKeyWidth + 1];  // Padded, to spread the banks.
};

__global__ void __launch_bounds__(kJoinThreads) join_segments_kernel(const JoinSegments p) {
  constexpr int kRows = kMaxChunkedKeyWidth, kParts = kJoinThreads / kRows;
  constexpr int kOwned = kJoinColumns / kParts, kLoadsInFlight = 32;
  JoinMemory& shared = *dynamic_shared_memory<JoinMemory>();
  const int d = p.key_width, v = p.value_width, tiles = p.column_tiles();
  const int head = blockIdx.x / tiles % p.heads;
  const Position at = p.batch.locate(blockIdx.x / tiles / p.heads);
  const int row = threadIdx.x % kRows, part = threadIdx.x / kRows;
  const int column = blockIdx.x % tiles * kJoinColumns + part * kOwned;
  const bool is_inside = row < d && column < v;  // Widths are multiples of kOwned.
  const auto offset_in = [&](int64_t matrix) { return (matrix * d + row) * v + column; };
  const auto read = [&](Items<const float> x, int64_t matrix) {
    Values<float, kOwned> values = {};
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (x && is_inside) values[i] = x[at][offset_in(matrix) + i];
    }
    return values;
  };

  Values<float, kOwned> state = read(p.initial, head);
  for (int done = 0;; ++done) {
    const int64_t matrix = int64_t{p.reverse ? p.segments - 1 - done : done} * p.heads + head;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (is_inside) p.incoming[at][offset_in(matrix) + i] = state[i];
      shared.state[row][part * kOwned + i] = state[i];
    }
    if (done == p.segments - 1) return;

    state = read(p.increments, matrix);
    const float* const transition = p.transitions[at] + matrix * d * d + min(row, d - 1);
    for (int first = part; first < d; first += kParts * kLoadsInFlight) {
      Values<float, kLoadsInFlight> loaded;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = transition[min(first + kParts * i, d - 1) * d];
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        shared.transition[first + kParts * i][row] = loaded[i];
    }
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < d; ++k) {
      const float factor = p.reverse ? shared.transition[k][row] : shared.transition[row][k];
#pragma unroll
      for (int i = 0; i < kOwned; ++i) state[i] += factor * shared.state[k][part * kOwned + i];
    }
    __syncthreads();
  }
}

}  // namespace jaxkern
