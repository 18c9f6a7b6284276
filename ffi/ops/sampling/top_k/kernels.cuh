// Top-k in rounds. Each block selects the k largest keys of one piece of a row, with select.cuh,
// and those are the next round's row, until one piece is left. If k is too large for a block to
// sort, merge passes follow. For a short row and a small k, a few threads instead hold the row in
// registers and extract its maximum k times.
#pragma once

#include "ops/sampling/top_k/problem.h"
#include "ops/sampling/top_k/select.cuh"

namespace jaxkern::sampling {

constexpr int kTopKThreads = 512;
constexpr int kShortRowKeys = 8;  // A thread's.

template <class T>
__global__ void top_k_short_kernel(const TopK<T> p) {
  const int width = row_index() < p.batch.size() ? p.width : 0;
  const Position at = p.batch.locate(row_index());
  Key keys[kShortRowKeys];
#pragma unroll
  for (int i = 0; i < kShortRowKeys; ++i) {
    const int column = i * blockDim.x + threadIdx.x;
    keys[i] = column < width ? key_of(p.x[at][column], column) : kNoKey;
  }
  Key rank_key = kNoKey;  // Thread r keeps rank r, so that the writes are coalesced.
  for (int rank = 0; rank < p.k; ++rank) {
    Key best = kNoKey;
    for (const Key key : keys) best = max_key(best, key);
    best = row_reduce_max_key(best);
    for (Key& key : keys) key = index_of(key) == index_of(best) ? kNoKey : key;
    if (rank == threadIdx.x) rank_key = best;
  }
  if (width && threadIdx.x < p.k) p.write_rank(at, threadIdx.x, rank_key);
}

// The inputs are elements in the first round, and keys after it.
template <class Input>
struct Round {
  Items<const Input> inputs;
  int width;
  unsigned pieces;  // Each has k inputs or more.
  Key* selected;    // [rows, pieces, k], or null if they are the sorted result.
};

template <class T, class Input>
__global__ void __launch_bounds__(kTopKThreads, 2)
    top_k_round_kernel(const TopK<T> p, const Round<Input> round) {
  __shared__ BlockSelect block_select;
  const Position at = p.batch.locate(blockIdx.x / round.pieces);
  const int64_t piece = blockIdx.x % round.pieces;
  const int first = piece * round.width / round.pieces;
  const int count = (piece + 1) * round.width / round.pieces - first;
  const auto keys = keys_of_row(round.inputs[at] + first, count, [=](Input input, int column) {
    return key_of(input, first + column);
  });
  const Key thread_max = max_of_keys(keys),
            threshold = block_select.select(keys, count, p.k, thread_max);

  Key* const selected = round.selected + int64_t{blockIdx.x} * p.k;
  if (p.k > kMaxBlockSort) {
    const AtLeast<decltype(keys)> candidates = {keys, thread_max, threshold};
    block_select.compact(candidates, [&](int slot, Key key) { selected[slot] = key; });
    return;
  }
  for (int rank = threadIdx.x; rank < p.k; rank += blockDim.x) {
    if (round.selected) {
      selected[rank] = block_select[rank];
    } else {
      p.write_rank(at, rank, block_select[rank]);
    }
  }
}

// Sorts more keys than a block can, by merging runs of `run` keys in pairs. A key's new position is
// its position in its own run, plus the number of larger keys in the other.
template <class T>
__global__ void top_k_merge_kernel(const TopK<T> p, const Key* from, Key* to, int run) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, row = index / p.k;
  if (row >= p.batch.size()) return;
  const Key key = from[index];
  const Key* const keys = from + row * p.k;
  const int position = index - row * p.k;
  const int local = position & -run, other = min(local ^ run, p.k);
  int low = other;
  for (int high = other + min(run, p.k - other); low < high;) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] > key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int rank = (local & ~run) + (position - local) + (low - other);
  if (run >= p.k - run) {  // The last merge.
    p.write_rank(p.batch.locate(row), rank, key);
  } else {
    to[row * p.k + rank] = key;
  }
}

template <class T>
__global__ void top_k_derivative_kernel(const TopKDerivative<T> p) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, row = index / p.k;
  if (row < p.batch.size()) p.move(p.batch.locate(row), index - row * p.k);
}

}  // namespace jaxkern::sampling
