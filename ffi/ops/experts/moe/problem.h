// An expert layer. Slot t * top + j is token t's j-th choice. Slots are sorted by expert, and those
// whose id is out of range come last. With grouped GEMMs over the sorted rows:
//
//   value     hidden = x[token] w_in,   y[t] = sum_j gate act(hidden) w_out
//   gradient  u = d_y[token] w_out^T,   d_gate = u . act(hidden),   d_hidden = gate u act'(hidden),
//             d_w_out = (gate act(hidden))^T d_y[token],   d_w_in = x[token]^T d_hidden,
//             d_x[t] = sum_j d_hidden w_in^T
//
// So the gradient needs only `hidden`. It is stored by slot, as are the terms of both sums over j.
// Each of the value's two GEMMs may add a bias.
#pragma once

#include "common/batch.h"
#include "cuda/sizes.h"

namespace jaxkern::experts {

constexpr int kMaxExperts = 8191;  // The sort has a counter for each in shared memory.

constexpr int kSortThreads = 256, kSortWarps = kSortThreads / kWarpSize;
constexpr int kMaxSortBlocks = 64;  // Each block reads the counts of all.
constexpr int kMinSortSlots = 1024;

struct SortSlots {
  Batch batch;
  int slots, top, experts, blocks;
  Items<const int32_t> ids;
  int32_t* counts;                       // [batch, blocks, buckets]
  Items<int32_t> order, tokens, bounds;  // Each sorted row's slot and token; [experts, 2]

  static int blocks_for(int64_t slots) {
    const int64_t wanted = ceil_div(slots, kMinSortSlots);
    return wanted < kMaxSortBlocks ? wanted : kMaxSortBlocks;
  }
  JAXKERN_INLINE int buckets() const { return experts + 1; }
  size_t shared_bytes() const { return (buckets() + kSortWarps) * sizeof(int); }
  JAXKERN_INLINE int first_slot(int block) const { return int64_t{slots} * block / blocks; }
};

// out[t] = sum_j gates[t, j] terms[t, j], in order of j. A term whose id is out of range or whose
// gate is 0 is not read.
template <class T>
struct Combine {
  int64_t tokens;  // Counted over the whole batch.
  int top, experts, row_packs;
  bool applies_gates;  // The gradient's terms have them already.
  const T* terms;
  const int32_t* ids;
  const float* gates;
  T* out;
};

// What lies between the gradient's GEMMs.
template <class T>
struct ActivationGradient {
  int64_t items;
  int slots, top, experts, width;
  const int32_t *order, *ids;
  const float* gates;
  const T *hidden, *u;     // By slot, and sorted.
  T *d_hidden, *weighted;  // Both sorted, and optional. `weighted` may be `u`.
  float* d_gates;
  // Each row's token, or -1 if its gate is 0, so that the token's values stay out.
  int32_t* tokens;
};

}  // namespace jaxkern::experts
