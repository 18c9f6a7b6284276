// The parts of CUDA's driver API that jaxkern uses. The driver is opened at run time, so this needs
// no toolkit. tests/primitive/typed_driver.cc checks these declarations against <cuda.h>.
#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

struct CUstream_st;

namespace jaxkern {

using Stream = CUstream_st*;
using Handle = void*;  // A CUcontext, CUmodule, CUfunction or CUevent.

// CUlaunchAttribute
struct LaunchAttribute {
  enum { kCluster = 4, kIsDependent = 6 } id;
  alignas(8) std::array<unsigned, 16> value;
};

// CUlaunchConfig
struct DriverLaunch {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

// CUdevice_attribute
enum DeviceAttribute {
  kMultiprocessorCount = 16,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kMaxSharedBytesPerBlock = 97
};

inline void* driver_symbol(const char* name) {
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
  Api<Stream, Handle*> context_of{"cuStreamGetCtx"};
  Api<Handle> push_context{"cuCtxPushCurrent_v2"};
  Api<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Api<int*> current_device{"cuCtxGetDevice"};
  Api<int*, DeviceAttribute, int> device_attribute{"cuDeviceGetAttribute"};
  Api<int*> swap_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Api<Handle*, const void*> load_module{"cuModuleLoadData"};
  Api<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  Api<Handle, int, int> set_attribute{"cuFuncSetAttribute"};
  Api<Handle> unload_module{"cuModuleUnload"};
  Api<Stream, int*> is_capturing{"cuStreamIsCapturing"};
  Api<Handle*, unsigned> create_event{"cuEventCreate"};
  Api<Handle, Stream> record_event{"cuEventRecord"};
  Api<Handle> query_event{"cuEventQuery"}, destroy_event{"cuEventDestroy_v2"};
  Api<const DriverLaunch*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
  Api<int*, Handle, const DriverLaunch*> resident_clusters{"cuOccupancyMaxActiveClusters"};
  Api<void*, int, uint32_t, const void*, const uint64_t*, const uint64_t*, const uint32_t*,
      const uint32_t*, int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
};

inline const Driver& driver() {
  static const Driver opened;
  return opened;
}

// Makes a stream's context current, and lets modules load while XLA records a command buffer.
class StreamContext {
 public:
  explicit StreamContext(Stream stream) {
    driver().context_of(stream, &context);
    driver().push_context(context);
    driver().swap_capture_mode.unchecked(&mode_);
  }
  StreamContext(const StreamContext&) = delete;
  ~StreamContext() {
    driver().swap_capture_mode.unchecked(&mode_);
    driver().pop_context.unchecked(&context);
  }

  Handle context;

 private:
  static constexpr int kRelaxedCapture = 2;  // A CUstreamCaptureMode.
  int mode_ = kRelaxedCapture;
};

}  // namespace jaxkern
