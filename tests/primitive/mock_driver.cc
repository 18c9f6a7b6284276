// Runs the CUDA runtime's handlers against a mock driver for two cards. A stream is also its
// card's context. Card 0 is in a collective: one kind of call to it blocks until card 1 has run.

#include <dlfcn.h>

#include <atomic>
#include <fstream>
#include <iostream>
#include <iterator>
#include <latch>
#include <thread>

#define dlopen(name, flags) dlopen(nullptr, flags)  // This program is the driver.
#include "runtime/cuda.cc"
#include "runtime/kernel_table.cc"

struct CUstream_st {
  std::atomic<int> launches, modules;
};

namespace {

CUstream_st cards[2];
thread_local CUstream_st* current;
std::string blocking_call;
std::latch is_blocked(1), has_run(1);

int may_block(std::string_view call) {
  if (current == cards && call == blocking_call && !is_blocked.try_wait()) {
    is_blocked.count_down();
    has_run.wait();
  }
  return 0;
}

int make_handle(void** handle) {
  *handle = current;
  return 0;
}

}  // namespace

// clang-format off
extern "C" {
int cuStreamGetCtx(void* stream, void** context) { *context = stream; return 0; }
int cuCtxPushCurrent_v2(CUstream_st* context) { current = context; return 0; }
int cuModuleLoadData(void** module) { ++current->modules; return may_block("load") + make_handle(module); }
int cuModuleUnload() { --current->modules; return may_block("unload"); }
int cuModuleGetFunction(void** function, void* module) { *function = module; return 0; }
int cuEventCreate(void** event) { return make_handle(event); }
int cuLaunchKernelEx(void*, void* function) { ++current->launches; return may_block("launch") + (function != current); }
int cuCtxPopCurrent_v2() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuStreamIsCapturing() { return 0; }
int cuEventRecord() { return 0; }
int cuEventQuery() { return 0; }
int cuEventDestroy_v2() { return 0; }
int cuGetErrorString() { return 0; }
int cuCtxGetDevice() { return 0; }
int cuDeviceGetAttribute() { return 0; }
int cuOccupancyMaxActiveClusters() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
}
// clang-format on

namespace jaxkern {

std::vector<Target>& targets() { return *new std::vector<Target>; }
BoundHandler bind_handler(const char*, CudaHandler, Capture) { return {}; }

RawCall call_of(std::string_view digest, std::string_view image, std::vector<Buffer> arrays = {}) {
  static const int64_t shape[] = {1, 1, 1, 1, 1, 1, 1, 0};
  return {arrays,
          {},
          {{"symbol", digest},
           {"digest", digest},
           {"image", image},
           {"ptx", image},
           {"shape", RawCall::Integers(shape)},
           {"numbers", RawCall::Integers()}}};
}

}  // namespace jaxkern

// Takes the call that blocks, and a host function's library. Prints what each card did.
int main(int, char** argv) {
  blocking_call = argv[1];
  std::ifstream file(argv[2], std::ios::binary);
  const std::string library(std::istreambuf_iterator<char>(file), {});
  int calls[2] = {};
  const auto run = [&](int card) {
    for (int i = 0; i < 300; ++i) {
      jaxkern::enqueue(jaxkern::call_of(std::to_string(i), "cubin"), cards + card);
      const auto synchronise = +[] { may_block("synchronise"); };
      jaxkern::call_host_function(
          jaxkern::call_of("f", library, {{.data = calls + card}, {.data = (void*)synchronise}}),
          cards + card);
    }
  };
  std::thread first(run, 0);
  is_blocked.wait();
  run(1);
  has_run.count_down();
  first.join();
  for (int i : {0, 1})
    std::cout << cards[i].launches << ' ' << cards[i].modules << ' ' << calls[i] << '\n';
}
