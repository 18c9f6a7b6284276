// An index into a thread's own array, for generated code.
#pragma once

namespace jaxkern {

// NVRTC 13.0 and 13.5 take a store to `array[64 - 2 * i]` to be at 64 or above, and then read the
// elements below as undefined. So the compiler must not see the constant inside an index.
__forceinline__ int local_index(int index) {
#ifdef __CUDACC_RTC__
  asm("" : "+r"(index));
#endif
  return index;
}

}  // namespace jaxkern
