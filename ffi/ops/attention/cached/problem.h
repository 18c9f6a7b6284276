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

// At a batch of one the kernels take a few microseconds, so every size that they divide by is in
// their configuration. A row is one query head of one token. Those of a key head are in the order
// [tokens, group].
template <class T>
struct CachedAttention {
  const T *query, *key, *value;  // [sequences, tokens, heads or key heads, width]
  void *keys, *values;           // [pages, slots, key heads, width]. A latent cache has no values.
  T* out;
  const int32_t* lengths;
  // These are optional.
  const int32_t *counts, *starts, *page_table;
  const void *query_norm, *key_norm;  // Their elements are Config::Norm.
  const float *cos, *sin, *sinks, *factor;
  const float *key_scales, *value_scales;
  int key_scale_stride, value_scale_stride;

  // Share i has two partial results: 2 i for a sequence that began earlier, and 2 i + 1 for its
  // cut.
  float* partial_outs;   // [2 shares - 1, key heads, rows, value width]
  float* partial_stats;  // [2 shares - 1, key heads, rows, 2]

  float eps, scale, softcap;
  int window;  // How many keys before its own a query sees.
  int pages, table_size, room;
};

}  // namespace jaxkern::attention
