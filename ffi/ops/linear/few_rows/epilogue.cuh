// Adds up the sums of a cluster's warpgroups, and turns them into results.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/experts/activation.cuh"
#include "ops/linear/few_rows/rows.cuh"

namespace jaxkern::linear {

using experts::Gating;

// The columns after the features spread a warp over the banks. The first has the sum of squares.
template <class Config>
using Sums = float[Config::kSlices][Config::kRows][Config::kFeatureTiles * kTileSize + 4];

// The outputs of a part that one block has. With gated halves, it has as many of the other part.
template <class Config>
constexpr int kBlockFeatures =
    Config::kGating == Gating::kHalves ? kTileSize : Config::kFeatureTiles * kTileSize;

// A thread takes four neighbouring features of a row at a time.
template <class Config>
class Epilogue {
  using T = typename Config::T;
  using Result = typename Config::Result;
  using Quad = Values<float, 4>;
  static constexpr int kCluster = Config::kCluster, kQuads = kBlockFeatures<Config> / 4;
  static constexpr int kWidth = Config::kGating == Gating::kInterleaved ? 2 : 4;

 public:
  // `first_row` counts through the whole batch. A negative `matrix` is none.
  __device__ Epilogue(const FewRows<T>& p, const Part<T>& part, int64_t matrix, int64_t first_row,
                      int rows, int first_feature)
      : p_(p), part_(part), matrix_(matrix), first_row_(first_row), rows_(rows) {
    const int warp = threadIdx.x / kWarpSize * kCluster + blockIdx.x % kCluster;
    const int thread = warp * kWarpSize + threadIdx.x % kWarpSize;
    column_ = thread % kQuads * 4;
    feature_ = first_feature + column_;
    row_ = feature_ < part.features ? thread / kQuads : rows;
  }

  // It starts the loads that the first row needs, so that they arrive while the matmul runs.
  __device__ void load_early() {
    if (row_ >= rows_) return;
    if (Config::kHasResidual) residual_ = residual_of(row_);
    if (!Config::kHasBias || matrix_ < 0) return;
#pragma unroll
    for (int i = 0; i < (Config::kGating == Gating::kHalves ? 8 : 4); ++i) {
      const Part<T>& part = (&part_)[i / 4];
      biases_[i] =
          RawElement<T>::of(part.bias[matrix_ * part.outputs + part.first + feature_ + i % 4]);
    }
  }

  __device__ void write(const Sums<Config>& sums) {
    for (const int step = kCluster * blockDim.x / kQuads; row_ < rows_;) {
      auto y = activated(sums);
      if (Config::kHasResidual) {
        const auto residual = residual_.values();
#pragma unroll
        for (int i = 0; i < kWidth; ++i) y[i] += residual[i];
      }
      store(static_cast<Result*>(part_.y) + index_of(row_), y);
      row_ += step;
      if (Config::kHasResidual && row_ < rows_) residual_ = residual_of(row_);
    }
  }

 private:
  __device__ int64_t index_of(int row) const {
    return ((first_row_ + row) * part_.features + feature_) / (4 / kWidth);
  }

  __device__ Pack<Result, kWidth> residual_of(int row) const {
    const Result* const from = static_cast<const Result*>(p_.residual) + index_of(row);
    return *reinterpret_cast<const Pack<Result, kWidth>*>(from);
  }

  template <int kCount>
  __device__ Values<float, kCount> total(const Sums<Config>& sums, int column) const {
    Values<float, kCount> total = {};
#pragma unroll
    for (int i = 0; i < kCluster * Config::kSlices; ++i) {
      const auto& own =
          reinterpret_cast<const Pack<float, kCount>&>(sums[i / kCluster][row_][column]);
      const Pack<float, kCount> terms = in_block<kCluster>(i % kCluster, own);
#pragma unroll
      for (int j = 0; j < kCount; ++j) total[j] += terms.words[j];
    }
    return total;
  }

  __device__ Values<float, kWidth> activated(const Sums<Config>& sums) const {
    float scale = 1;
    if constexpr (kHasNorm<Config>) {
      const float squares = total<1>(sums, Config::kFeatureTiles * kTileSize)[0];
      scale = rsqrtf(squares * (1.0f / Config::kInner) + p_.eps);
    }
    const auto hidden = [&](int half) {
      Quad quad = total<4>(sums, column_ + half * kTileSize);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quad[i] *= scale;
        if (Config::kHasBias) quad[i] += widen(biases_[4 * half + i]);
      }
      return quad;
    };
    const Quad first = hidden(0);
    if constexpr (experts::kHasActivation<Config>) {
      const Quad second = Config::kGating == Gating::kHalves ? hidden(1) : first;
      Values<float, kWidth> y;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        constexpr int kStride = 4 / kWidth;
        y[i] = experts::activate<Config>(first[kStride * i], second[kStride * (i + 1) - 1]).value;
      }
      return y;
    } else {
      return first;
    }
  }

  const FewRows<T>& p_;
  const Part<T>& part_;
  int64_t matrix_, first_row_;
  int rows_, row_, column_, feature_;
  Pack<Result, kWidth> residual_;
  RawElement<T> biases_[8] = {};
};

}  // namespace jaxkern::linear
