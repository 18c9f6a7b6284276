// The wgmma instructions behind warpgroup.cuh. They need sm_90a.
#pragma once

#include "support/pack.cuh"

namespace jaxkern::wgmma {

// Swizzled rows of 128 bytes, in groups of eight. Adding 1 moves its start by a pack.
__device__ inline uint64_t describe(const void* start, uint32_t panel_bytes = kPackBytes) {
  constexpr uint64_t kGroupStride = 1024 / kPackBytes, kSwizzle128 = 1;
  const uint32_t address = __cvta_generic_to_shared(start) & 0x3ffff;
  return kSwizzle128 << 62 | kGroupStride << 32 |
         (panel_bytes / kPackBytes << 16 | address / kPackBytes);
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

// Both factors have the summed axis along their rows.
template <class T>
__device__ void from_shared(Values<float, 4> (&c)[16], uint64_t a, uint64_t b, bool adds) {
#define JAXKERN_WGMMA(depth, type, transposes) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n128k" depth ".f32." type "." type \
               " {" JAXKERN_FIRST_64 "}, %64, %65, adds, 1, 1" transposes "; }" \
               : JAXKERN_64_COLUMNS(0), JAXKERN_64_COLUMNS(8) : "l"(a), "l"(b), "r"(int{adds}))
  if constexpr (std::is_same_v<T, BFloat16>) JAXKERN_WGMMA("16", "bf16", ", 0, 0");
  if constexpr (std::is_same_v<T, Float16>) JAXKERN_WGMMA("16", "f16", ", 0, 0");
  if constexpr (std::is_same_v<T, float>) JAXKERN_WGMMA("8", "tf32", "");
#undef JAXKERN_WGMMA
}

// b has the summed axis down its columns.
template <class T, int kGroups>
__device__ void from_registers(Values<float, 4> (&c)[kGroups], const Values<uint32_t, 4>& a, uint64_t b) {
#define JAXKERN_WGMMA(columns, type, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type \
               " {" operands ", 1, 1, 1, 1;" \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define JAXKERN_EITHER_WIDTH(type) \
  if constexpr (kGroups == 8) { \
    JAXKERN_WGMMA("64", type, JAXKERN_FIRST_32 "}, {%32, %33, %34, %35}, %36", JAXKERN_64_COLUMNS(0)); \
  } else { \
    JAXKERN_WGMMA("128", type, JAXKERN_FIRST_64 "}, {%64, %65, %66, %67}, %68", \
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
