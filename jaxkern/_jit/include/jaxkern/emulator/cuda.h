// The prelude's part for a CPU: CUDA C++ in plain C++. It includes no system header, so that a
// kernel compiles in a fraction of a second.
#pragma once

#define __CUDACC__
#define CUDART_VERSION 12000
#define CUDA_VERSION CUDART_VERSION
#define __device__
#define __host__
#define __global__
#define __constant__
#define __managed__
#define __inline__ inline
#define __noinline__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block never leaves its thread of the host, and that thread runs no other meanwhile.
#define __shared__ thread_local
#define JAXKERN_ENTRY(...) static inline void
#define JAXKERN_UNCHECKED __attribute__((no_sanitize("thread")))  // By lockstep.h.

#ifndef JAXKERN_HOSTED
#define NULL __null

using size_t = __SIZE_TYPE__;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;
#endif

namespace jaxkern {
using Int64 = __INT64_TYPE__;
using UInt64 = __UINT64_TYPE__;
}  // namespace jaxkern

// So that `using namespace` compiles beside kernels that need a GPU.
namespace cub {}
namespace nvcuda::wmma {}

#include <jaxkern/emulator/atomics.h>
#include <jaxkern/emulator/block.h>
#include <jaxkern/emulator/conversions.h>
#include <jaxkern/emulator/intrinsics.h>
#include <jaxkern/emulator/math.h>
#include <jaxkern/emulator/rounded_arithmetic.h>
#include <jaxkern/emulator/warp.h>
