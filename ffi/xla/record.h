// Adds a handler's launches to XLA's CUDA graph as kernel nodes.
//
// Otherwise XLA captures each call into a graph of its own, and a dependent launch cannot cross
// from one graph to the next. XLA's interface for this is not stable yet, so _native.py registers
// it only with the releases of jaxlib that record.cc declares it for.
#pragma once

#include <functional>

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jaxkern {

// Runs a handler at XLA's record stage.
XLA_FFI_Error* record(const std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)>& handler,
                      XLA_FFI_CallFrame* frame);

}  // namespace jaxkern
