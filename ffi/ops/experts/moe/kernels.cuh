// The two passes of an expert layer that are bound by memory. Neither uses shared memory.
#pragma once

#include "cuda/template.cuh"
#include "ops/experts/activation.h"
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
  const bool gated = is_gated(Config::kActivation), is_kept = unsigned(p.ids[slot]) < p.experts;
  const int64_t hidden_width = gated ? 2 * p.width : p.width;

  float d_gate = 0;
  for (int column = lane * kSize; column < p.width && is_kept; column += kWarpSize * kSize) {
    const T* const hidden = p.hidden + slot * hidden_width + column;
    const uint4 u_bits = *reinterpret_cast<const uint4*>(p.u + row * p.width + column);
    const Packed first = load<kSize, Reuse::kNone>(hidden);
    const Packed second = load<kSize, Reuse::kNone>(hidden + (gated ? p.width : 0));
    const auto u = bit_cast<Packed>(u_bits).values(), x = first.values(), factors = second.values();
    Values<float, kSize> d_first, d_second, scaled;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const auto [value, slope] = activate<Config::kActivation>(x[i]);
      const float factor = gated ? factors[i] : 1;
      d_gate += u[i] * (value * factor);
      d_first[i] = weighted(gate, u[i] * slope * factor);
      d_second[i] = weighted(gate, u[i] * value);
      scaled[i] = weighted(gate, value * factor);
    }
    if (p.weighted) store(p.weighted + row * p.width + column, scaled);
    if (p.d_hidden) store(p.d_hidden + row * hidden_width + column, d_first);
    if (p.d_hidden && gated) store(p.d_hidden + row * hidden_width + p.width + column, d_second);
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
