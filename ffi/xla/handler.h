// The table of XLA targets. Only handler.cc sees XLA's headers, which keeps builds short.
#pragma once

#include <vector>

#include "cpu/job.h"
#include "xla/call.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;
struct CUstream_st;

namespace jaxkern {

// A CPU handler describes the work; a CUDA handler enqueues it. Either reports errors by throwing.
using CpuHandler = std::function<Job(RawCall)>;
using CudaHandler = std::function<void(RawCall, CUstream_st*)>;

// How many Accum elements of scratch a call needs. Python asks while it lowers the call.
using WorkspaceSize = int64_t (*)(const Sizes&);

struct Target {
  const char* platform;
  const char* name;
  XLA_FFI_Error* (*entry)(XLA_FFI_CallFrame*);
  WorkspaceSize workspace;
};

std::vector<Target>& targets();

using BoundHandler = std::function<XLA_FFI_Error*(XLA_FFI_CallFrame*)>;
// Whether a CUDA handler may run while its stream is recorded into a graph.
enum class Capture { kAllowed, kRefused };
BoundHandler bind_handler(const char* name, CpuHandler handler, Capture);
BoundHandler bind_handler(const char* name, CudaHandler handler, Capture capture);

// Runs `enqueue` inside a named range for profilers. The CUDA build fills it in.
inline void (*in_profiler_range)(const char* name, const std::function<void()>& enqueue) = nullptr;

const CudaHandler& capturable_handler(std::string_view name);

inline int64_t no_workspace(const Sizes&) { return 0; }

// A static Registration adds its handler to the table when the module loads. One handler can take
// several names under different tags.
template <auto kHandler, int kTag = 0>
struct Registration {
  explicit Registration(const char* name, WorkspaceSize workspace = no_workspace,
                        Capture capture = Capture::kAllowed) {
    // Never freed: XLA's threads may outlive static destructors.
    static const BoundHandler* bound = new BoundHandler(bind_handler(name, kHandler, capture));
    targets().push_back({std::is_invocable_v<decltype(kHandler), RawCall> ? "cpu" : "cuda", name,
                         [](XLA_FFI_CallFrame* frame) { return (*bound)(frame); }, workspace});
  }
};

}  // namespace jaxkern
