// Linear attention and the gated delta rule. Each head has a state S [key_width, value_width]:
//
//   P = exp(log_decay[t]) S,   e = v - k P,   u = beta e,   S = P + k^T u,   out = scale q S.
//
// Without beta, u = e = v. A log decay of -inf, or the lowest float, is a reset: it drops the state
// even if that is not finite. The gradient runs the transposed recurrence backward in time, on the
// state's cotangent D:
//
//   D += scale q^T d_out,   y = k D,   d_v = beta y,   d_beta = y . e,   D = decay (D - k^T d_v).
//
// It has three steps. A forward scan saves e, and S before each chunk. A reverse scan saves y, and
// D after each chunk. The gradients of q, k and the decay then come from every chunk in parallel.
//
// Two sets of kernels do this with the same intermediate arrays: chunked ones on tensor cores, and
// recurrent ones that take a step at a time.
#pragma once

#include "common/batch.h"

namespace jaxkern::scan {

constexpr int kChunkSteps = 64;
// A warpgroup's registers hold 64 columns of the state. Keys that are not narrow take nearly all of
// them, so they leave room for one consumer in a block, and no room for a decay on each channel.
constexpr int kNarrowKeyWidth = 128, kMaxChunkedKeyWidth = 256;
constexpr int kMaxRecurrentWidth = 512;  // A warp's lanes hold 16 elements each.
// Its exponential is 0 in float32. The chunked kernels raise lower log decays to it, so that
// differences of their sums stay accurate.
constexpr int kMinLogDecay = -110;

struct LinearAttentionSizes {
  Batch batch;
  int steps, heads, key_heads, key_width, value_width;
  bool has_channel_decay;  // A decay for each key channel, and not one for each head.

  JAXKERN_INLINE int group_size() const { return heads / key_heads; }
  JAXKERN_INLINE int chunks() const { return (steps + kChunkSteps - 1) / kChunkSteps; }
  JAXKERN_INLINE int decay_width() const { return has_channel_decay ? key_width : 1; }
  // The gradient of a head's decay is written in parts, one for each 64 key channels.
  JAXKERN_INLINE int d_decay_width() const {
    return has_channel_decay ? key_width : (key_width + 63) / 64;
  }
};

// query and key are [steps, key_heads, key_width], value [steps, heads, value_width], log_decay
// [steps, heads, decay_width], beta [steps, heads] and initial [heads, key_width, value_width].
template <class T>
struct LinearAttentionInputs {
  Items<const T> query, key, value;
  Items<const float> log_decay, beta, initial;
};

// What the chunked kernels need of one chunk's gates. G is the cumulative log decay in the chunk.
// With a decay for each channel, q and k are stored already decayed, and the vectors by step are
// those of no decay.
struct alignas(16) ChunkGates {
  float log2_decay[kChunkSteps];       // G, in base 2
  float beta[kChunkSteps];             // 1 if there is none
  float from_start[kChunkSteps];       // exp(G[t])
  float to_end[kChunkSteps];           // exp(G[last] - G[t])
  float state_decay[kNarrowKeyWidth];  // exp(G[last]), by channel. It repeats for wider keys.
};

// Each chunk of each head has these 64 x 64 matrices, the second only for the delta rule.
enum ChunkMatrix { kScoreMatrix, kSolveMatrix };
// With a decay for each channel, each head has q exp(G), k exp(G[last] - G) and, for the delta
// rule, k exp(G).
enum DecayedOperand { kDecayedQuery, kUpdateKey, kReadKey };

}  // namespace jaxkern::scan
