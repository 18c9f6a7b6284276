// How a kernel template is declared. _jit/instances.py compiles it for one `Config`, a struct of
// types and constants. The template named `copy_rows` is these two:
//
//   template <class Config>
//   constexpr Block kCopyRowsBlock = {.threads = 128};
//   template <class Config>
//   JAXKERN_KERNEL copy_rows(const Parameters& p) { ... }
//
// Every Config has kSharedBytes, the most that the card gives a block.
#pragma once

#include "cuda/pack.cuh"

#define JAXKERN_KERNEL __device__ __forceinline__ void

namespace jaxkern {

struct Block {
  int threads;  // A launch may have fewer.
  size_t shared_bytes = 0;
  int min_resident = 0;  // Registers are limited so that a multiprocessor holds this many blocks.
};

template <class Parameters>
Parameters parameters_of(void (*kernel)(const Parameters&));

}  // namespace jaxkern
