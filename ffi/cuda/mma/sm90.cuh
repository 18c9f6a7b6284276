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

// clang-format off
#define JAXKERN_GROUP(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define JAXKERN_64_COLUMNS(i) \
  JAXKERN_GROUP(i), JAXKERN_GROUP(i + 1), JAXKERN_GROUP(i + 2), JAXKERN_GROUP(i + 3), \
  JAXKERN_GROUP(i + 4), JAXKERN_GROUP(i + 5), JAXKERN_GROUP(i + 6), JAXKERN_GROUP(i + 7)
#define JAXKERN_128_COLUMNS(i) JAXKERN_64_COLUMNS(i), JAXKERN_64_COLUMNS(i + 8)
#define JAXKERN_192_COLUMNS(i) JAXKERN_128_COLUMNS(i), JAXKERN_64_COLUMNS(i + 16)
#define JAXKERN_256_COLUMNS(i) JAXKERN_128_COLUMNS(i), JAXKERN_128_COLUMNS(i + 16)
#define JAXKERN_TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define JAXKERN_FIRST_30 JAXKERN_TEN() JAXKERN_TEN(1) JAXKERN_TEN(2)
#define JAXKERN_FIRST_60 JAXKERN_FIRST_30 JAXKERN_TEN(3) JAXKERN_TEN(4) JAXKERN_TEN(5)
#define JAXKERN_LIST_64 "{" JAXKERN_FIRST_30 "%30, %31}, "
#define JAXKERN_LIST_128 "{" JAXKERN_FIRST_60 "%60, %61, %62, %63}, "
#define JAXKERN_LIST_192 "{" JAXKERN_FIRST_60 JAXKERN_TEN(6) JAXKERN_TEN(7) JAXKERN_TEN(8) \
  "%90, %91, %92, %93, %94, %95}, "
#define JAXKERN_LIST_256 "{" JAXKERN_FIRST_60 JAXKERN_TEN(6) JAXKERN_TEN(7) JAXKERN_TEN(8) \
  JAXKERN_TEN(9) JAXKERN_TEN(10) JAXKERN_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "

// `flag` is the operand that holds `accumulate`. The arguments after `operands` are the inputs.
#define JAXKERN_WGMMA(columns, depth, type, flag, operands, ...) \
  asm volatile("{ .reg .pred accumulate; setp.ne.b32 accumulate, " flag ", 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." type "." type " " \
               JAXKERN_LIST_##columns operands "; }" \
               : JAXKERN_##columns##_COLUMNS(0) : "r"(int{accumulate}), __VA_ARGS__)
#define JAXKERN_16_BITS(columns, ...) \
  if constexpr (kGroups * 8 == columns && std::is_same_v<T, BFloat16>) \
    JAXKERN_WGMMA(columns, 16, "bf16", __VA_ARGS__); \
  if constexpr (kGroups * 8 == columns && std::is_same_v<T, Float16>) \
    JAXKERN_WGMMA(columns, 16, "f16", __VA_ARGS__)

template <class T, Major kA, Major kB, int kGroups>
__device__ void from_shared(Values<float, 4> (&c)[kGroups], uint32_t a, uint32_t b, bool accumulate) {
  static_assert(kGroups == 16 || (sizeof(T) == 2 && (kGroups == 8 || kGroups == 32)));
#define JAXKERN_INPUTS "l"(whole(a)), "l"(whole(b)), "n"(int(kA)), "n"(int(kB))
  JAXKERN_16_BITS(64, "%32", "%33, %34, accumulate, 1, 1, %35, %36", JAXKERN_INPUTS);
  JAXKERN_16_BITS(128, "%64", "%65, %66, accumulate, 1, 1, %67, %68", JAXKERN_INPUTS);
  JAXKERN_16_BITS(256, "%128", "%129, %130, accumulate, 1, 1, %131, %132", JAXKERN_INPUTS);
#undef JAXKERN_INPUTS
  if constexpr (std::is_same_v<T, float>)
    JAXKERN_WGMMA(128, 8, "tf32", "%64", "%65, %66, accumulate, 1, 1", "l"(whole(a)), "l"(whole(b)));
}

template <class T, Major kB, int kGroups>
__device__ void from_registers(Values<float, 4> (&c)[kGroups], const Values<uint32_t, 4>& a,
                               uint32_t b, bool accumulate = true) {
  static_assert(kGroups % 8 == 0 && kGroups <= 32);
#define JAXKERN_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole(b)), "n"(int(kB))
  JAXKERN_16_BITS(64, "%32", "{%33, %34, %35, %36}, %37, accumulate, 1, 1, %38", JAXKERN_INPUTS);
  JAXKERN_16_BITS(128, "%64", "{%65, %66, %67, %68}, %69, accumulate, 1, 1, %70", JAXKERN_INPUTS);
  JAXKERN_16_BITS(192, "%96", "{%97, %98, %99, %100}, %101, accumulate, 1, 1, %102", JAXKERN_INPUTS);
  JAXKERN_16_BITS(256, "%128", "{%129, %130, %131, %132}, %133, accumulate, 1, 1, %134", JAXKERN_INPUTS);
#undef JAXKERN_INPUTS
}
// clang-format on

#undef JAXKERN_GROUP
#undef JAXKERN_64_COLUMNS
#undef JAXKERN_128_COLUMNS
#undef JAXKERN_192_COLUMNS
#undef JAXKERN_256_COLUMNS
#undef JAXKERN_TEN
#undef JAXKERN_FIRST_30
#undef JAXKERN_FIRST_60
#undef JAXKERN_LIST_64
#undef JAXKERN_LIST_128
#undef JAXKERN_LIST_192
#undef JAXKERN_LIST_256
#undef JAXKERN_WGMMA
#undef JAXKERN_16_BITS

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

template <class T>
__device__ void gemm_nt(Accumulator<kTileSize>& c, const FragmentA<T, kTileSize>& a,
                        const SquareTile<T>& b, bool accumulate = true) {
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
