// The start of a library that gives XLA's CPU backend some CUDA handlers, whose files follow this
// one in the same translation unit. Their kernels must not declare `extern __shared__` arrays.

// clang-format off
// The host's code comes before the macros that stand in for CUDA.
#include "cpu/job.cc"
#include "runtime/fiber.cc"
#include "runtime/scheduler.cc"
#include "xla/call.cc"
#include "xla/handler.cc"

#include <jaxkern/emulator/cuda.h>
#include <jaxkern/emulator/half.h>

#define __launch_bounds__(...)
#define __grid_constant__
#include "emulation.h"
#include "cuda/launch.cuh"
// clang-format on

namespace jaxkern {

template <auto kHandler>
Job run_at_once(RawCall call) {
  kHandler(call, nullptr);
  return {{1, [](int64_t) {}}};
}

template <auto kHandler, int kTag = 0>
using EmulatedRegistration = Registration<run_at_once<kHandler>, kTag>;
#define Registration EmulatedRegistration

#pragma GCC visibility push(default)
extern "C" {
int target_count() { return targets().size(); }
const char* target_name(int i) { return targets()[i].name; }
auto target_entry(int i) { return targets()[i].entry; }
int64_t target_workspace(int i, int count, const char** names, const int64_t* values) {
  Sizes sizes;
  for (int j = 0; j < count; ++j) sizes[names[j]] = values[j];
  return targets()[i].workspace(sizes);
}
void set_card(int multiprocessors, int shared_bytes, int pipeline_threads, int reverses_threads) {
  card = {multiprocessors, shared_bytes, pipeline_threads, reverses_threads};
}
}
#pragma GCC visibility pop

}  // namespace jaxkern
