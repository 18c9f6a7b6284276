// Comes first in a file that is compiled with built-in kernels, for the emulator.
#pragma once

// clang-format off
// The host's code comes before the macros that stand in for CUDA.
#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "common/numeric.h"
#ifndef JAXKERN_INSTANCE
#include "handlers.h"
#endif

#include <jaxkern/emulator/cuda.h>
#include <jaxkern/emulator/half.h>
// clang-format on

#define __launch_bounds__(...)
#define __grid_constant__

// The only inline PTX outside cuda/mma/ptx.cuh is hints to the compiler and the caches.
#define volatile(...) ("")
#define __builtin_assume(condition)

#define exp2_approx exp2f
#define tanh_approx tanhf
#define __nanosleep(time) __activemask()  // It lets the other threads run.
