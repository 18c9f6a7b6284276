// Loads and launches cubins, and calls host functions. It opens the driver itself, so it works in a
// build without nvcc too.

#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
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

// Loading, unloading and launching can each block for as long as a card is busy, and the card may
// be waiting in a collective for another's launch. So no lock that two kernels share is held
// meanwhile.
class Kernel {
 public:
  // The machine code is for the card that it was compiled on. Any other compiles the PTX.
  void prepare(const Launch& launch, std::string_view ptx) {
    const std::lock_guard lock(mutex_);
    if (!module_) load(launch, ptx);
    if (!function_) {
      driver().find_function(&function_, module_, std::string(launch.symbol).c_str());
    }
    if (!last_launch_) driver().create_event(&last_launch_, kUntimed);
    if (launch.shared_bytes > shared_bytes_) {
      driver().set_attribute(function_, kMaxDynamicSharedBytes, launch.shared_bytes);
      shared_bytes_ = launch.shared_bytes;
    }
  }

  void enqueue(Launch& launch, CUstream_st* stream, bool is_capturing) const {
    std::vector<void*> pointers = launch.pointers(), parameters;
    for (void*& pointer : pointers) parameters.push_back(&pointer);
    parameters.push_back(launch.numbers.data());
    const auto [x, y, z] = launch.block;
    driver().launch(function_, launch.grid[0], launch.grid[1], launch.grid[2], x, y, z,
                    launch.shared_bytes, stream, parameters.data(), nullptr);
    if (!is_capturing) driver().record_event(last_launch_, stream);
  }

  bool is_running() const { return last_launch_ && driver().query_event.unchecked(last_launch_); }

  void unload() const {
    if (last_launch_) driver().destroy_event.unchecked(last_launch_);
    if (module_) driver().unload_module.unchecked(module_);
  }

 private:
  void load(const Launch& launch, std::string_view ptx) {
    std::vector<uint64_t> aligned(launch.image.size() / 8 + 1);
    std::memcpy(aligned.data(), launch.image.data(), launch.image.size());
    Handle module = nullptr;
    if (driver().load_module.unchecked(&module, aligned.data())) {
      try {
        driver().load_module(&module, std::string(ptx).c_str());
      } catch (const std::runtime_error& error) {
        throw std::runtime_error(
            std::string(launch.symbol) +
            " was compiled for another card, and this one cannot load its PTX (" + error.what() +
            "); trace the program again on this machine, or upgrade the driver");
      }
    }
    module_ = module;
  }

  std::mutex mutex_;
  Handle module_ = nullptr, function_ = nullptr, last_launch_ = nullptr;  // The last is an event.
  unsigned shared_bytes_ = 0;
};

// The kernels of one GPU.
class KernelTable {
 public:
  static KernelTable& of(Handle context) {
    static std::mutex mutex;
    static auto& tables = *new std::map<Handle, KernelTable>;
    const std::lock_guard lock(mutex);
    return tables[context];
  }

  // A kernel stays loaded while the result is held.
  std::shared_ptr<Kernel> find(std::string_view digest, bool is_capturing) {
    std::unique_lock lock(mutex_);
    const auto [position, is_new] = entries_.try_emplace(std::string(digest));
    Entry& entry = position->second;
    entry.last_use = ++uses_;
    entry.is_in_graph |= is_capturing;
    const std::shared_ptr<Kernel> kernel = entry.kernel;
    const std::shared_ptr<Kernel> evicted = is_new && !is_capturing ? evict_if_full() : nullptr;
    lock.unlock();
    if (evicted) evicted->unload();
    return kernel;
  }

 private:
  struct Entry {
    std::shared_ptr<Kernel> kernel = std::make_shared<Kernel>();
    uint64_t last_use = 0;
    bool is_in_graph = false;  // Which may launch it long after its handler last ran.
  };

  // Removes the kernel that has been idle longest, if there are too many.
  std::shared_ptr<Kernel> evict_if_full() {
    auto oldest = entries_.end();
    size_t count = 0;
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->second.is_in_graph) continue;
      if (!count++ || entry->second.last_use < oldest->second.last_use) oldest = entry;
    }
    if (count <= kMaxLoaded) return nullptr;
    const std::shared_ptr<Kernel>& kernel = oldest->second.kernel;
    if (kernel.use_count() > 1 || kernel->is_running()) return nullptr;
    return entries_.extract(oldest).mapped().kernel;
  }

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  uint64_t uses_ = 0;
};

void enqueue(const RawCall& call, CUstream_st* stream) {
  Launch launch(call);
  const StreamContext current(stream);
  int is_capturing = 0;
  driver().is_capturing(stream, &is_capturing);
  const auto kernel = KernelTable::of(current.context).find(launch.digest, is_capturing);
  kernel->prepare(launch, call.attribute<std::string_view>("ptx"));
  kernel->enqueue(launch, stream, is_capturing);
}

void call_host_function(const RawCall& call, CUstream_st* stream) {
  const Launch launch(call);
  const std::vector<void*> pointers = launch.pointers();
  const StreamContext current(stream);
  load_library(launch.digest, launch.image, current.context)
      .call({pointers.data(), launch.numbers.data(), 0, launch.items, stream, nullptr, false, {}});
}

const Registration<enqueue> kLaunch("jaxkern_launch");
// It may allocate or wait, so a graph cannot record it.
const Registration<call_host_function> kFunction("jaxkern_function_fwd", no_workspace,
                                                 Capture::kRefused);

}  // namespace
}  // namespace jaxkern
