// What the generated entry of a host function needs, under nvcc or a plain C++ compiler.
#pragma once

#include <cassert>
#include <cmath>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>

#include <jaxkern/emulator/abi.h>

namespace jaxkern {
static thread_local abi::HostCall* host_call;
static thread_local void* current_stream;
inline void* stream() { return current_stream; }

// For a failure in code that the compiler takes not to throw. No destructor runs.
static thread_local std::jmp_buf call_start;
[[noreturn]] inline void abandon_call(abi::Site site, const char* message) {
  std::snprintf(host_call->error, sizeof(host_call->error), "%s:%d: %s", site.file, site.line,
                message);
  std::longjmp(call_start, 1);
}
}  // namespace jaxkern

// Error checks often end the program. Here that would be Python's.
[[noreturn]] inline void jaxkern_exit(int status) {
  throw std::runtime_error("the function called exit(" + std::to_string(status) + ")");
}
[[noreturn]] inline void jaxkern_abort() {
  throw std::runtime_error("the function called abort()");
}
namespace std {
using ::jaxkern_abort, ::jaxkern_exit;
}

#ifdef __NVCC__
#include <cuda_runtime.h>
#elif defined(JAXKERN_USES_CUDA)
#include <jaxkern/emulator/runtime.h>
#else
#define __forceinline__ inline
#endif

#if !defined(__NVCC__) || !defined(__CUDA_ARCH__)
#ifdef __NVCC__
#pragma nv_diag_suppress 20011, 20014
#endif
inline void jaxkern_assert_fail(const char* text, const char* file, unsigned line, const char*) {
  throw std::runtime_error(file + (":" + std::to_string(line)) + ": assertion failed: " + text);
}
#define __assert_fail jaxkern_assert_fail
#define exit(status) jaxkern_exit(status)
#define abort() jaxkern_abort()
#endif

#define JAXKERN_HOST_ENTRY extern "C" __attribute__((visibility("default"))) void jaxkern_call_1

namespace jaxkern {

#if defined(__NVCC__) || defined(JAXKERN_USES_CUDA)
inline void check(cudaError_t status) {
  if (status) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}
inline void check_launches() { check(cudaGetLastError()); }
#else
inline void check_launches() {}
#endif
template <class Result>
void check(const Result&) {}

#ifdef __NVCC__
// A scalar that the function takes by value must first come from the card.
template <class E>
E load(const E* operand) {
  E value;
  const auto own = static_cast<cudaStream_t>(stream());
  check(cudaMemcpyAsync(&value, operand, sizeof(E), cudaMemcpyDeviceToHost, own));
  check(cudaStreamSynchronize(own));
  return value;
}

inline void make_wait(void* waiting, void* earlier) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  cudaEventRecord(event, static_cast<cudaStream_t>(earlier));
  cudaStreamWaitEvent(static_cast<cudaStream_t>(waiting), event);
  cudaEventDestroy(event);
}
#else
template <class E>
E load(const E* operand) {
  return *operand;
}

inline void make_wait(void*, void*) {}
#endif

// XLA's stream does not wait for the default one by itself, nor that for it. Each GPU has its own
// copy of the library, and so of the mutex: a call that waits for one card holds up no other.
template <class Function>
void for_each_item(abi::HostCall* call, bool uses_default_stream, bool has_state, Function run) {
  static std::mutex mutex;
  std::unique_lock lock(mutex, std::defer_lock);
  if (has_state) lock.lock();
  host_call = call;
  current_stream = uses_default_stream ? nullptr : call->stream;
  const auto reporting = [&](auto step) {
    try {
      step();
    } catch (const std::exception& error) {
      if (!*call->error) std::snprintf(call->error, sizeof(call->error), "%s ", error.what());
    } catch (...) {
      std::snprintf(call->error, sizeof(call->error), "the function threw an exception");
    }
  };
  reporting([&] {
    if (setjmp(call_start)) return;
    make_wait(nullptr, call->stream);
    for (long long item = call->first; item < call->last; ++item) {
      if constexpr (std::is_void_v<decltype(run(0))>) {
        run(item);
      } else {
        check(run(item));
      }
      check_launches();
    }
  });
  reporting(check_launches);  // So that the next call does not find this one's error.
  reporting([&] { make_wait(call->stream, nullptr); });
}

}  // namespace jaxkern

#include <jaxkern/entry.h>
