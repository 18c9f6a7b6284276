// Comes first in a file that runs built-in kernels in the emulator.
#pragma once

// In float32, the only inline PTX outside cuda/mma/ptx.cuh is hints to the compiler and the caches.
#define volatile(...) ("")
#define __builtin_assume(condition)

#include "common/numeric.h"

#define exp2_approx exp2f
#define tanh_approx tanhf
#define __nanosleep(time) __activemask()  // It lets the other threads run.
