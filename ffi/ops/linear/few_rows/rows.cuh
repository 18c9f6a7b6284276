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
      : first_(keep_in_register(p.x[at] + int64_t{rows.source + row(0)} * p.inner + column())),
        stride_(p.inner),
        rows_left_(pinned(rows.size - row(0))),
        steps_(pinned(ceil_div(p.inner - column(), kTileSize))),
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
      cp_async(&pack, first_ + int64_t{pass * kRowsPerPass} * stride_ + step * kTileSize,
               step < steps_);
    });
  }

 private:
  const T* first_;
  int stride_, rows_left_;
  unsigned steps_, pack_;
};

// The norm, folded into the matmul. A thread multiplies the packs that it copied by the norm's
// weight, and sums their squares. The results are scaled at the end.
template <class Config>
class FoldedNorm {
  using Copier = RowCopier<Config>;
  using Weights = Pack<typename Config::Norm, 8>;

 public:
  // Loads the weights for the stage that starts at this step.
  __device__ void load(const void* norm, const Copier& copier, unsigned step) {
    const auto* const from = static_cast<const typename Config::Norm*>(norm) + Copier::column();
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      weights_[i] = {};
      if (!copier.reads(step + i)) continue;
      weights_[i] = *reinterpret_cast<const Weights*>(from + (step + i) * kTileSize);
    }
  }

  __device__ void apply(const Copier& copier, typename Copier::Tile* tiles) {
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      copier.for_packs(tiles[i], [&](auto& pack, int pass) {
        auto x = pack.values();
        const auto weights = weights_[i].values();
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          squares_[pass] += x[j] * x[j];
          x[j] *= weights[j];
        }
        pack = pack.from_values(x);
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
