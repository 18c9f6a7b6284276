// Replaces ffi/cuda/launch.cuh in the emulator: a launch runs its blocks before it returns.
#pragma once

#include <functional>
#include <stdexcept>

#include "runtime/scheduler.h"

struct CUstream_st;
using cudaStream_t = CUstream_st*;

namespace jaxkern {

// The card that the handlers see.
struct EmulatedCard {
  int multiprocessors, shared_bytes, pipeline_threads, reverses_threads;
};
inline EmulatedCard card;

inline int multiprocessor_count() { return card.multiprocessors; }
inline int max_shared_bytes() { return card.shared_bytes; }
template <class Kernel>
int max_block_threads(Kernel) {
  return card.pipeline_threads;
}

template <class Kernel>
int64_t resident_blocks(Kernel, dim3, size_t) {
  return card.multiprocessors;
}

template <class Kernel>
int resident_clusters(Kernel, dim3, size_t, unsigned) {
  return 0;
}

struct LaunchConfig {
  int64_t blocks;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), LaunchConfig shape, cudaStream_t,
            std::type_identity_t<Parameters>... arguments) {
  if (shape.shared_bytes > card.shared_bytes) throw std::runtime_error("too much shared memory");
  static thread_local std::function<void()> thread;
  thread = [&] { kernel(arguments...); };
  const auto [x, y, z] = shape.block;
  for (unsigned i = 0; i < shape.blocks; ++i) {
    const abi::Block block = {.grid = {unsigned(shape.blocks), 1, 1},
                              .shape = {x, y, z},
                              .index = {card.reverses_threads ? unsigned(shape.blocks) - 1 - i : i},
                              .threads = int(x * y * z),
                              .is_reversed = bool(card.reverses_threads)};
    run_block([](abi::Block* block) { run_threads(block, std::ref(thread)); }, block,
              shape.shared_bytes);
  }
}

}  // namespace jaxkern
