// One step of generation: new tokens are normalised, rotated and written to a cache, and attend to
// it.
//
// The keys that the sequences use are counted in tiles of 64, one sequence after another, and that
// line is cut into equal shares. So the work is even whatever the lengths are. A sequence that is
// cut gives a partial result in each of its shares, and a second kernel merges those.
#pragma once

#include "cuda/sizes.h"

namespace jaxkern::attention {

enum class Stored { kAsQuery, kE4m3, kE5m2 };

// The keys [first, end) of a sequence are in use, and those from `length` on are new.
struct Span {
  int first, length, end;
  int count;  // Its real tokens. If it has failed, they give NaN.
  bool has_failed;

  JAXKERN_INLINE int first_tile() const { return (first < length ? first : length) / kTileSize; }
  // Even an idle sequence has one, for the block that writes its results.
  JAXKERN_INLINE int tiles() const { return end ? (end - 1) / kTileSize + 1 - first_tile() : 1; }
};

// The sequence that begins in a share and ends in a later one. `shares` is 0 if there is none.
struct alignas(8) Cut {
  int sequence, shares;
};

// A row is one query head of one token. Those of a key head are in the order [tokens, group].
template <class T>
struct CachedAttention {
  const T *query, *key, *value;  // [sequences, tokens, heads or key heads, width]
  void *keys, *values;           // [pages, slots, key heads, width]. A latent cache has no values.
  T* out;
  const int32_t* lengths;
  // These are optional.
  const int32_t *counts, *starts, *page_table;
  const void *query_norm, *key_norm;  // Of Config::Norm.
  const float *cos, *sin, *sinks, *factor;
  const float *key_scales, *value_scales;
  int key_scale_stride, value_scale_stride;

  // Share i has two partial results: 2 i for a sequence that began earlier, and 2 i + 1 for its
  // cut.
  float* partial_outs;   // [2 shares - 1, key heads, rows, value width]
  float* partial_stats;  // [2 shares - 1, key heads, rows, 2]
  Cut* cuts;             // [shares]

  float eps, scale, softcap;
  int window;  // How many keys before its own a query sees.
  int sequences, tokens, key_heads, pages, table_size, room;
  int shares, row_blocks;

  JAXKERN_INLINE Span span(int sequence) const {
    const int length = lengths[sequence];
    const int count = counts ? clamped(counts[sequence], 0, tokens) : tokens;
    const int start = starts ? starts[sequence] : 0;
    const bool has_failed = length < 0 || length > room - count;
    if (has_failed || count == 0) return {0, 0, 0, count, has_failed};
    const int first = clamped(start > length - window ? start : length - window, 0, room);
    return {first, length, length + count, count, false};
  }
};

}  // namespace jaxkern::attention
