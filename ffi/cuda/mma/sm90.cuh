// The interface of gemm.cuh by wgmma, which needs sm_90a. GEMMs run while the warps go on.
#pragma once

#include "cuda/mma/tiles.cuh"

namespace jaxkern::wgmma {

// The matrix descriptor of swizzled 128-byte rows, in groups of eight. Adding 1 advances a pack.
__device__ inline uint64_t descriptor(const void* start, uint32_t tile_bytes = kPackBytes) {
  constexpr uint64_t kGroupStride = 1024 / kPackBytes, kSwizzle128 = 1;
  const uint32_t address = __cvta_generic_to_shared(start) & 0x3ffff;
  return kSwizzle128 << 62 | kGroupStride << 32 |
         (tile_bytes / kPackBytes << 16 | address / kPackBytes);
}

// clang-format off
#define JAXKERN_GROUP(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define JAXKERN_64_COLUMNS(i) \
  JAXKERN_GROUP(i), JAXKERN_GROUP(i + 1), JAXKERN_GROUP(i + 2), JAXKERN_GROUP(i + 3), \
  JAXKERN_GROUP(i + 4), JAXKERN_GROUP(i + 5), JAXKERN_GROUP(i + 6), JAXKERN_GROUP(i + 7)
#define JAXKERN_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXKERN_FIRST_64 JAXKERN_FIRST_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Both operands are K-major, and in shared memory.
template <class T>
__device__ void from_shared(Values<float, 4> (&c)[16], uint64_t a, uint64_t b, bool accumulate) {
#define JAXKERN_WGMMA(depth, type, transposes) \
  asm volatile("{ .reg .pred accumulate; setp.ne.b32 accumulate, %66, 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n128k" depth ".f32." type "." type \
               " {" JAXKERN_FIRST_64 "}, %64, %65, accumulate, 1, 1" transposes "; }" \
               : JAXKERN_64_COLUMNS(0), JAXKERN_64_COLUMNS(8) : "l"(a), "l"(b), "r"(int{accumulate}))
  if constexpr (std::is_same_v<T, BFloat16>) JAXKERN_WGMMA("16", "bf16", ", 0, 0");
  if constexpr (std::is_same_v<T, Float16>) JAXKERN_WGMMA("16", "f16", ", 0, 0");
  if constexpr (std::is_same_v<T, float>) JAXKERN_WGMMA("8", "tf32", "");
#undef JAXKERN_WGMMA
}

// a is in registers, and b is N-major or K-major.
template <class T, bool kIsNMajor, int kGroups>
__device__ void from_registers(Values<float, 4> (&c)[kGroups], const Values<uint32_t, 4>& a, uint64_t b) {
#define JAXKERN_WGMMA(columns, type, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type \
               " {" operands ";" \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kIsNMajor}))
#define JAXKERN_EITHER_WIDTH(type) \
  if constexpr (kGroups == 8) { \
    JAXKERN_WGMMA("64", type, JAXKERN_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37", JAXKERN_64_COLUMNS(0)); \
  } else { \
    JAXKERN_WGMMA("128", type, JAXKERN_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69", \
                  JAXKERN_64_COLUMNS(0), JAXKERN_64_COLUMNS(8)); \
  }
  if constexpr (std::is_same_v<T, BFloat16>) { JAXKERN_EITHER_WIDTH("bf16") }
  if constexpr (std::is_same_v<T, Float16>) { JAXKERN_EITHER_WIDTH("f16") }
#undef JAXKERN_EITHER_WIDTH
#undef JAXKERN_WGMMA
}
// clang-format on

#undef JAXKERN_GROUP
#undef JAXKERN_64_COLUMNS
#undef JAXKERN_FIRST_32
#undef JAXKERN_FIRST_64

}  // namespace jaxkern::wgmma

namespace jaxkern {

__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kColumns>
__device__ void fence_operand(Accumulator<kColumns>& accumulator) {
#pragma unroll
  for (auto& group : accumulator.groups) {
    for (float& value : group.at) asm volatile("" : "+f"(value)::"memory");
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

template <class T, int kRows, int kColumns>
__device__ void gemm_nt(Accumulator<kColumns>& c, const SmemTile<T, kRows>& a,
                        const SmemTile<T, kColumns>& b, bool accumulate) {
  const uint64_t left = wgmma::descriptor(a.packs[warpgroup_index() * kWarpgroupRows]);
  const uint64_t right = wgmma::descriptor(b.packs);
#pragma unroll
  for (int pack = 0; pack < kPacksPerTileRow; pack += 2) {
    wgmma::from_shared<T>(c.groups, left + pack, right + pack, accumulate || pack);
  }
}

template <class T>
__device__ void gemm_nt(Accumulator<kTileSize>& c, const FragmentA<T, kTileSize>& a,
                        const SquareTile<T>& b) {
#pragma unroll
  for (int step = 0; step < kTileSize / 16; ++step) {
    wgmma::from_registers<T, false>(c.groups, a.steps[step], wgmma::descriptor(b.packs) + 2 * step);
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
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    const uint64_t right =
        wgmma::descriptor(b[0].packs, sizeof(b[0])) + step * 16 * kPacksPerTileRow;
    wgmma::from_registers<T, true>(c.groups, a.steps[step], right);
  }
}

}  // namespace jaxkern
