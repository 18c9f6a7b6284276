// The progress of a fixed-point iteration. jaxkern/_ops/solve/iteration.py gives the rule by which
// it stops: each leaf's error is estimated from how fast its changes fall.
#pragma once

#include <cstdint>

namespace jaxkern::solve {

// Steps in one iteration of the WHILE node, which costs more than a launch does.
constexpr int kMaxUnroll = 16;

// The steps over which a slow contraction is measured.
constexpr int kWindowSteps = 8;

// max|x_new - x|, max|x_new| and, at the end of a window, max|x_new - x at its start|. They are the
// bits of doubles, which atomicMax orders with NaN on top.
struct alignas(16) StepNorms {
  unsigned long long change, size, drift;
};

// One for each leaf of each item. Only the first leaf's counts the steps.
struct Progress {
  StepNorms norms[kMaxUnroll];
  unsigned long long last_change, last_drift;  // From before this iteration of the WHILE node.
  double epsilon;                              // The leaf's machine epsilon.
  int32_t steps, is_done;
};

}  // namespace jaxkern::solve
