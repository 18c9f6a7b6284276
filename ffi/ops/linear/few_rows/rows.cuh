// Which rows a block has, and their way into shared memory.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/linear/few_rows/problem.h"

namespace jaxkern::linear {

template <class Config>
constexpr bool kHasNorm = requires { typename Config::Norm; };

// `start` is the first row of the result, and `source` that of x.
struct RowTile {
  int matrix, start, size, source;
};

// Group g's tiles take the indices from g + start / kRows on, which no other group reaches. The
// rows before the first group, and those after the last, are groups too.
template <int kRows, class T>
__device__ RowTile rows_by_bounds(const FewRows<T>& p, Position at, int index, RowTile& found) {
  const auto edge = [&](int g) {
    if (g == 0 || g == p.matrices + 2) return g ? p.rows : 0;
    return clamped(p.routes[at][min(2 * g - 2, 2 * p.matrices - 1)], 0, p.rows);
  };
  if (threadIdx.x == 0) found = {};
  __syncthreads();
  for (int g = threadIdx.x; g < p.matrices + 2; g += blockDim.x) {
    const int first = edge(g), end = edge(g + 1), tile = index - g - first / kRows;
    const int start = first + tile * kRows;
    if (tile >= 0 && start < end) found = {g - 1, start, min(kRows, end - start), start};
  }
  __syncthreads();
  const RowTile rows = found;
  __syncthreads();
  return rows;
}

template <class Config, class T>
__device__ RowTile find_rows(const FewRows<T>& p, Position at, int index, RowTile& scratch) {
  constexpr int kRows = Config::kRows;
  if (Config::kRouting == Routing::kByBounds) return rows_by_bounds<kRows>(p, at, index, scratch);
  if (Config::kRouting == Routing::kByIds)
    return {p.routes[at][index], index, 1, index / p.repeats};
  return {0, index * kRows, min(kRows, p.rows - index * kRows), index * kRows};
}

// Where a block's work is. Blocks that read the same weights are neighbours.
struct Place {
  unsigned item, row_tile;
  int feature_block;
};

template <class Config, class T>
__device__ Place place_of(const FewRows<T>& p, unsigned index) {
  if (Config::kIsOneTile) return {0, 0, int(index)};
  const unsigned column = index / p.row_tiles;
  return {column / p.feature_blocks, index % p.row_tiles, int(column % p.feature_blocks)};
}

template <class Config, class T>
__device__ const Part<T>& part_of(const FewRows<T>& p, int feature_block) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < Config::kResults; ++i) index += feature_block >= p.parts[i].first_block;
  return p.parts[index];
}

// The warpgroups of one slice copy its tiles of x together. A thread has one column of packs.
// The rows past the last are left as they are, since they reach no result.
template <class Config>
class RowCopier {
  using T = typename Config::T;
  static constexpr int kRowsPerPass = Config::kFeatureTiles * kWarpgroupSize / kPacksPerTileRow;

 public:
  static constexpr int kPasses = ceil_div(Config::kRows, kRowsPerPass);
  using Tile = SmemTile<T, Config::kRows>;

  __device__ RowCopier(const FewRows<T>& p, Position at, RowTile rows)
      : first_(
            keep_in_register(p.x[at] + int64_t{rows.source + row(0)} * Config::kInner + column())),
        rows_left_(pinned(rows.size - row(0))),
        steps_(pinned(ceil_div(Config::kInner - column(), kTileSize))),
        pack_(pinned(row(0) * kPacksPerTileRow + (threadIdx.x ^ row(0)) % kPacksPerTileRow)) {}

  __device__ static int row(int pass) {
    return threadIdx.x / kPacksPerTileRow % kRowsPerPass + pass * kRowsPerPass;
  }
  __device__ static int column() { return Tile::thread_column(); }
  __device__ bool reads(unsigned step) const { return rows_left_ > 0 && step < steps_; }

  // Calls visit(pack, pass) for this thread's packs.
  template <class Visit>
  __device__ void for_packs(Tile& tile, Visit visit) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kRowsPerPass >= rows_left_) continue;
      visit((tile.packs[0] + pack_)[pass * kRowsPerPass * kPacksPerTileRow], pass);
    }
  }

  __device__ void load_async(Tile& tile, unsigned step) const {
    for_packs(tile, [&](auto& pack, int pass) {
      cp_async(&pack, first_ + int64_t{pass * kRowsPerPass} * Config::kInner + step * kTileSize,
               Config::kIsWhole || step < steps_);
    });
  }

 private:
  const T* first_;
  int rows_left_;
  unsigned steps_, pack_;
};

template <class T, class Norm>
__device__ Pack<T, 8> times(Pack<T, 8> x, const Pack<Norm, 8>& weights) {
  if constexpr (std::is_same_v<T, Norm>) {
#pragma unroll
    for (int i = 0; i < 4; ++i) x.words[i] = fma_pairs<T>(x.words[i], weights.words[i], 0);
    return x;
  } else {
    auto values = x.values();
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= weights.words[i];
    return x.from_values(values);
  }
}

// The norm, folded into the matmul. A thread multiplies the packs that it copied by the norm's
// weight, and sums their squares. The results are scaled at the end.
template <class Config>
class FoldedNorm {
  using Copier = RowCopier<Config>;
  using Weights = Pack<typename Config::Norm, 8>;

 public:
  // A stage is too short to wait for global memory, so all of the weight is brought to L2 at once.
  __device__ static void prefetch(const void* norm) {
    const int64_t input = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 8;
    if (input < Config::kInner)
      prefetch_to_l2(static_cast<const typename Config::Norm*>(norm) + input);
  }

  // Loads the weights for the stage that starts at this step.
  __device__ void load(const void* norm, const Copier& copier, unsigned step) {
    const auto* const from = static_cast<const typename Config::Norm*>(norm) + Copier::column();
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      weights_[i] = {};
      if (!copier.reads(step + i)) continue;
      weights_[i] = pack_at(from + (step + i) * kTileSize);
    }
  }

  __device__ void apply(const Copier& copier, typename Copier::Tile* tiles) {
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      copier.for_packs(tiles[i], [&](auto& pack, int pass) {
        const auto x = pack;
        const auto values = x.values();
#pragma unroll
        for (const float value : values.at) squares_[pass] += value * value;
        pack = times(x, weights_[i]);
      });
    }
  }

  // Calls write(row, sum of squares) once for each row.
  template <class Write>
  __device__ void finish(Write write) const {
#pragma unroll
    for (int pass = 0; pass < Copier::kPasses; ++pass) {
      const float sum = octet_sum(squares_[pass]);
      if (Copier::column() == 0 && Copier::row(pass) < Config::kRows) write(Copier::row(pass), sum);
    }
  }

 private:
  Weights weights_[Config::kSteps];
  float squares_[Copier::kPasses] = {};
};

}  // namespace jaxkern::linear
