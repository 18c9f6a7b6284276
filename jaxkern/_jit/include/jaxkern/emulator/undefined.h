// Arithmetic that C++ leaves undefined, and for which a CPU gives other results than a GPU or ends
// the process. The compiler's sanitizer finds it, and calls these functions in place of its own.
#pragma once

#include <jaxkern/emulator/abi.h>

namespace jaxkern {

// Does not return.
inline void fail_at(abi::Site site, const char* message) {
#if !defined(JAXKERN_HOSTED) || defined(JAXKERN_USES_CUDA)
  if (block) block->fail(site, message);
#endif
#ifdef JAXKERN_HOSTED
  abandon_call(site, message);
#endif
}

}  // namespace jaxkern

// The data for each check starts with its file and line.
#define JAXKERN_CHECK(name, message)                                        \
  extern "C" __attribute__((used)) void __ubsan_handle_##name(void* data) { \
    jaxkern::fail_at(*static_cast<jaxkern::abi::Site*>(data), message);     \
  }
JAXKERN_CHECK(float_cast_overflow,
              "a cast to an integer type gets NaN or a float outside that type's range. A GPU "
              "saturates and the emulator cannot; clamp the float, or use __float2int_rz")
JAXKERN_CHECK(divrem_overflow, "an integer is divided by zero, or the smallest one by -1")
JAXKERN_CHECK(shift_out_of_bounds,
              "a shift is negative, or by all of its operand's bits or more. A GPU shifts them "
              "all out and the emulator cannot; treat that case apart")
JAXKERN_CHECK(type_mismatch_v1, "an address is not aligned for its type, which a GPU refuses")
#undef JAXKERN_CHECK

// These wrap around, as on a GPU. Only Clang reports them.
extern "C" __attribute__((used)) void __ubsan_handle_add_overflow(void*) {}
extern "C" __attribute__((used)) void __ubsan_handle_sub_overflow(void*) {}
extern "C" __attribute__((used)) void __ubsan_handle_mul_overflow(void*) {}
extern "C" __attribute__((used)) void __ubsan_handle_negate_overflow(void*) {}
