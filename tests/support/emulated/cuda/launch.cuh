// Replaces ffi/cuda/launch.cuh in the emulator, whose card is an sm_80 with no clusters.
#pragma once

#include "emulation.h"

using cudaStream_t = CUstream_st*;

inline int cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  memset(to, byte, bytes);
  return 0;
}

namespace jaxkern {

inline void check_cuda(int) {}
inline int multiprocessor_count() { return emulated_card.multiprocessors; }
inline int max_shared_bytes() { return emulated_card.shared_bytes; }
int ptx_version(auto) { return 80; }
bool cluster_fits(auto, dim3, unsigned) { return false; }
int resident_clusters(auto, dim3, size_t, unsigned) { return 0; }
int64_t resident_blocks(auto, dim3, size_t = 0) { return emulated_card.multiprocessors; }

struct LaunchConfig {
  int64_t blocks;
  dim3 block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), LaunchConfig shape, cudaStream_t,
            std::type_identity_t<Parameters>... arguments) {
  static thread_local std::function<void()> thread;
  thread = [&] { kernel(arguments...); };
  run_grid([](abi::Block* block) { run_threads(block, std::ref(thread)); },
           {.shape = {shape.block.x, shape.block.y, shape.block.z}}, shape.blocks,
           shape.shared_bytes);
}

}  // namespace jaxkern
