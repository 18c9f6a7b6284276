// Finds lanes of a warp that pass values through shared memory with no barrier between. That may
// work on a GPU, where they run in lockstep, but here one lane runs after another.
//
// GCC's thread sanitizer reports each access, and calls these functions in place of its own.
#pragma once

#include <jaxkern/emulator/block.h>

namespace jaxkern {

// A turn times the warp's size, plus a lane. A lane that reads what it wrote is not noted.
struct LastAccesses {
  unsigned long long write, read;
};
constexpr size_t kStaticBytes = 48 << 10, kDynamicBytes = 227 << 10;
// One entry for each word. Lanes may write different parts of one, so only its first byte counts.
static thread_local LastAccesses last_accesses[(kStaticBytes + kDynamicBytes) / 4];

JAXKERN_UNCHECKED inline size_t index_in_table(size_t address) {
  const size_t dynamic = address - size_t(block->dynamic_shared);
  if (dynamic < kDynamicBytes) return kStaticBytes + dynamic;
  for (size_t i = 0, first = 0; i < shared_variables.count; ++i) {
    const size_t offset = address - size_t(shared_variables.all[i].start);
    if (offset < shared_variables.all[i].bytes)
      return first + offset < kStaticBytes ? first + offset : 1;
    first += (shared_variables.all[i].bytes + 3) / 4 * 4;
  }
  return ~size_t{0};
}

JAXKERN_UNCHECKED inline void check_access(const void* address, bool is_write) {
  const size_t index = block ? index_in_table(size_t(address)) : ~size_t{0};
  if (index >= kStaticBytes + kDynamicBytes || index % 4) return;
  LastAccesses& last = last_accesses[index / 4];
  const int rank = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const unsigned long long own = turns.of_warp[rank / warpSize] * warpSize + rank % warpSize;
  const unsigned long long other = is_write ? last.read : last.write;
  if (other != own && other / warpSize == own / warpSize) {
    block->fail({"", 0},
                "one lane of a warp writes shared memory that another reads, so a barrier may be "
                "missing. The emulator cannot run warps in lockstep; add __syncwarp()");
  }
  if (is_write) last.write = own;
  if (!is_write && last.write != own) last.read = own;
}

}  // namespace jaxkern

// clang-format off
#define JAXKERN_HOOK extern "C" JAXKERN_UNCHECKED __attribute__((used)) void
#define JAXKERN_HOOKS(size) \
  JAXKERN_HOOK __tsan_read##size(void* at) { jaxkern::check_access(at, false); } \
  JAXKERN_HOOK __tsan_write##size(void* at) { jaxkern::check_access(at, true); }
JAXKERN_HOOKS(1) JAXKERN_HOOKS(2) JAXKERN_HOOKS(4) JAXKERN_HOOKS(8) JAXKERN_HOOKS(16)
JAXKERN_HOOK __tsan_read_range(void* at, long) { jaxkern::check_access(at, false); }
JAXKERN_HOOK __tsan_write_range(void* at, long) { jaxkern::check_access(at, true); }
JAXKERN_HOOK __tsan_vptr_update(void*, void*) {}
JAXKERN_HOOK __tsan_init() {}
#undef JAXKERN_HOOKS
#undef JAXKERN_HOOK
// clang-format on
