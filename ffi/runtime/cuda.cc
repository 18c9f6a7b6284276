// Loads and launches cubins. It opens the driver itself, so it works in a build without nvcc too.

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <mutex>

#include "runtime/launch.h"
#include "support/handler.h"

namespace jaxkern {
namespace {

using Handle = void*;                       // A CUcontext, CUmodule or CUfunction.
constexpr int kMostDynamicSharedBytes = 8;  // A CUfunction_attribute.
constexpr int kRelaxedCapture = 2;          // A CUstreamCaptureMode.

void* driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the NVIDIA driver has no ") + name);
  return symbol;
}

// A function of the driver's, which throws if it fails.
template <class... Parameters>
struct Api {
  const char* name;
  void* address = driver_symbol(name);

  int unchecked(Parameters... arguments) const {
    return reinterpret_cast<int (*)(Parameters...)>(address)(arguments...);
  }

  void operator()(Parameters... arguments) const {
    if (const int status = unchecked(arguments...)) {
      const char* text = nullptr;
      Api<int, const char**>{"cuGetErrorString"}.unchecked(status, &text);
      throw std::runtime_error(std::string(name) + ": " + (text ? text : "unknown error"));
    }
  }
};

struct Driver {
  using u = unsigned;
  Api<CUstream_st*, Handle*> context_of{"cuStreamGetCtx"};
  Api<Handle> push_context{"cuCtxPushCurrent_v2"};
  Api<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Api<int*> swap_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Api<Handle*, const void*> load_module{"cuModuleLoadData"};
  Api<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  Api<Handle, int, int> set_attribute{"cuFuncSetAttribute"};
  Api<Handle, u, u, u, u, u, u, u, CUstream_st*, void**, void**> launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

// Makes a stream's context current, and lets modules load while XLA records a command buffer.
class OnStream {
 public:
  explicit OnStream(CUstream_st* stream) {
    driver().context_of(stream, &context);
    driver().push_context(context);
    driver().swap_capture_mode.unchecked(&mode_);
  }
  ~OnStream() {
    driver().swap_capture_mode.unchecked(&mode_);
    driver().pop_context.unchecked(&context);
  }

  Handle context;

 private:
  int mode_ = kRelaxedCapture;
};

// Modules stay loaded: a command buffer may launch one long after its handler last ran.
Handle function_for(const Launch& launch, Handle context) {
  struct Loaded {
    Handle function = nullptr;
    unsigned shared_bytes = 0;
  };
  static std::mutex mutex;
  static auto& table = *new std::map<std::pair<Handle, std::string>, Loaded>;

  const std::lock_guard lock(mutex);
  Loaded& loaded = table[{context, std::string(launch.digest)}];
  if (!loaded.function) {
    std::vector<uint64_t> aligned(launch.image.size() / 8 + 1);
    std::memcpy(aligned.data(), launch.image.data(), launch.image.size());
    Handle module;
    driver().load_module(&module, aligned.data());
    driver().find_function(&loaded.function, module, std::string(launch.symbol).c_str());
  }
  // The limit only grows, so no thread undoes another's request.
  if (launch.shared_bytes > loaded.shared_bytes) {
    driver().set_attribute(loaded.function, kMostDynamicSharedBytes, launch.shared_bytes);
    loaded.shared_bytes = launch.shared_bytes;
  }
  return loaded.function;
}

void enqueue(const RawCall& call, CUstream_st* stream) {
  Launch launch(call);
  std::vector<void*> pointers = launch.pointers(), parameters;
  for (void*& pointer : pointers) parameters.push_back(&pointer);
  parameters.push_back(launch.numbers.data());

  const OnStream current(stream);
  const auto [x, y, z] = launch.block;
  driver().launch(function_for(launch, current.context), launch.grid[0], launch.grid[1],
                  launch.grid[2], x, y, z, launch.shared_bytes, stream, parameters.data(), nullptr);
}

const Registration<enqueue> kLaunch("jaxkern_launch");

}  // namespace
}  // namespace jaxkern
