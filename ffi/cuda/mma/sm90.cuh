// The interface of gemm.cuh by wgmma, which needs sm_90a. GEMMs run while the warps go on.
#pragma once

#include "cuda/mma/tiles.cuh"

namespace jaxkern::wgmma {

// The low word of the matrix descriptor of swizzled 128-byte rows. Adding 1 advances a pack. The
// shuffle lets the compiler do such sums in uniform registers, where wgmma needs them.
__device__ inline uint32_t descriptor(const void* start, uint32_t tile_bytes = kPackBytes) {
  const uint32_t address = shared_address(start) & 0x3ffff;
  return __shfl_sync(kFullMask, tile_bytes / kPackBytes << 16 | address / kPackBytes, 0);
}

// The high word gives the swizzle, and the stride between groups of eight rows.
__device__ inline uint64_t whole(uint32_t descriptor) {
  return bit_cast<uint64_t>(uint2{descriptor, 1 << 30 | 1024 / kPackBytes});
}

// How many packs a descriptor advances for 16 steps of the inner axis.
template <Major kMajor>
constexpr int kStepPacks = kMajor == Major::kK ? 2 : 16 * kPacksPerTileRow;

// The instruction for this many groups of eight columns, from the wrappers that _jit/wgmma.py
// writes.
template <class T, int kGroups>
struct Instruction;

#include "wgmma.inc"

template <class T, Major kA, Major kB, int kGroups>
__device__ void from_shared(Values<float, 4> (&c)[kGroups], uint32_t a, uint32_t b,
                            bool accumulate) {
  static_assert(sizeof(T) == 2 || (kA == Major::kK && kB == Major::kK));
  Instruction<T, kGroups>::template from_shared<int(kA), int(kB)>(c, whole(a), whole(b),
                                                                  accumulate);
}

template <class T, Major kB, int kGroups>
__device__ void from_registers(Values<float, 4> (&c)[kGroups], const Values<uint32_t, 4>& a,
                               uint32_t b, bool accumulate = true) {
  Instruction<T, kGroups>::template from_registers<int(kB)>(c, a, whole(b), accumulate);
}

}  // namespace jaxkern::wgmma

namespace jaxkern {

constexpr bool kAreGemmsAsynchronous = true;

__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kColumns>
__device__ void fence_operand(Accumulator<kColumns>& accumulator) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    asm volatile("" : "+f"(accumulator.groups[i / 4][i % 4])::"memory");
  }
}

template <class T, int kColumns>
__device__ void fence_operand(FragmentA<T, kColumns>& fragment) {
#pragma unroll
  for (auto& step : fragment.steps) {
    for (uint32_t& word : step.at) asm volatile("" : "+r"(word)::"memory");
  }
}

template <class Operand, int kCount>
__device__ void fence_operand(Operand (&operands)[kCount]) {
#pragma unroll
  for (Operand& operand : operands) fence_operand(operand);
}

template <class... Registers>
__device__ void fence_operands(Registers&... registers) {
  (fence_operand(registers), ...);
}

template <class Issue, class... Registers>
__device__ void gemm_commit(Issue issue, Registers&... registers) {
  fence_operands(registers...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending, class... Registers>
__device__ void gemm_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  fence_operands(registers...);
}

// ptxas moves a wait to the top of its basic block. A loop that hardly ever repeats starts one.
template <int kPending, class... Registers>
__device__ void gemm_wait_here(Registers&... registers) {
  asm volatile(
      "{ .reg .pred repeats; .reg .b32 time; AGAIN: mov.u32 time, %clock;\n"
      "setp.eq.u32 repeats, time, 0; @repeats bra.uni AGAIN; }" ::
          : "memory");
  gemm_wait<kPending>(registers...);
}

template <class T, int kRows, int kColumns>
__device__ void gemm_nt(Accumulator<kColumns>& c, const SmemTile<T, kRows>& a,
                        const SmemTile<T, kColumns>& b, bool accumulate) {
  const uint32_t left = wgmma::descriptor(a.packs[warpgroup_index() * kWarpgroupRows]);
  const uint32_t right = wgmma::descriptor(b.packs);
#pragma unroll
  for (int pack = 0; pack < kPacksPerTileRow; pack += 2) {
    wgmma::from_shared<T, Major::kK, Major::kK>(c.groups, left + pack, right + pack,
                                                accumulate || pack);
  }
}

template <class T, int kColumns>
__device__ void gemm_nt(Accumulator<kColumns>& c, const FragmentA<T, kTileSize>& a,
                        const SmemTile<T, kColumns>& b, bool accumulate = true) {
  const uint32_t right = wgmma::descriptor(b.packs);
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    wgmma::from_registers<T, Major::kK>(
        c.groups, a.steps[step], right + step * wgmma::kStepPacks<Major::kK>, accumulate || step);
  }
}

template <Major kA, Major kB, int kInnerTiles = 1, class T, int kColumns>
__device__ void gemm(Accumulator<kColumns>& c, const SquareTile<T>* a, const SquareTile<T>* b,
                     bool accumulate) {
  constexpr int kTilePacks = sizeof(*a) / kPackBytes;
  const uint32_t left = wgmma::descriptor(a, sizeof(*a)), right = wgmma::descriptor(b, sizeof(*b));
#pragma unroll
  for (int i = 0; i < kInnerTiles * kTileSize / 16; ++i) {
    const int tile = i / 4 * kTilePacks, step = i % 4;
    wgmma::from_shared<T, kA, kB>(
        c.groups, left + tile + step * wgmma::kStepPacks<kA>,
        right + tile * (kColumns / kTileSize) + step * wgmma::kStepPacks<kB>, accumulate || i);
  }
}

template <bool kTransposed = false, class T>
__device__ void store_fragment(SquareTile<T>& tile, const FragmentA<T, kTileSize>& a) {
  const int lane = threadIdx.x % kWarpSize;
#define JAXKERN_STMATRIX(modifier)                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                              \
               : "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])         \
               : "memory")
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    const uint32_t row = shared_address(fragment_row<kTransposed>(tile, step, lane / 8, lane % 8));
    const Values<uint32_t, 4>& words = a.steps[step];
    if constexpr (kTransposed) {
      JAXKERN_STMATRIX(".trans");
    } else {
      JAXKERN_STMATRIX("");
    }
  }
#undef JAXKERN_STMATRIX
}

template <class T, int kInner, int kTiles>
__device__ void gemm_nn(Accumulator<kTiles * 64>& c, const FragmentA<T, kInner>& a,
                        const SmemTile<T, kInner> (&b)[kTiles]) {
  const uint32_t right = wgmma::descriptor(b[0].packs, sizeof(b[0]));
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    wgmma::from_registers<T, Major::kMN>(c.groups, a.steps[step],
                                         right + step * wgmma::kStepPacks<Major::kMN>);
  }
}

}  // namespace jaxkern
