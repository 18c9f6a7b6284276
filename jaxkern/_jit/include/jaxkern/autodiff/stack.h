// The stack on which a derived gradient saves values, in a pool that the blocks of a launch share.
//
// The pool is a ring of units. A block draws a ticket for as many as it needs, and waits until the
// blocks that had them on the lap before have ended. Those are running, so nothing waits forever.
// A block's threads have their words interleaved, so a warp's accesses are coalesced.
#pragma once

#include <jaxkern/autodiff/values.h>

namespace jaxkern::autodiff {

template <class... T>
constexpr u32 kWordsOf = (((sizeof(T) + 3) / 4) + ...);

struct Pool {
  u32* words;
  u32* counters;  // For each unit, the first ticket of the lap that may have it. Then the next
                  // ticket.
  u32 units;      // A power of two, so that tickets may wrap around.
  u64 unit_words;

  __forceinline__ u32 acquire(u32 count) const {
    const u32 ticket = atomicAdd(counters + units, count);
    for (u32 own = ticket; own != ticket + count; ++own) {
      while (atomicOr(counters + own % units, 0) != own - own % units) __nanosleep(200);
    }
    return ticket;
  }

  __forceinline__ void release(u32 ticket, u32 count) const {
    for (u32 own = ticket; own != ticket + count; ++own) atomicAdd(counters + own % units, units);
  }

  // Units that pass the end of the ring are given back, along with the rest of that next lap.
  __forceinline__ u32 acquire_in_one_piece(u32 count) const {
    for (;;) {
      const u32 ticket = acquire(count), end = ticket % units + count;
      if (end <= units) return ticket;
      release(ticket, count);
      release(acquire(2 * units - end), 2 * units - end);
    }
  }
};

class Stack {
 public:
  // All of a block's threads make one together, for `words` each. `shared` is two words.
  __forceinline__ Stack(Pool pool, u64 words, u32* shared) : pool_(pool), shared_(shared) {
    const u64 count = (words * threads() + pool.unit_words - 1) / pool.unit_words;
    count_ = count <= pool.units ? count : 0;
    if (thread() == 0) shared[0] = pool.acquire_in_one_piece(count_), shared[1] = 0;
    __syncthreads();
    first_ = pool.words + shared[0] % pool.units * pool.unit_words + thread();
    capacity_ = count_ ? words : 0;
  }

  __forceinline__ ~Stack() {
    __threadfence();
    if (atomicAdd(shared_ + 1, 1) == threads() - 1) pool_.release(shared_[0], count_);
  }

  template <class... T>
  __forceinline__ void push(T... values) {
    u32* next = first_ + size_ * u64{threads()};
    size_ += kWordsOf<T...>;
    if (size_ > capacity_) return;
    const auto put = [&](auto x) {
      *next = x, next += threads();
      if constexpr (sizeof(x) == 8) *next = x >> 32, next += threads();
    };
    (put(values), ...);
  }

  template <class... T>
  __forceinline__ void pop(T&... values) {
    size_ -= kWordsOf<T...>;
    const u32* next = first_ + size_ * u64{threads()};
    const auto get = [&](auto& x) {
      x = *next, next += threads();
      if constexpr (sizeof(x) == 8) x |= u64(*next) << 32, next += threads();
    };
    (get(values), ...);
  }

  // This thread's part of an array: one word in `step`, from `first` on.
  __forceinline__ void push_array(const void* array, u32 words, u32 first, u32 step) {
    for (u32 i = 0; i < words; i += step)
      push(i + first < words ? ((const u32*)array)[i + first] : 0);
  }
  __forceinline__ void pop_array(void* array, u32 words, u32 first, u32 step) {
    for (u32 i = (words + step - 1) / step * step, word; i > 0;) {
      pop(word);
      if ((i -= step) + first < words) ((u32*)array)[i + first] = word;
    }
  }

  // It only grows while values are saved, so one check after that finds an overflow.
  __forceinline__ bool has_overflowed(int* failed) const {
    if (size_ > capacity_ && is_first_failure(failed)) {
      printf(
          "jaxkern: a gradient is NaN, since a thread's loops need %lld bytes of stack or more, "
          "and the pool has no room for a block of those; pass stack_bytes\n",
          4ll * size_);
    }
    return size_ > capacity_;
  }

 private:
  const Pool pool_;
  u32 *const shared_, *first_;
  u32 count_, capacity_, size_ = 0;
};

// Takes the stack's place in the kernel that finds how large it must be.
struct Tally {
  u64 size = 0;

  template <class... T>
  __forceinline__ void push(T...) {
    size += kWordsOf<T...>;
  }
};

// How many of these iterations to run before the next checkpoint, or all of them if they are one
// segment. With s free checkpoints, C(s + t, t) segments can be reversed in t more passes, as in
// Griewank's binomial checkpointing. So any length fits.
template <u32 kSegment>
__forceinline__ u32 until_checkpoint(u32 iterations, u32 free) {
  const u32 segments = (iterations - 1) / kSegment + 1;
  if (segments == 1) return iterations;
  u64 fewer = 1, reach = free + 1;
  for (u32 passes = 2; reach < segments; ++passes) {
    fewer = reach;
    reach = reach * (free + passes) / passes;
  }
  return fewer * kSegment;
}

}  // namespace jaxkern::autodiff
