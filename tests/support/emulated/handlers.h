// Makes the CUDA handlers that follow it into handlers for XLA's CPU backend.
#pragma once

#include "runtime/scheduler.h"
#include "xla/handler.h"

namespace jaxkern {

// The card that the handlers see.
struct EmulatedCard {
  int multiprocessors, shared_bytes, reverses_threads;
};
inline EmulatedCard emulated_card;

// Runs a launch before it returns. `block` has its shape, and whatever `entry` reads.
void run_grid(EmulatedEntry entry, abi::Block block, int64_t blocks, size_t shared_bytes);

// Runs a handler on copies of its arrays, which have guards around them and start as NaN.
Job run_guarded(const CudaHandler& handler, RawCall call);

template <auto kHandler>
Job run_at_once(RawCall call) {
  return run_guarded(kHandler, call);
}

template <auto kHandler, int kTag = 0>
using EmulatedRegistration = Registration<run_at_once<kHandler>, kTag>;
#define Registration EmulatedRegistration

}  // namespace jaxkern
