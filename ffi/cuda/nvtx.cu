// NVTX ranges around the CUDA handlers. With no profiler attached, each costs a few nanoseconds.
#include "xla/handler.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace jaxkern {
namespace {

void in_range(const char* name, const std::function<void()>& enqueue) {
  struct Range {
    ~Range() { nvtxRangePop(); }
  };
  nvtxRangePushA(name);
  const Range range;
  enqueue();
}

const bool kIsInstalled = (in_profiler_range = in_range);

}  // namespace
}  // namespace jaxkern
#endif
