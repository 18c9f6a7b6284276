// How one block finds the k largest keys of a row.
//
// The k-th largest of the threads' own best keys is a floor that few others pass, and only k
// threads need to look again. Those that pass are sorted in shared memory. If too many do, a radix
// select raises the floor until exactly k are left.
#pragma once

#include "support/row.cuh"
#include "top_k/key.h"

namespace jaxkern {

__device__ inline Key team_largest(Key own) {
  return reduce_team(Values<Key, 1>{own}, kNoKey, [](Key a, Key b) { return larger(a, b); })[0];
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

// Those keys of another source that reach a floor.
template <class Keys>
struct Passing {
  const Keys& keys;
  Key own_best, floor;

  template <class Visit>
  __device__ void operator()(Visit visit) const {
    if (own_best < floor) return;
    keys([&](Key key) {
      if (key >= floor) visit(key);
    });
  }
};

template <class Keys>
__device__ Key largest_of(Keys keys) {
  Key best = kNoKey;
  keys([&](Key key) { best = larger(best, key); });
  return best;
}

// Lives in shared memory. The block's size is a power of two, and a warp or more.
class Selector {
 public:
  static constexpr int kMostSorted = 4096;  // With the bins, this fits 48 KiB.

  // Returns a floor that exactly k of the `count` keys reach. `own_best` is largest_of(keys).
  template <class Keys>
  __device__ Key select(Keys keys, int count, int k, Key own_best) {
    Passing<Keys> passing = {keys, own_best, kNoKey};
    Key& floor = passing.floor;
    const auto keep = [&](int slot, Key key) {
      if (slot < kMostSorted) sorted_[slot] = key;
    };
    if (__syncthreads_count(own_best != kNoKey) >= k) {
      floor = radix_select([&](auto visit) { visit(own_best); }, k);
    }
    if (floor != kNoKey || count <= kMostSorted) count = enumerate(passing, keep);
    if (count > kMostSorted) {
      floor = radix_select(passing, k);
      if (k > kMostSorted) return floor;
      count = enumerate(passing, keep);
    }
    sort(count);
    return sorted_[k - 1];
  }

  // After `select`, unless k is over kMostSorted.
  __device__ Key operator[](int rank) const { return sorted_[rank]; }

  // Calls use(slot, key) with the slots from 0 in any order, and returns how many there were.
  template <class Keys, class Use>
  __device__ int enumerate(Keys keys, Use use) {
    __syncthreads();
    if (threadIdx.x == 0) slots_ = 0;
    __syncthreads();
    keys([&](Key key) { use(atomicAdd(&slots_, 1), key); });
    __syncthreads();
    return slots_;
  }

 private:
  static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;

  // The bin that holds the k-th largest key, and how many keys are over it and in it.
  struct Boundary {
    int digit, over, inside;
  };

  // Fixes a digit of the floor on each pass, until all of the keys in its bin are wanted.
  template <class Keys>
  __device__ Key radix_select(Keys keys, int k) {
    Key floor = 0, fixed = 0;
    for (int shift = 64 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) bins_[bin] = 0;
      __syncthreads();
      keys([&](Key key) {
        if ((key & fixed) == floor) atomicAdd(&bins_[(key >> shift) % kBins], 1);
      });
      const Boundary found = find_boundary(k);
      floor |= Key(found.digit) << shift;
      fixed = ~Key{0} << shift;
      k -= found.over;
      if (k == found.inside || shift == 0) return floor;
    }
  }

  __device__ Boundary find_boundary(int k) {
    const int each = kBins / blockDim.x, top = kBins - 1 - threadIdx.x * each;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    __syncthreads();
    int own = 0;
    for (int i = 0; i < each; ++i) own += bins_[top - (i + lane) % each];  // Spread over banks.
    int through = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    if (lane == kWarp - 1) of_warp_[warp] = through;
    __syncthreads();
    int over = through - own;
    for (int i = 0; i < warp; ++i) over += of_warp_[i];
    if (over < k && k <= over + own) {
      int digit = top;
      while (over + bins_[digit] < k) over += bins_[digit--];
      boundary_ = {digit, over, bins_[digit]};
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
          if (a < b) sorted_[first] = b, sorted_[second] = a;
        }
        __syncthreads();
      }
    }
  }

  Key sorted_[kMostSorted];
  int bins_[kBins], of_warp_[kWarp], slots_;
  Boundary boundary_;
};

}  // namespace jaxkern
