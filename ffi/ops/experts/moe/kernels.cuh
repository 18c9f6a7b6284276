// The two passes of an expert layer that are bound by memory. Neither uses shared memory.
#pragma once

#include "cuda/template.cuh"
#include "ops/experts/activation.cuh"
#include "ops/experts/moe/problem.h"

namespace jaxkern::experts {

constexpr int kMoeThreads = 256;

// A thread has one pack of one token.
template <class Config>
constexpr Block kCombineTermsBlock = {.threads = kMoeThreads};

template <class Config>
JAXKERN_KERNEL combine_terms(const Combine<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kSize = kPackSize<T>, kLoadsInFlight = 4;
  const int64_t index = int64_t{blockIdx.x} * kMoeThreads + threadIdx.x;
  const int64_t token = index / p.row_packs;
  if (token >= p.tokens) return;
  const int64_t first_slot = token * p.top;
  const T* const terms = p.terms + (index + (first_slot - token) * p.row_packs) * kSize;

  Values<float, kSize> sum = {};
  for (int first = 0; first < p.top; first += kLoadsInFlight) {
    Values<float, kLoadsInFlight> gates;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t slot = first_slot + min(first + i, p.top - 1);
      const float gate = p.gates[slot];
      gates[i] = unsigned(p.ids[slot]) < p.experts && first + i < p.top ? gate : 0;
    }
    Values<Pack<T, kSize>, kLoadsInFlight> packs = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (gates[i] == 0) continue;
      packs[i] = load<kSize, Reuse::kNone>(terms + int64_t{first + i} * p.row_packs * kSize);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto values = packs[i].values();
#pragma unroll
      for (int j = 0; j < kSize; ++j) sum[j] += (p.applies_gates ? gates[i] : 1) * values[j];
    }
  }
  store(p.out + index * kSize, sum);
}

// A warp has one sorted row.
template <class Config>
constexpr Block kActivationGradientBlock = {.threads = kMoeThreads};

template <class Config>
JAXKERN_KERNEL activation_gradient(const ActivationGradient<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kSize = kPackSize<T>;
  using Packed = Pack<T, kSize>;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t row = (int64_t{blockIdx.x} * kMoeThreads + threadIdx.x) / kWarpSize;
  if (row >= p.items * p.slots) return;
  const int own_slot = min(unsigned(p.order[row]), unsigned(p.slots - 1));
  const int64_t slot = (p.items == 1 ? 0 : row / p.slots * p.slots) + own_slot;
  const float gate = p.gates[slot];
  constexpr bool kIsGated = Config::kGating != Gating::kNone;
  constexpr bool kIsInterleaved = Config::kGating == Gating::kInterleaved;
  const bool is_kept = unsigned(p.ids[slot]) < p.experts;
  const int64_t hidden_width = kIsGated ? 2 * p.width : p.width;
  const int second_pack = kIsInterleaved ? kSize : kIsGated * p.width;

  float d_gate = 0;
  for (int column = lane * kSize; column < p.width && is_kept; column += kWarpSize * kSize) {
    const int first_pack = column << kIsInterleaved;
    const T* const hidden = p.hidden + slot * hidden_width + first_pack;
    const uint4 u_bits = *reinterpret_cast<const uint4*>(p.u + row * p.width + column);
    const Packed packs[] = {load<kSize, Reuse::kNone>(hidden),
                            load<kSize, Reuse::kNone>(hidden + second_pack)};
    const auto u = bit_cast<Packed>(u_bits).values();
    Values<float, kSize> x[] = {packs[0].values(), packs[1].values()}, d_x[2], scaled;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto argument = [&](Values<float, kSize>(&both)[2], int which) -> float& {
        return kIsInterleaved ? both[2 * i / kSize][2 * i % kSize + which] : both[which][i];
      };
      const Activated y = activate<Config>(argument(x, 0), argument(x, 1));
      d_gate += u[i] * y.value;
      argument(d_x, 0) = weighted(gate, u[i] * y.first_slope);
      argument(d_x, 1) = weighted(gate, u[i] * y.second_slope);
      scaled[i] = weighted(gate, y.value);
    }
    if (p.weighted) store(p.weighted + row * p.width + column, scaled);
    if (!p.d_hidden) continue;
    store(p.d_hidden + row * hidden_width + first_pack, d_x[0]);
    if (kIsGated) store(p.d_hidden + row * hidden_width + first_pack + second_pack, d_x[1]);
  }
  if (p.d_hidden && !is_kept) {  // The sum for a bias's gradient loads every row.
    for (int column = lane * kSize; column < hidden_width; column += kWarpSize * kSize) {
      store(p.d_hidden + row * hidden_width + column, Values<float, kSize>{});
    }
  }

#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    d_gate += __shfl_xor_sync(kFullMask, d_gate, distance);
  }
  if (lane > 0) return;
  p.d_gates[slot] = gate == 0 && !isfinite(d_gate) ? 0 : d_gate;
  p.tokens[row] = gate == 0 ? -1 : own_slot / p.top;
}

}  // namespace jaxkern::experts
