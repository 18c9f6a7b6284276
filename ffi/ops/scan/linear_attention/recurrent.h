// What the recurrent kernels take.
#pragma once

#include "ops/scan/linear_attention/problem.h"

namespace jaxkern::scan {

// A thread holds kLaneElements of each of kThreadLines rows or columns. Each number that it reads
// from shared memory is then used at least four times.
constexpr int kLaneElements = 16, kThreadLines = 4;

// The reverse scan takes d_out as `value`, and the state's cotangent as `initial`.
template <class T>
struct RecurrentScan {
  LinearAttentionSizes sizes;
  float scale;
  LinearAttentionInputs<T> in, tangent;
  Items<const int32_t> needs_repair;  // If given, only those key heads run.
  Items<T> out;                       // The output; or e if there is no query; or y in reverse.
  Items<T> checkpoints;               // [heads, chunks, value_width, key_width]
  Items<float> state;                 // It may be `initial`'s buffer.
  bool has_aligned_state;             // Rows of `initial` and `state` are whole packs.
};

template <class T>
struct RecurrentGradient {
  LinearAttentionSizes sizes;
  float scale;
  int parts;
  LinearAttentionInputs<T> in;
  Items<const int32_t> needs_repair;  // If given, only those key heads run.
  Items<const T> d_out, errors, d_updates, checkpoints, d_checkpoints;
  Items<T> d_query, d_key;  // [steps, key_heads * parts, key_width]
  Items<T> d_value;         // Only for the delta rule. It may be `d_updates`' buffer.
  Items<float> d_log_decay, d_beta;
};

}  // namespace jaxkern::scan
