// The step of step.h, which reads the state once and writes it once.
//
// A block has 4 kLanes columns of one head. Each kLanes threads take rows in turn, and keep them in
// registers. Since q S = q P + (q . k) u, all sums over the rows come before the update, and the
// block meets only once. Shared memory has each warp's part of them.
#pragma once

#include "cuda/template.cuh"
#include "ops/scan/linear_attention/step.h"

namespace jaxkern::scan {

constexpr int kStepWarps = 8;

// 1 / sqrt(sum of squares + 1e-6). Each warp works it out for itself, also if that sum overflows.
template <int kWidth, class T>
__device__ float normalizer(const T* x) {
  constexpr float kShrink = 0x1p-80f;
  float squares = 0, shrunk = 0;
#pragma unroll
  for (int i = 0; i < kWidth; i += kWarpSize) {
    const int index = i + threadIdx.x % kWarpSize;
    const float value = index < kWidth ? widen(x[index]) : 0;
    squares += value * value;
    shrunk += (value * kShrink) * (value * kShrink);
  }
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    squares += __shfl_xor_sync(kFullMask, squares, step);
    shrunk += __shfl_xor_sync(kFullMask, shrunk, step);
  }
  return squares < INFINITY ? rsqrtf(squares + 1e-6f) : kShrink * rsqrtf(shrunk);
}

template <class Config>
constexpr Block kOneStepBlock = {.threads = kStepWarps * kWarpSize, .min_resident = 2};

template <class Config>
JAXKERN_KERNEL one_step(const OneStep<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kLanes = Config::kLanes, kKeyWidth = Config::kKeyWidth,
                kWidth = Config::kValueWidth;
  constexpr int kRowStep = kStepWarps * kWarpSize / kLanes, kRows = ceil_div(kKeyWidth, kRowStep);
  constexpr unsigned kColumnBlocks = ceil_div(kWidth, 4 * kLanes), kHeads = Config::kHeads;
  enum { kKeyReads = 0, kQueryReads = 4, kQueryKey = 8, kSums };
  __shared__ float partials[kStepWarps][kSums][kLanes];

  const unsigned head = blockIdx.x / kColumnBlocks % kHeads, lane = threadIdx.x % kLanes;
  const Position at = p.sizes.batch.locate(blockIdx.x / kColumnBlocks / kHeads);
  const int column = (blockIdx.x % kColumnBlocks * kLanes + lane) * 4;
  const auto row_of = [](int i) -> int { return threadIdx.x / kLanes + i * kRowStep; };
  const auto has_row = [&](int i) { return kKeyWidth % kRowStep == 0 || row_of(i) < kKeyWidth; };
  const bool has_column = kWidth % (4 * kLanes) == 0 || column < kWidth;
  const int64_t first = int64_t{head} * kKeyWidth * kWidth + column;

  Pack<float, 4> state[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float* const from = p.in.initial[at] + first + row_of(i) * kWidth;
    if (has_column && has_row(i)) state[i] = *reinterpret_cast<const Pack<float, 4>*>(from);
  }
  const int keys = head / Config::kGroup * kKeyWidth;
  float q[kRows], k[kRows], v[4];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    q[i] = has_row(i) ? widen(p.in.query[at][keys + row_of(i)]) : 0;
    k[i] = has_row(i) ? widen(p.in.key[at][keys + row_of(i)]) : 0;
  }
#pragma unroll
  for (int j = 0; j < 4; ++j)
    v[j] = has_column ? widen(p.in.value[at][head * kWidth + column + j]) : 0;
  const float log_decay = p.in.log_decay[at][head],
              beta = Config::kIsDelta ? p.in.beta[at][head] : 1;
  const float decay = expf(log_decay);
  const bool resets = log_decay <= std::numeric_limits<float>::lowest();

  if constexpr (Config::kNormalizes) {
    const float of_query = normalizer<kKeyWidth>(p.in.query[at] + keys),
                of_key = normalizer<kKeyWidth>(p.in.key[at] + keys);
#pragma unroll
    for (int i = 0; i < kRows; ++i) q[i] *= of_query, k[i] *= of_key;
  }

  float sums[kSums] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float decayed = state[i].words[j] = resets ? 0 : decay * state[i].words[j];
      sums[kKeyReads + j] += k[i] * decayed;
      sums[kQueryReads + j] += q[i] * decayed;
    }
    sums[kQueryKey] += q[i] * k[i];
  }
#pragma unroll
  for (int i = Config::kIsDelta ? kKeyReads : kQueryReads; i < kSums; ++i) {
#pragma unroll
    for (int step = kLanes; step < kWarpSize; step *= 2)
      sums[i] += __shfl_xor_sync(kFullMask, sums[i], step);
    if (threadIdx.x % kWarpSize < kLanes) partials[threadIdx.x / kWarpSize][i][lane] = sums[i];
  }
  __syncthreads();
  const auto total = [&](int i) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kStepWarps; ++warp) sum += partials[warp][i][lane];
    return sum;
  };
  if (!has_column) return;
  float updates[4];
#pragma unroll
  for (int j = 0; j < 4; ++j)
    updates[j] = Config::kIsDelta ? beta * (v[j] - total(kKeyReads + j)) : v[j];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    Values<float, 4> row;
#pragma unroll
    for (int j = 0; j < 4; ++j) row[j] = state[i].words[j] + k[i] * updates[j];
    // The compiler would split a plain store into four.
    float4* const to = reinterpret_cast<float4*>(p.state[at] + first + row_of(i) * kWidth);
    if (has_row(i)) __stcs(to, bit_cast<float4>(row));
  }
  if (threadIdx.x >= kLanes) return;
  const float overlap = total(kQueryKey);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    p.out[at][head * kWidth + column + j] =
        narrow<T>(p.scale * (total(kQueryReads + j) + overlap * updates[j]));
  }
}

}  // namespace jaxkern::scan
