// The progress of a fixed-point iteration. An item has converged once, in every leaf of its state,
//
//   max|x_new - x| <= tolerance * (1 + max|x_new|).
#pragma once

#include <cstdint>

namespace jaxkern {

// Steps in one iteration of the WHILE node, which costs more than a launch does.
constexpr int kMaxUnroll = 16;

// max|x_new - x| and max|x_new| as the bits of doubles, which atomicMax orders with NaN on top.
struct StepNorms {
  unsigned long long change, size;
};

// One for each leaf of each item. Only the first leaf's counts the steps.
struct Progress {
  StepNorms norms[kMaxUnroll];
  int32_t steps, is_done;
};

}  // namespace jaxkern
