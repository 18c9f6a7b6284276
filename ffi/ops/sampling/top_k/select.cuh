// How one block finds the k largest keys of a row.
//
// The k-th largest of the threads' own maxima is a threshold that few other keys pass, and only k
// threads need to read their keys again. The keys that pass are sorted in shared memory. If too
// many pass, a radix select raises the threshold until exactly k are left.
//
// Shared memory: a BlockSelect, with the keys to sort and the radix select's histogram.
#pragma once

#include "cuda/row.cuh"
#include "ops/sampling/top_k/key.h"

namespace jaxkern::sampling {

__device__ inline Key row_reduce_max_key(Key local) {
  return row_reduce(Values<Key, 1>{local}, kNoKey, [](Key a, Key b) { return max_key(a, b); })[0];
}

// A source of keys is a function that calls visit(key) for each of this thread's. This one gives
// to_key(element, column) along a row.
template <class T, class ToKey>
struct RowKeys {
  const T* row;
  int width;
  ToKey to_key;

  template <class Visit>
  __device__ void operator()(Visit visit) const {
    stream_row<kPackSize<T>>(
        row, width, [&]<int N>(int column) { return load<N>(row + column); },
        [&]<int N>(int column, const Pack<T, N>& pack) {
          const auto elements = bit_cast<Values<T, N>>(pack);
#pragma unroll
          for (int i = 0; i < N; ++i) visit(to_key(elements[i], column + i));
        });
  }
};

template <class T, class ToKey>
__device__ RowKeys<T, ToKey> keys_of_row(const T* row, int width, ToKey to_key) {
  return {row, width, to_key};
}

// Those keys of another source that reach a threshold.
template <class Keys>
struct AtLeast {
  const Keys& keys;
  Key thread_max, threshold;

  template <class Visit>
  __device__ void operator()(Visit visit) const {
    if (thread_max < threshold) return;
    keys([&](Key key) {
      if (key >= threshold) visit(key);
    });
  }
};

template <class Keys>
__device__ Key max_of_keys(Keys keys) {
  Key best = kNoKey;
  keys([&](Key key) { best = max_key(best, key); });
  return best;
}

// Lives in shared memory. The block's size is a power of two, and a warp or more.
class BlockSelect {
 public:
  // Returns a threshold that exactly k of the `count` keys reach. `thread_max` is
  // max_of_keys(keys).
  template <class Keys>
  __device__ Key select(Keys keys, int count, int k, Key thread_max) {
    AtLeast<Keys> candidates = {keys, thread_max, kNoKey};
    Key& threshold = candidates.threshold;
    const auto keep = [&](int slot, Key key) {
      if (slot < kMaxBlockSort) sorted_[slot] = key;
    };
    if (__syncthreads_count(thread_max != kNoKey) >= k) {
      threshold = radix_select([&](auto visit) { visit(thread_max); }, k);
    }
    if (threshold != kNoKey || count <= kMaxBlockSort) count = compact(candidates, keep);
    if (count > kMaxBlockSort) {
      threshold = radix_select(candidates, k);
      if (k > kMaxBlockSort) return threshold;
      count = compact(candidates, keep);
    }
    sort(count);
    return sorted_[k - 1];
  }

  // After `select`, unless k is over kMaxBlockSort.
  __device__ Key operator[](int rank) const { return sorted_[rank]; }

  // Calls use(slot, key) with the slots from 0 in any order, and returns how many there were.
  template <class Keys, class Use>
  __device__ int compact(Keys keys, Use use) {
    __syncthreads();
    if (threadIdx.x == 0) slots_ = 0;
    __syncthreads();
    keys([&](Key key) { use(atomicAdd(&slots_, 1), key); });
    __syncthreads();
    return slots_;
  }

 private:
  static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;

  // The bin that holds the k-th largest key, and how many keys are above it and in it.
  struct Boundary {
    int digit, above, inside;
  };

  // Fixes a digit of the threshold on each pass, until all of the keys in its bin are wanted.
  template <class Keys>
  __device__ Key radix_select(Keys keys, int k) {
    Key threshold = 0, fixed = 0;
    for (int shift = 64 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) bins_[bin] = 0;
      __syncthreads();
      keys([&](Key key) {
        if ((key & fixed) == threshold) atomicAdd(&bins_[(key >> shift) % kBins], 1);
      });
      const Boundary found = find_boundary(k);
      threshold |= Key(found.digit) << shift;
      fixed = ~Key{0} << shift;
      k -= found.above;
      if (k == found.inside || shift == 0) return threshold;
    }
  }

  __device__ Boundary find_boundary(int k) {
    const int bins_per_thread = kBins / blockDim.x, top = kBins - 1 - threadIdx.x * bins_per_thread;
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    __syncthreads();
    int local = 0;
    for (int i = 0; i < bins_per_thread; ++i)
      local += bins_[top - (i + lane) % bins_per_thread];  // Spread over banks.
    int inclusive_sum = local;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kFullMask, inclusive_sum, distance);
      if (lane >= distance) inclusive_sum += before;
    }
    if (lane == kWarpSize - 1) warp_counts_[warp] = inclusive_sum;
    __syncthreads();
    int above = inclusive_sum - local;
    for (int i = 0; i < warp; ++i) above += warp_counts_[i];
    if (above < k && k <= above + local) {
      int digit = top;
      while (above + bins_[digit] < k) above += bins_[digit--];
      boundary_ = {digit, above, bins_[digit]};
    }
    __syncthreads();
    return boundary_;
  }

  // A bitonic network whose every exchange points the same way, so it needs no padding.
  __device__ void sort(int count) {
    for (int run = 1; run < count; run *= 2) {
      for (int distance = run; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x;; pair += blockDim.x) {
          const int first = 2 * pair - (pair & (distance - 1));
          if (first >= count) break;
          const int second = first ^ (distance == run ? 2 * run - 1 : distance);
          if (second >= count) continue;
          const Key a = sorted_[first], b = sorted_[second];
          if (a < b) {
            sorted_[first] = b;
            sorted_[second] = a;
          }
        }
        __syncthreads();
      }
    }
  }

  Key sorted_[kMaxBlockSort];
  int bins_[kBins], warp_counts_[kWarpSize], slots_;
  Boundary boundary_;
};

}  // namespace jaxkern::sampling
