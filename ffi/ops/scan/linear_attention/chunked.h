// What the chunked kernels take.
#pragma once

#include "cuda/mma/tile_array.h"
#include "ops/scan/linear_attention/problem.h"

namespace jaxkern::scan {

template <class T>
struct ChunkPrepare {
  TileArray<T> matrices;  // [heads, chunks, ChunkMatrix, 64, 64]
  TileArray<T> decayed;   // [steps, heads, DecayedOperand, key_width]
  LinearAttentionSizes sizes;
  float scale;
  LinearAttentionInputs<T> in;
  Items<float> gates;  // ChunkGates [heads, chunks]

  JAXKERN_INLINE int64_t chunk_count() const {
    return sizes.batch.size() * sizes.chunks() * sizes.heads;
  }
};

// The reverse scan takes d_out as `value`, and the state's cotangent as `initial`.
template <class T>
struct ChunkScan {
  // With a decay for each channel, `key` has every DecayedOperand, and `query` is the same array.
  TileArray<T> query, key, value;            // A missing value is zeros.
  TileArray<T> matrices;                     // Only with a decay for each channel.
  TileArray<T> solves, saved_solves;         // Each chunk's N, from one scan for later ones.
  TileArray<T> out;                          // The output; or E if there is no query; or Y.
  TileArray<T> checkpoints;                  // [heads, chunks, value_width, key_width]
  TileArray<T> added_outputs, added_states;  // From chunk_tangent.cuh, and shaped as those two.
  LinearAttentionSizes sizes;
  float scale;
  int segments, segment_chunks;
  Items<const float> gates, initial;  // Each segment has its own `initial` and `state`.
  Items<float> state;
  int blocks;  // For each segment of an item.
};

constexpr int kJoinColumns = 16;  // The columns of a state that one block joins.

struct JoinSegments {
  Batch batch;
  int segments, heads, key_width, value_width;
  bool reverse;
  Items<const float> transitions;  // [segments, heads, key_width, key_width]
  Items<const float> increments;   // [segments, heads, key_width, value_width], as `incoming` is.
  Items<const float> initial;      // Optional
  Items<float> incoming;

  JAXKERN_INLINE int column_tiles() const { return ceil_div(value_width, kJoinColumns); }
};

template <class T>
struct ChunkTangent {
  TileArray<T> query, key, d_query, d_key, d_value, errors, checkpoints;
  TileArray<T> values;  // Only for the delta rule.
  TileArray<T> added_outputs, added_states;
  LinearAttentionSizes sizes;
  float scale;
  Items<const float> gates, d_log_decay, d_beta;
};

template <class T>
struct ChunkGradient {
  TileArray<T> query, key, d_out, errors, d_updates, checkpoints, d_checkpoints;
  TileArray<T> d_query, d_key;  // [steps, key_heads * parts, key_width]
  TileArray<T> d_value;         // Only for the delta rule. It may be `d_updates`' buffer.
  LinearAttentionSizes sizes;
  float scale;
  int parts;
  Items<const float> gates, log_decay;
  Items<const int32_t> needs_repair;  // Those key heads are skipped.
  Items<float> d_log_decay, d_beta;
};

}  // namespace jaxkern::scan
