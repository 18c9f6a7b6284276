// Finds a row's k largest keys on a CPU.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "ops/sampling/top_k/key.h"

namespace jaxkern::sampling {

// Leaves them in `kept`, with the smallest last. Most runs of a long row hold nothing over the k-th
// best so far, and are passed over a vector at a time.
template <class T>
void keep_largest(const T* row, int width, int k, std::vector<Key>& kept) {
  constexpr int kRun = 32;
  Key threshold = kNoKey;
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + k - 1, kept.end(), std::greater{});
    kept.resize(k);
    threshold = kept.back();
  };
  kept.clear();
  for (int first = 0; first < width; first += kRun) {
    const int end = std::min(width, first + kRun);
    uint32_t best = 0;
#pragma omp simd reduction(max : best)
    for (int i = first; i < end; ++i) best = std::max(best, ordered_bits(row[i]));
    if ((Key{best} << 32 | ~uint32_t(first)) < threshold) continue;
    for (int i = first; i < end; ++i) {
      if (const Key key = key_of(row[i], i); key > threshold) kept.push_back(key);
    }
    if (kept.size() >= 2 * size_t(k) + kRun) trim();
  }
  trim();
}

}  // namespace jaxkern::sampling
