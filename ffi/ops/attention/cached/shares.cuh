// Which keys each sequence uses, and how they are cut into the shares of problem.h.
#pragma once

#include "cuda/pack.cuh"
#include "ops/attention/cached/problem.h"

namespace jaxkern::attention {

// The keys [first, end) of a sequence are in use, and those from `length` on are new.
struct Span {
  int first, length, end;
  int count;  // Its real tokens. If it has failed, they give NaN.
  bool has_failed;

  __device__ int first_tile() const { return unsigned(min(first, length)) / kTileSize; }
  // Even an idle sequence has one, for the block that writes its results.
  __device__ int tiles() const { return unsigned(max(end - 1, 0)) / kTileSize + 1 - first_tile(); }
};

template <class Config, class T>
__device__ Span span_of(const CachedAttention<T>& p, int sequence) {
  const int length = p.lengths[sequence], start = p.starts ? p.starts[sequence] : 0;
  const int count = p.counts ? clamped(p.counts[sequence], 0, Config::kTokens) : Config::kTokens;
  const bool has_failed = length < 0 || length > p.room - count;
  if (has_failed || count == 0) return {0, 0, 0, count, has_failed};
  return {clamped(max(start, length - p.window), 0, p.room), length, length + count, count, false};
}

// The line of all tiles. Each warp works it out for itself.
template <class Config>
class TileLine {
  static constexpr int kSequences = Config::kSequences;
  static constexpr unsigned kShares = Config::kShares;

 public:
  // A sequence, and where its tiles start.
  struct Place {
    int sequence, offset;
  };

  __device__ explicit TileLine(const CachedAttention<typename Config::T>& p)
      : p_(p), first_sums_(running_sums(0)), total_(last_of(first_sums_)) {
    for (int i = kWarpSize; i < kSequences; i += kWarpSize) total_ += last_of(running_sums(i));
  }

  // A share's first tile. If there are few tiles, the last shares are empty.
  __device__ int begin_of(unsigned share) const {
    return total_ < kShares ? min(share, total_) : share * total_ / kShares;
  }
  __device__ int share_of(unsigned tile) const {
    return total_ < kShares ? tile : ((tile + 1) * kShares - 1) / total_;
  }

  __device__ Place place_of(int tile) const {
    Place place = {0, 0};
    if constexpr (kSequences > 1) {
      int sums = first_sums_;
      while (kSequences > kWarpSize && place.offset + last_of(sums) <= tile) {
        place = {place.sequence + kWarpSize, place.offset + last_of(sums)};
        sums = running_sums(place.sequence);
      }
      const int passed = __ffs(__ballot_sync(kFullMask, place.offset + sums > tile)) - 1;
      const int before = __shfl_sync(kFullMask, sums, max(passed - 1, 0));
      place = {place.sequence + passed, place.offset + (passed ? before : 0)};
    }
    return place;
  }

 private:
  // The tiles of this lane's sequence, and of those before it in the warp.
  __device__ int running_sums(int first) const {
    const int lane = kSequences == 1 ? 0 : threadIdx.x % kWarpSize;
    int sum = span_of<Config>(p_, min(first + lane, kSequences - 1)).tiles();
    if (first + lane >= kSequences) sum = 0;
#pragma unroll
    for (int step = 1; step < min(kSequences, kWarpSize); step *= 2) {
      const int before = __shfl_up_sync(kFullMask, sum, step);
      if (lane >= step) sum += before;
    }
    return sum;
  }
  __device__ static int last_of(int sums) {
    return kSequences == 1 ? sums : __shfl_sync(kFullMask, sums, min(kSequences, kWarpSize) - 1);
  }

  const CachedAttention<typename Config::T>& p_;
  int first_sums_;
  unsigned total_;
};

}  // namespace jaxkern::attention
