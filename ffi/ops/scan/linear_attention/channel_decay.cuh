// A decay for each key channel, in one chunk. With G the cumulative log decay, two rows have the
// product sum over channels of a_i b_j exp(G_i - G_j), for j <= i. That is no GEMM, and splitting
// the exponential into exp(G_i) exp(-G_j) would overflow.
//
// So the chunk is halved six times. On each level, the pairs with a cut after step r between them
// are a GEMM of a_i exp(G_i - G_r) and b_j exp(G_r - G_j), and neither exponent is positive.
#pragma once

#include "ops/scan/linear_attention/chunk.cuh"

namespace jaxkern::scan {

// Level -1 is the diagonal.
struct ChunkLevel {
  static constexpr int kFirst = -1, kEnd = 6;
  static_assert(1 << kEnd == kChunkSteps);
  int level;

  __device__ int cut(int step) const {
    return level < 0 ? step : ((step >> level | 1) << level) - 1;
  }
  __device__ float sign(int step) const { return level < 0 ? 0 : step >> level & 1 ? 1 : -1; }
  // In either order.
  __device__ bool has_pair(int a, int b) const {
    return level < 0 ? a == b : (a ^ b) >> level == 1;
  }
};

// G in base 2, in shared memory. The block is one warpgroup.
template <int kChannels>
struct alignas(kPackBytes) ChannelDecay {
  static constexpr int kBeforeStart = kChunkSteps, kLast = kChunkSteps - 1;
  float sums[kChunkSteps + 1][kChannels + 8];  // Padded against bank conflicts.

  __device__ void load_async(const float* log_decay, int64_t stride, int steps, int channels) {
    constexpr int kPacks = kChannels / kPackSize<float>;
    const int channel = threadIdx.x % kPacks * kPackSize<float>;
#pragma unroll 1
    for (int step = threadIdx.x / kPacks; step <= kBeforeStart; step += kWarpgroupSize / kPacks) {
      const bool exists = step < steps && channel < channels;
      cp_async(&sums[step][channel], log_decay + (exists ? step * stride + channel : 0), exists);
    }
  }

  // Completes the load, and all of the block's other cp_async copies. Returns a bit for each step,
  // set if the log decay of channel threadIdx.x % kChannels was raised to the minimum.
  __device__ uint64_t accumulate() {
    const int channel = threadIdx.x % kChannels;
    cp_async_wait_all();
    __syncthreads();
    uint64_t is_raised = 0;
#pragma unroll 8
    for (int step = 0; step < kChunkSteps; ++step) {
      is_raised |= uint64_t{sums[step][channel] < kMinLogDecay} << step;
    }
    if (kChannels < kWarpgroupSize) __syncthreads();
    if (threadIdx.x < kChannels) {
      float sum = 0;
#pragma unroll 16
      for (int step = 0; step < kChunkSteps; ++step) {
        sums[step][channel] = sum += clamped_log2_decay(sums[step][channel]);
      }
    }
    __syncthreads();
    return is_raised;
  }

  // exp(sign(t) (G[t] - G[reference(t)])), for a tile of channels.
  template <class Reference, class Sign>
  __device__ ChunkAccumulator factors(int tile, Reference reference, Sign sign) const {
    ChunkAccumulator result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = row_of(half);
      const auto own = load_by_column(&sums[step][tile * kTileSize]);
      const auto other = load_by_column(&sums[reference(step)][tile * kTileSize]);
#pragma unroll
      for (int i = 0; i < result.kCount; ++i) {
        result.at(half, i) = exp2_approx(sign(step) * (own[i] - other[i]));
      }
    }
    return result;
  }

  // exp(G[last] - G[t]), or else exp(G[t]).
  __device__ ChunkAccumulator to_edge(int tile, bool to_end) const {
    return factors(
        tile, [&](int) { return to_end ? kLast : kBeforeStart; },
        [&](int) { return to_end ? -1.f : 1.f; });
  }

  __device__ ChunkAccumulator to_cut(int tile, ChunkLevel level) const {
    return factors(
        tile, [&](int step) { return level.cut(step); },
        [&](int step) { return level.sign(step); });
  }
};

template <class T>
__device__ ChunkFragment<T> decayed(const SquareTile<T>& tile, ChunkAccumulator& factors) {
  const ChunkFragment<T> x = load_fragment(tile);
  return ChunkFragment<T>::of([&](int half, int i) { return x.at(half, i) * factors.at(half, i); });
}

}  // namespace jaxkern::scan
