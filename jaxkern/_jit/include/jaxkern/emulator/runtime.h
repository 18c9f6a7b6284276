// CUDA's runtime for an emulated host function. Memory is the host's, and each call ends before it
// returns, so streams and events have nothing to do.
#pragma once

#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 800
#endif

#include <jaxkern/emulator/runtime_queries.h>

inline cudaDeviceProp jaxkern::card() { return {}; }

// clang-format off
template <class T> cudaError cudaMalloc(T** memory, size_t bytes) {
  *memory = static_cast<T*>(std::aligned_alloc(256, bytes / 256 * 256 + 256));
  if (*memory) memset((void*)*memory, jaxkern::abi::kPoison, bytes);
  return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}
template <class T> cudaError cudaMallocAsync(T** memory, size_t bytes, cudaStream_t) { return cudaMalloc(memory, bytes); }
inline cudaError cudaFree(void* memory) { std::free(memory); return cudaSuccess; }
inline cudaError cudaFreeAsync(void* memory, cudaStream_t) { return cudaFree(memory); }
inline cudaError cudaMemset(void* to, int value, size_t bytes) { memset(to, value, bytes); return cudaSuccess; }
inline cudaError cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t = nullptr) { return cudaMemset(to, value, bytes); }
inline cudaError cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { memmove(to, from, bytes); return cudaSuccess; }
inline cudaError cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = nullptr) { return cudaMemcpy(to, from, bytes, kind); }
template <class V>
cudaError cudaMemcpyToSymbol(V& symbol, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind kind = {}, cudaStream_t = nullptr) {
  return offset + bytes > sizeof(V) ? jaxkern::last_error = cudaErrorInvalidValue : cudaMemcpy((char*)&symbol + offset, from, bytes, kind);
}
template <class V>
cudaError cudaMemcpyFromSymbol(void* to, V& symbol, size_t bytes, size_t offset = 0, cudaMemcpyKind kind = {}, cudaStream_t = nullptr) {
  return offset + bytes > sizeof(V) ? jaxkern::last_error = cudaErrorInvalidValue : cudaMemcpy(to, (const char*)&symbol + offset, bytes, kind);
}
#define cudaMemcpyToSymbolAsync cudaMemcpyToSymbol
#define cudaMemcpyFromSymbolAsync cudaMemcpyFromSymbol
// clang-format on

namespace jaxkern {

template <class Thread>
void run_grid(dim3 grid, dim3 shape, size_t shared_bytes, const Thread& thread) {
  const double threads = 1.0 * shape.x * shape.y * shape.z;
  if (threads < 1 || threads > 1024 || shape.z > 64 || !grid.x || !grid.y || !grid.z ||
      grid.y > 65535 || grid.z > 65535 || shared_bytes > cudaDeviceProp{}.sharedMemPerBlockOptin) {
    last_error = cudaErrorInvalidConfiguration;
    return;
  }
  static thread_local const Thread* running;
  running = &thread;
  const auto entry = [](abi::Block* given) {
    static thread_local char failure[sizeof(abi::HostCall::error)];
    try {  // An exception cannot leave a fiber.
      return run_threads(given, *running);
    } catch (const std::exception& error) {
      std::snprintf(failure, sizeof(failure), "%s", error.what());
    }
    given->fail({"a kernel", 0}, failure);
  };
  const struct Leaving {
    ~Leaving() { block = nullptr; }  // So that a failure in host code is not taken for a kernel's.
  } leaving;
  abi::Block next{.grid = {grid.x, grid.y, grid.z}, .shape = {shape.x, shape.y, shape.z}};
  next.threads = threads;
  next.is_reversed = host_call->is_reversed;
  for (auto& z = next.index[2] = 0; z < grid.z; ++z) {
    for (auto& y = next.index[1] = 0; y < grid.y; ++y) {
      for (auto& x = next.index[0] = 0; x < grid.x; ++x) {
        host_call->run_block(entry, next, shared_bytes);
      }
    }
  }
}

// What `kernel<<<...>>>` is rewritten to. The arguments are evaluated once.
template <class Kernel>
auto launcher(Kernel kernel, dim3 grid, dim3 shape, size_t shared_bytes = 0, cudaStream_t = {}) {
  return [=](auto... arguments) {
    run_grid(grid, shape, shared_bytes, [&] { kernel(arguments...); });
  };
}

}  // namespace jaxkern
