// A knockout: each block sends the k largest keys of its piece of a row to the next round, until
// one piece is left. Short rows and few ranks take a team in registers instead.
#pragma once

#include "top_k/problem.h"
#include "top_k/select.cuh"

namespace jaxkern {

constexpr int kTopKThreads = 512;
constexpr int kShortRowKeys = 8;  // A thread's.

template <class T>
__global__ void top_k_short_kernel(const TopK<T> p) {
  const int width = team_index() < p.batch.size() ? p.width : 0;
  const Position at = p.batch.locate(team_index());
  Key keys[kShortRowKeys];
#pragma unroll
  for (int i = 0; i < kShortRowKeys; ++i) {
    const int column = i * blockDim.x + threadIdx.x;
    keys[i] = column < width ? key_of(p.x[at][column], column) : kNoKey;
  }
  Key placed = kNoKey;  // Thread r keeps rank r, so that a team writes together.
  for (int rank = 0; rank < p.k; ++rank) {
    Key best = kNoKey;
    for (const Key key : keys) best = larger(best, key);
    best = team_largest(best);
    for (Key& key : keys) key = index_of(key) == index_of(best) ? kNoKey : key;
    if (rank == threadIdx.x) placed = best;
  }
  if (width && threadIdx.x < p.k) p.place(at, threadIdx.x, placed);
}

// Entrants are the elements in the first round, and keys after it.
template <class Entrant>
struct Round {
  Items<const Entrant> entrants;
  int width;
  unsigned pieces;  // Each has k entrants or more.
  Key* winners;     // [rows, pieces, k], or null if they are the sorted result.
};

template <class T, class Entrant>
__global__ void __launch_bounds__(kTopKThreads, 2)
    top_k_round_kernel(const TopK<T> p, const Round<Entrant> round) {
  __shared__ Selector selector;
  const Position at = p.batch.locate(blockIdx.x / round.pieces);
  const int64_t piece = blockIdx.x % round.pieces;
  const int first = piece * round.width / round.pieces;
  const int count = (piece + 1) * round.width / round.pieces - first;
  const auto keys =
      keys_of_row(round.entrants[at] + first, count,
                  [=](Entrant entrant, int column) { return key_of(entrant, first + column); });
  const Key own_best = largest_of(keys), floor = selector.select(keys, count, p.k, own_best);

  Key* const winners = round.winners + int64_t{blockIdx.x} * p.k;
  if (p.k > Selector::kMostSorted) {
    const Passing<decltype(keys)> passing = {keys, own_best, floor};
    selector.enumerate(passing, [&](int slot, Key key) { winners[slot] = key; });
    return;
  }
  for (int rank = threadIdx.x; rank < p.k; rank += blockDim.x) {
    round.winners ? void(winners[rank] = selector[rank]) : p.place(at, rank, selector[rank]);
  }
}

// Sorts more winners than a block can. Merges runs of `run` keys in pairs: a key's new place is its
// place in its own run, plus the number of larger keys in the other.
template <class T>
__global__ void top_k_merge_kernel(const TopK<T> p, const Key* from, Key* to, int run) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, row = index / p.k;
  if (row >= p.batch.size()) return;
  const Key key = from[index];
  const Key* const keys = from + row * p.k;
  const int place = index - row * p.k, own = place & -run, other = min(own ^ run, p.k);
  int low = other;
  for (int high = other + min(run, p.k - other); low < high;) {
    const int middle = low + (high - low) / 2;
    keys[middle] > key ? low = middle + 1 : high = middle;
  }
  const int rank = (own & ~run) + (place - own) + (low - other);
  run >= p.k - run ? p.place(p.batch.locate(row), rank, key) : void(to[row * p.k + rank] = key);
}

template <class T>
__global__ void top_k_derivative_kernel(const TopKDerivative<T> p) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, row = index / p.k;
  if (row < p.batch.size()) p.move(p.batch.locate(row), index - row * p.k);
}

}  // namespace jaxkern
