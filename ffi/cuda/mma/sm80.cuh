// The interface of gemm.cuh by mma.sync, for every card but Hopper. The layouts are those of wgmma.
// The instructions are synchronous, so the fences and waits have nothing to do.
#pragma once

#include "cuda/mma/tiles.cuh"

namespace jaxkern {

constexpr bool kAreGemmsAsynchronous = false;

__device__ inline void fence_async_proxy() {}

template <class... Registers>
__device__ void fence_operands(Registers&...) {}

template <class Issue, class... Registers>
__device__ void gemm_commit(Issue issue, Registers&...) {
  issue();
}

template <int kPending, class... Registers>
__device__ void gemm_wait(Registers&...) {}

template <int kPending, class... Registers>
__device__ void gemm_wait_here(Registers&...) {}

template <class T, int kRows, int kColumns>
__device__ void gemm_nt(Accumulator<kColumns>& c, const SmemTile<T, kRows>& a,
                        const SmemTile<T, kColumns>& b, bool accumulate) {
  const int lane = threadIdx.x % kWarpSize;
  if (!accumulate) c = {};
#pragma unroll
  for (int pack = 0; pack < kPacksPerTileRow; pack += 2) {
    const auto left =
        ldmatrix_x4(&a.at(threadIdx.x / kWarpSize * 16 + lane % 16, pack + lane / 16));
#pragma unroll
    for (int i = 0; i < kColumns / 8; i += 2) {
      const auto* const first = &b.at(lane % 8 + lane / 16 * 8, pack + lane / 8 % 2);
      const auto right = ldmatrix_x4(first + i * 8 * kPacksPerTileRow);
      mma_sync<T>(c.groups[i], left, right[0], right[1]);
      mma_sync<T>(c.groups[i + 1], left, right[2], right[3]);
    }
  }
}

template <class T, int kColumns>
__device__ void gemm_nt(Accumulator<kColumns>& c, const FragmentA<T, kTileSize>& a,
                        const SmemTile<T, kColumns>& b, bool accumulate = true) {
  const int lane = threadIdx.x % kWarpSize;
  if (!accumulate) c = {};
#pragma unroll
  for (int step = 0; step < kTileSize / 16 && kColumns == 8; step += 2) {
    const auto right = ldmatrix_x4(&b.at(lane % 8, 2 * step + lane / 8));
    mma_sync<T>(c.groups[0], a.steps[step], right[0], right[1]);
    mma_sync<T>(c.groups[0], a.steps[step + 1], right[2], right[3]);
  }
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    const auto* const first = &b.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i + 1 < kColumns / 8; i += 2) {
      const auto right = ldmatrix_x4(first + i * 8 * kPacksPerTileRow);
      mma_sync<T>(c.groups[i], a.steps[step], right[0], right[1]);
      mma_sync<T>(c.groups[i + 1], a.steps[step], right[2], right[3]);
    }
  }
}

// Tensor cores would truncate float32, which shrinks every product. On Hopper, TMA converts it.
template <class T>
__device__ Values<uint32_t, 4> rounded_operand(Values<uint32_t, 4> words) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& word : words.at) word = __float_as_uint(round_to_tf32(__uint_as_float(word)));
  }
  return words;
}

template <Major kA, Major kB, int kInnerTiles = 1, class T, int kColumns>
__device__ void gemm(Accumulator<kColumns>& c, const SquareTile<T>* a, const SquareTile<T>* b,
                     bool accumulate) {
  constexpr bool kIsAMMajor = kA == Major::kMN, kIsBNMajor = kB == Major::kMN;
  const int lane = threadIdx.x % kWarpSize;
  if (!accumulate) c = {};
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    const auto left = rounded_operand<T>(
        ldmatrix_x4<kIsAMMajor>(fragment_row<kIsAMMajor>(*a, step, lane / 8, lane % 8)));
#pragma unroll
    for (int i = 0; i < kColumns / 8; i += 2) {
      const auto right = rounded_operand<T>(ldmatrix_x4<kIsBNMajor>(
          kIsBNMajor ? &b[i / 8].at(lane % 16, i % 8 + lane / 16) + step * 16 * kPacksPerTileRow
                     : &b->at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) +
                           i * 8 * kPacksPerTileRow));
      mma_sync<T>(c.groups[i], left, right[0], right[1]);
      mma_sync<T>(c.groups[i + 1], left, right[2], right[3]);
    }
  }
  if constexpr (kInnerTiles > 1)
    gemm<kA, kB, kInnerTiles - 1>(c, a + 1, b + kColumns / kTileSize, true);
}

template <bool kTransposed = false, class T>
__device__ void store_fragment(SquareTile<T>& tile, const FragmentA<T, kTileSize>& a) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int i = 0; i < kTileSize / 4; ++i) {
    const uint32_t word = a.steps[i / 4][i % 4];
    fragment_row<kTransposed>(tile, i / 4, i % 4, lane / 4)->words[lane % 4] =
        kTransposed ? movmatrix(word) : word;
  }
}

template <class T, int kInner, int kTiles>
__device__ void gemm_nn(Accumulator<kTiles * 64>& c, const FragmentA<T, kInner>& a,
                        const SmemTile<T, kInner> (&b)[kTiles]) {
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kTiles * 8; i += 2) {
      const auto* const first = &b[i / 8].at(lane % 16, i % 8 + lane / 16);
      const auto right = ldmatrix_x4<true>(first + step * 16 * kPacksPerTileRow);
      mma_sync<T>(c.groups[i], a.steps[step], right[0], right[1]);
      mma_sync<T>(c.groups[i + 1], a.steps[step], right[2], right[3]);
    }
  }
}

}  // namespace jaxkern
