// Loads and launches cubins, and calls host functions. It opens the driver itself, so it works in a
// build without nvcc too.

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <mutex>

#include "runtime/launch.h"
#include "runtime/library.h"
#include "xla/handler.h"

namespace jaxkern {
namespace {

using Handle = void*;                      // A CUcontext, CUmodule, CUfunction or CUevent.
constexpr int kMaxDynamicSharedBytes = 8;  // A CUfunction_attribute.
constexpr int kRelaxedCapture = 2;         // A CUstreamCaptureMode.
constexpr unsigned kUntimed = 2;           // A CUevent_flags.
constexpr size_t kMaxLoaded = 256;         // On each device.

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
  Api<Handle> unload_module{"cuModuleUnload"};
  Api<CUstream_st*, int*> is_capturing{"cuStreamIsCapturing"};
  Api<Handle*, u> create_event{"cuEventCreate"};
  Api<Handle, CUstream_st*> record_event{"cuEventRecord"};
  Api<Handle> query_event{"cuEventQuery"}, destroy_event{"cuEventDestroy_v2"};
  Api<Handle, u, u, u, u, u, u, u, CUstream_st*, void**, void**> launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

// Makes a stream's context current, and lets modules load while XLA records a command buffer.
class StreamContext {
 public:
  explicit StreamContext(CUstream_st* stream) {
    driver().context_of(stream, &context);
    driver().push_context(context);
    driver().swap_capture_mode.unchecked(&mode_);
  }
  ~StreamContext() {
    driver().swap_capture_mode.unchecked(&mode_);
    driver().pop_context.unchecked(&context);
  }

  Handle context;

 private:
  int mode_ = kRelaxedCapture;
};

struct Loaded {
  Handle module = nullptr, function = nullptr, last_launch = nullptr;  // The last is an event.
  unsigned shared_bytes = 0;
  uint64_t last_use = 0;
  bool is_in_graph = false;  // Which may launch it long after its handler last ran.
};
using Table = std::map<std::pair<Handle, std::string>, Loaded>;

// Unloads the module of this context that has been idle longest, if there are too many.
void evict_if_full(Table& table, Handle context) {
  auto oldest = table.end();
  size_t count = 0;
  for (auto entry = table.begin(); entry != table.end(); ++entry) {
    if (entry->first.first != context || entry->second.is_in_graph) continue;
    ++count;
    if (oldest == table.end() || entry->second.last_use < oldest->second.last_use) oldest = entry;
  }
  if (count < kMaxLoaded || driver().query_event.unchecked(oldest->second.last_launch)) return;
  driver().destroy_event.unchecked(oldest->second.last_launch);
  driver().unload_module.unchecked(oldest->second.module);
  table.erase(oldest);
}

// The machine code is for the card that it was compiled on. Any other compiles the PTX.
Loaded load(const Launch& launch, std::string_view ptx) {
  std::vector<uint64_t> aligned(launch.image.size() / 8 + 1);
  std::memcpy(aligned.data(), launch.image.data(), launch.image.size());
  Loaded loaded;
  if (driver().load_module.unchecked(&loaded.module, aligned.data())) {
    try {
      driver().load_module(&loaded.module, std::string(ptx).c_str());
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(
          std::string(launch.symbol) +
          " was compiled for another card, and this one cannot load its PTX (" + error.what() +
          "); trace the program again on this machine, or upgrade the driver");
    }
  }
  driver().find_function(&loaded.function, loaded.module, std::string(launch.symbol).c_str());
  driver().create_event(&loaded.last_launch, kUntimed);
  return loaded;
}

void enqueue(const RawCall& call, CUstream_st* stream) {
  static std::mutex mutex;
  static Table& table = *new Table;
  static uint64_t uses = 0;

  Launch launch(call);
  std::vector<void*> pointers = launch.pointers(), parameters;
  for (void*& pointer : pointers) parameters.push_back(&pointer);
  parameters.push_back(launch.numbers.data());
  const StreamContext current(stream);
  int is_capturing = 0;
  driver().is_capturing(stream, &is_capturing);

  const std::lock_guard lock(mutex);
  const Table::key_type key = {current.context, std::string(launch.digest)};
  if (!table.contains(key)) {
    if (!is_capturing) evict_if_full(table, current.context);
    table.emplace(key, load(launch, call.attribute<std::string_view>("ptx")));
  }
  Loaded& loaded = table.at(key);
  loaded.last_use = ++uses;
  loaded.is_in_graph |= is_capturing;
  if (launch.shared_bytes > loaded.shared_bytes) {
    driver().set_attribute(loaded.function, kMaxDynamicSharedBytes, launch.shared_bytes);
    loaded.shared_bytes = launch.shared_bytes;
  }
  const auto [x, y, z] = launch.block;
  driver().launch(loaded.function, launch.grid[0], launch.grid[1], launch.grid[2], x, y, z,
                  launch.shared_bytes, stream, parameters.data(), nullptr);
  if (!loaded.is_in_graph) driver().record_event(loaded.last_launch, stream);
}

void call_host_function(const RawCall& call, CUstream_st* stream) {
  const Launch launch(call);
  const std::vector<void*> pointers = launch.pointers();
  const StreamContext current(stream);
  load_library(launch.digest, launch.image)
      .call({pointers.data(), launch.numbers.data(), 0, launch.items, stream, nullptr, false, {}});
}

const Registration<enqueue> kLaunch("jaxkern_launch");
// It may allocate or wait, so a graph cannot record it.
const Registration<call_host_function> kFunction("jaxkern_function_fwd", no_workspace,
                                                 Capture::kRefused);

}  // namespace
}  // namespace jaxkern
