// Matrix products of 64 rows by four warps, each of which keeps 16 of the rows.
//
// On Hopper they are wgmma instructions, which run while the warps go on. Elsewhere they are
// mma.sync instructions with the same layouts, and there is nothing to wait for.
#pragma once

#include "support/panel.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "support/wgmma.cuh"
#endif

namespace jaxkern {

constexpr int kWarpgroup = 4 * kWarp, kWarpgroupRows = 64;

// A thread's part of a product. It has two rows, and two of every eight columns.
template <int kColumns>
struct Product {
  static constexpr int kCount = kColumns / 4;  // In each row.

  Values<float, 4> groups[kColumns / 8];

  __device__ float& at(int half, int i) { return groups[i / 2][2 * half + i % 2]; }

  __device__ static int row(int half) {
    return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * half;
  }
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }
  __device__ static constexpr int offset(int i) { return i / 2 * 8 + i % 2; }
};

// A product rounded to 16 bits, as the left factor of another.
template <class T, int kColumns>
struct Factor {
  Values<uint32_t, 4> steps[kColumns / 16];

  // Elements i and i + 1, for even i.
  __device__ uint32_t& pair(int half, int i) { return steps[i / 4][half + i % 4]; }
};

template <class Combine>
__device__ float reduce_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// What this thread wrote to panels must be published before the barrier that precedes their use.
__device__ inline void publish_panels() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Keeps the compiler from moving uses of registers across the products that use them.
template <class... Registers>
__device__ void hold(Registers&... registers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const auto one = []<class R>(R& held) {
    if constexpr (requires { held.groups; }) {
#pragma unroll
      for (auto& group : held.groups) {
        for (float& value : group.at) asm volatile("" : "+f"(value)::"memory");
      }
    } else {
#pragma unroll
      for (auto& step : held.steps) {
        for (uint32_t& word : step.at) asm volatile("" : "+r"(word)::"memory");
      }
    }
  };
  (one(registers), ...);
#endif
}

// Starts the products that `issue` asks for, as one batch.
template <class Issue, class... Registers>
__device__ void start_products(Issue issue, Registers&... registers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hold(registers...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  issue();
#endif
}

// Waits for all batches but the last kPending.
template <int kPending, class... Registers>
__device__ void await_products(Registers&... registers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  hold(registers...);
#endif
}

// c = a b^T, or c += that. Warpgroup i has the i-th 64 rows of a.
template <class T, int kRows, int kColumns>
__device__ void multiply_transposed(Product<kColumns>& c, const Panel<T, kRows>& a,
                                    const Panel<T, kColumns>& b, bool adds) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  const uint64_t left = wgmma::describe(a.packs[warpgroup * kWarpgroupRows]);
  const uint64_t right = wgmma::describe(b.packs);
#pragma unroll
  for (int pack = 0; pack < kPanelPacks; pack += 2) {
    wgmma::from_shared<T>(c.groups, left + pack, right + pack, adds || pack);
  }
#else
  const int lane = threadIdx.x % kWarp;
  if (!adds) c = {};
#pragma unroll
  for (int pack = 0; pack < kPanelPacks; pack += 2) {
    const auto left = load_matrices(&a.at(threadIdx.x / kWarp * 16 + lane % 16, pack + lane / 16));
#pragma unroll
    for (int i = 0; i < kColumns / 8; i += 2) {
      const auto right =
          load_matrices(&b.at(lane % 8 + lane / 16 * 8, pack + lane / 8 % 2) + i * 8 * kPanelPacks);
      multiply_add<T>(c.groups[i], left, right[0], right[1]);
      multiply_add<T>(c.groups[i + 1], left, right[2], right[3]);
    }
  }
#endif
}

// c += a b, where b's columns are in kPanels panels.
template <class T, int kInner, int kPanels>
__device__ void multiply(Product<kPanels * 64>& c, const Factor<T, kInner>& a,
                         const Panel<T, kInner> (&b)[kPanels]) {
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const uint64_t right = wgmma::describe(b[0].packs, sizeof(b[0])) + step * 16 * kPanelPacks;
    wgmma::from_registers<T>(c.groups, a.steps[step], right);
#else
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kPanels * 8; i += 2) {
      const auto right =
          load_matrices<true>(&b[i / 8].at(lane % 16, i % 8 + lane / 16) + step * 16 * kPanelPacks);
      multiply_add<T>(c.groups[i], a.steps[step], right[0], right[1]);
      multiply_add<T>(c.groups[i + 1], a.steps[step], right[2], right[3]);
    }
#endif
  }
}

}  // namespace jaxkern
