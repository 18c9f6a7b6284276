// The state that enters each segment of time, in float32. A segment takes the state S to
// transition S + increment. In reverse, the order is backward and the transitions are transposed.
//
// A block carries kJoinColumns of one head's state through all segments, and a thread has part of
// one row. Shared memory holds those columns, and the current transition.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/scan/linear_attention/chunked.h"

namespace jaxkern::scan {

constexpr int kJoinThreads = 256;

struct alignas(kPackBytes) JoinMemory {
  float state[kNarrowKeyWidth][kJoinColumns];
  float transition[kNarrowKeyWidth][kNarrowKeyWidth + 1];  // Padded, to spread the banks.
};

template <class Config>
constexpr Block kJoinSegmentsBlock = {kJoinThreads, sizeof(JoinMemory)};

template <class Config>
JAXKERN_KERNEL join_segments(const JoinSegments& p) {
  constexpr int kRows = kNarrowKeyWidth, kParts = kJoinThreads / kRows;
  constexpr int kOwned = kJoinColumns / kParts, kLoads = kRows / kParts;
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

  // The next segment's map is loaded while this one's is applied.
  Values<float, kLoads> transition = {};
  Values<float, kOwned> increment;
  const auto matrix_at = [&](int done) {
    return int64_t{p.reverse ? p.segments - 1 - done : done} * p.heads + head;
  };
  const auto load_map = [&](int done) {
    increment = read(p.increments, matrix_at(done));
    const float* from =
        keep_in_register(p.transitions[at] + (matrix_at(done) * d + part) * d + min(row, d - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i, from += kParts * d) {
      if (part + kParts * i < d) transition[i] = *from;
    }
  };
  load_map(0);

  Values<float, kOwned> state = read(p.initial, head);
  for (int done = 0;; ++done) {
    if (is_inside) store(p.incoming[at] + offset_in(matrix_at(done)), state);
    if (done == p.segments - 1) return;
    store(&shared.state[row][part * kOwned], state);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) shared.transition[part + kParts * i][row] = transition[i];
    state = increment;
    if (done + 2 < p.segments) load_map(done + 1);
    __syncthreads();
    const float* const factors = &shared.transition[0][0] + row * (p.reverse ? 1 : kRows + 1);
    const int stride = p.reverse ? kRows + 1 : 1;
#pragma unroll 8
    for (int k = 0; k < d; ++k) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i)
        state[i] += factors[k * stride] * shared.state[k][part * kOwned + i];
    }
    __syncthreads();
  }
}

}  // namespace jaxkern::scan
