// Limits that attention's handlers and its Python code share.
#pragma once

#include "common/numeric.h"

namespace jaxkern::attention {

// No offset brings a window of this size into reach.
constexpr int64_t kUnboundedWindow = int64_t{1} << 40;

JAXKERN_INLINE int64_t clamp_window(int64_t side) {
  return clamped(side, -kUnboundedWindow, kUnboundedWindow);
}

constexpr int kMaxSliceWidth = 256;          // A warpgroup's registers hold 64 rows of this width.
constexpr int kMaxHeadSize = 576;            // Shared memory holds three tiles of 64 such rows.
constexpr int kMaxSequenceLength = 1 << 29;  // A position plus a window must fit an int.
// The most rows that a block takes at once. Arrays that are copied in tiles are padded to it.
constexpr int kMaxTileRows = 128;
// Past this, float32 is too coarse to recover probabilities from a logsumexp, so a slower kernel
// computes the row's derivatives.
constexpr int kMaxLogsumexp = 1 << 13;
// The most arrays that a user's function may read. Each takes room in a kernel's parameters.
constexpr int kMaxCaptured = 12;
constexpr int kHeadScales = 8;  // The floats of a HeadScales.

}  // namespace jaxkern::attention
