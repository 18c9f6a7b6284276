// A block's threads, barriers and shared memory.
#pragma once

#include <jaxkern/emulator/abi.h>
#include <jaxkern/emulator/vectors.h>
#include <jaxkern/traits.h>

static thread_local uint3 threadIdx, blockIdx;
static thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

// As a default argument, the place of the call.
#define JAXKERN_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace jaxkern {

static thread_local abi::Block* block;

inline unsigned item_index() { return block->item; }
inline int thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

// Other threads run while this one waits, and they use the same threadIdx.
template <class Wait>
auto waiting(Wait wait) {
  const uint3 index = threadIdx;
  const auto result = wait(thread_rank());
  threadIdx = index;
  return result;
}

// A warp starts a new turn with each block, and each time that some of its lanes have met.
struct Turns {
  unsigned long long latest, of_warp[32];
  unsigned still_waiting[32];  // The lanes of its latest meeting.

  void start_block() {
    for (int warp = 0; warp < 32; ++warp) of_warp[warp] = ++latest, still_waiting[warp] = 0;
  }
  void leave_meeting(unsigned lanes) {
    const int warp = thread_rank() / warpSize;
    const unsigned own = 1u << thread_rank() % warpSize;
    if (!(still_waiting[warp] & own)) of_warp[warp] = ++latest, still_waiting[warp] |= lanes;
    still_waiting[warp] &= ~own;
  }
};
static thread_local Turns turns;

inline int count_votes(bool vote, abi::Site site) {
  const int votes = waiting([&](int thread) { return block->sync_block(site, thread, vote); });
  turns.leave_meeting(~0u);
  return votes;
}

// Static shared variables. Each block finds them poisoned, not as another left them.
struct SharedVariables {
  struct {
    void* start;
    size_t bytes;
  } all[256];
  size_t count, bytes;
};
static thread_local SharedVariables shared_variables;

// The source is rewritten to call this after each declaration, once for each thread of the host.
template <class... Variables>
bool declare_shared(Variables&... variables) {
  SharedVariables& known = shared_variables;
  static_assert((sizeof(variables) + ...) <= 48 << 10,
                "jaxkern: static shared memory is limited to 48 KiB; use extern __shared__");
  if (known.count + sizeof...(variables) > sizeof(known.all) / sizeof(known.all[0])) return false;
  ((known.all[known.count++] = {memset((void*)&variables, abi::kPoison, sizeof(variables)),
                                sizeof(variables)}),
   ...);
  return true;
}

// What `extern __shared__` arrays are rewritten to refer to.
struct DynamicShared {
  template <class T>
  operator T&() const {
    return *static_cast<T*>(block->dynamic_shared);
  }
};

// Starts a block's threads one after another, each with `call`.
template <class Call>
void run_threads(abi::Block* given, Call call) {
  const unsigned width = given->shape[0], height = given->shape[1];
  if (given->started == 0) {
    block = given;
    turns.start_block();
    blockIdx = {given->index[0], given->index[1], given->index[2]};
    blockDim = {width, height, given->shape[2]};
    gridDim = {given->grid[0], given->grid[1], given->grid[2]};
    for (size_t i = 0; i < shared_variables.count; ++i) {
      memset(shared_variables.all[i].start, abi::kPoison, shared_variables.all[i].bytes);
    }
  }
  while (given->started < given->threads) {
    const unsigned next = given->started++;
    const unsigned rank = given->is_reversed ? given->threads - 1 - next : next;
    threadIdx = rank < width ? uint3{rank, 0, 0}
                             : uint3{rank % width, rank / width % height, rank / width / height};
    call();
  }
}

// Becomes whichever pointer the entry takes.
struct Untyped {
  void* address;

  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

}  // namespace jaxkern

inline void __syncthreads(JAXKERN_SITE) { jaxkern::count_votes(false, {file, line}); }
inline int __syncthreads_count(int vote, JAXKERN_SITE) {
  return jaxkern::count_votes(vote, {file, line});
}
inline int __syncthreads_or(int vote, JAXKERN_SITE) {
  return __syncthreads_count(vote, file, line) > 0;
}
inline int __syncthreads_and(int vote, JAXKERN_SITE) {
  return !__syncthreads_or(!vote, file, line);
}

inline void __trap(JAXKERN_SITE) { jaxkern::block->fail({file, line}, "a thread called __trap()"); }
#ifndef JAXKERN_HOSTED
#define assert(condition) \
  ((condition) ? void()   \
               : jaxkern::block->fail({__FILE__, __LINE__}, "assertion failed: " #condition))
#endif
