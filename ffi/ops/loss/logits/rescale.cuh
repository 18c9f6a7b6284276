// The Rescale of problem.h. A warp has a few tiles of one row, and skips those that do not change.
#pragma once

#include "cuda/template.cuh"
#include "ops/loss/logits/problem.h"

namespace jaxkern::loss {

template <class Config>
constexpr Block kRescaleExponentialsBlock = {.threads = 256};

template <class Config>
JAXKERN_KERNEL rescale_exponentials(const Rescale<typename Config::T>& p) {
  using experts::kBlockColumns;
  constexpr int kSize = kBlockColumns / kWarpSize, kTiles = Rescale<float>::kTilesPerWarp;
  using Packed = Pack<typename Config::T, kSize>;
  const int64_t warp = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  const int warps_per_row = ceil_div(p.tiles, kTiles);
  const int64_t row = warp / warps_per_row;
  if (row >= p.rows) return;
  const int first_tile = warp % warps_per_row * kTiles;
  const int first = first_tile * kBlockColumns + threadIdx.x % kWarpSize * kSize;
  const unsigned label = unsigned(p.labels[row]) - first;
  const float offset = p.offsets[row];
  auto* const elements = p.exponentials + row * p.columns + first;

  Values<float, kTiles> factors;
  Values<Packed, kTiles> packs;
  const auto changes = [&](int i) {
    return first + i * kBlockColumns < p.columns &&
           (factors[i] != 1 || offset != 0 || label - i * kBlockColumns < kSize);
  };
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    factors[i] = p.factors[row * p.tiles + min(first_tile + i, p.tiles - 1)];
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    if (changes(i)) packs[i] = *reinterpret_cast<const Packed*>(elements + i * kBlockColumns);
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    if (!changes(i)) continue;
    auto values = packs[i].values();
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      values[j] = weighted(factors[i], values[j]) + offset;
      if (label == i * kBlockColumns + j) values[j] = p.on_label[row];
    }
    store(elements + i * kBlockColumns, values);
  }
}

}  // namespace jaxkern::loss
