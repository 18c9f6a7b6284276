// What the threads of a fused kernel do together. jaxkern/_fuse/kernel.py describes the launch.
#pragma once

#include <jaxkern/fuse/lax.h>
#include <jaxkern/guards.h>

namespace fuse {

constexpr int kWarpSize = 32;

template <int kLanes>
__forceinline__ long long slot() {
  return 1ll * blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes;
}

// The thread's lane in its item, as a value that the compiler takes to be new each time.
template <int kLanes>
__forceinline__ int lane_anew() {
  unsigned thread = threadIdx.x;
#ifdef __CUDACC_RTC__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
#endif
  return thread % kLanes;
}

// The mask of this item's lanes, where a warp holds several items.
template <int kLanes>
__forceinline__ unsigned own_lanes() {
  return ((1u << kLanes) - 1) << (threadIdx.x % kWarpSize / kLanes * kLanes);
}

// Applies a shuffle of 32-bit words to a value of any size.
template <class T, class Shuffle>
__forceinline__ T by_words(T value, Shuffle shuffle) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  for (unsigned& word : words) word = shuffle(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
__forceinline__ T shuffle_xor(unsigned mask, T value, int bit) {
  return by_words(value, [&](unsigned word) { return __shfl_xor_sync(mask, word, bit); });
}

// The kWidth slots of one warp, in one round of a persistent kernel.
template <int kLanes, int kWidth>
struct Cohort {
  long long index, item;
  int position;     // Of this slot in the cohort.
  int later_items;  // In the slots after this one. Slots past the last item have exited.
  bool is_first_round;

  __forceinline__ Cohort(long long slot, long long round, long long rounds, long long items)
      : index(slot / kWidth), position(slot % kWidth), is_first_round(round == 0) {
    item = (index * rounds + round) * kWidth + position;
    later_items = int(min(items - 1 - item, 1ll * (kWidth - 1 - position)));
  }

  // Adds each item's `value` to the cohort's `total`, in a fixed order.
  template <class T>
  __forceinline__ void add(T& total, T value) const {
    if constexpr (kWidth > 1) {
      const unsigned same_lane = ~0u / ((1u << kLanes) - 1) << threadIdx.x % kLanes;
      for (int distance = kWidth / 2; distance > 0; distance /= 2) {
        const T other = by_words(value, [&](unsigned word) {
          return __shfl_down_sync(same_lane, word, distance * kLanes);
        });
        if (distance <= later_items) value = value + other;
      }
    }
    if (position == 0) total = is_first_round ? value : T(total + value);
  }
};

template <class T>
__forceinline__ T* shared(unsigned offset) {
#ifdef __CUDACC_RTC__
  extern __shared__ __align__(16) char memory[];
#else
  char* const memory = static_cast<char*>(jaxkern::block->dynamic_shared);
#endif
  return reinterpret_cast<T*>(memory + offset);
}

template <unsigned kRowLength, unsigned kPadding>
__forceinline__ unsigned padded(unsigned offset) {
  return offset + offset / kRowLength * kPadding;
}

// Copies an array to shared memory with all of the block's threads. A barrier must follow.
template <int kSize, int kRowLength, int kPadding, class T>
__forceinline__ T* stage(const T* source, unsigned offset) {
  T* const copy = shared<T>(offset);
  for (unsigned i = threadIdx.x; i < kSize; i += blockDim.x) {
    copy[padded<kRowLength, kPadding>(i)] = source[i];
  }
  return copy;
}

// Each thread of a warp has an item's row in shared memory, kPitch after the one before. They write
// the rows out together, so that the stores coalesce. Threads past the last item have exited.
template <int kSize, int kPitch, class T>
__forceinline__ void write_rows(T* all, const T* own, long long item, long long items) {
  const int position = threadIdx.x % kWarpSize;
  if (item - position + kWarpSize > items) {
    for (int i = 0; i < kSize; ++i) all[item * kSize + i] = own[i];
    return;
  }
  const T* const rows = own - position * kPitch;
  T* const target = all + (item - position) * kSize + position;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kSize * kWarpSize; i += kWarpSize) {
    target[i] = rows[padded<kSize, kPitch - kSize>(i + position)];
  }
  __syncwarp();
}

__forceinline__ void prefetch(const void* address) {
#ifdef __CUDACC_RTC__
  asm("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace fuse
