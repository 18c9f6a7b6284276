// CUDA's runtime for an extension's host code. Launches and copies are reported to Python.
//
// host_source.py makes each kernel a stub that calls record_launch, and puts a call of configure
// before each launch.
#pragma once

#include <cxxabi.h>
#include <jaxkern/extension/tensor.h>

#include <typeinfo>

inline cudaDeviceProp jaxkern::card() {
  const auto [multiprocessors, capability, shared_bytes] =
      extension::ask<std::array<int, 3>>("card", extension::Site("", 0), {});
  cudaDeviceProp card;
  card.multiProcessorCount = multiprocessors;
  card.major = capability / 10, card.minor = capability % 10;
  card.sharedMemPerBlockOptin = shared_bytes;
  return card;
}

namespace jaxkern::extension {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  Site site;
  void** arguments;  // What cudaLaunchKernel got, since it cannot pass parameters.
};
inline std::vector<Configuration> configurations;  // An argument may launch a kernel too.

inline void configure(Site site, dim3 grid, dim3 block, size_t shared_bytes = 0,
                      cudaStream_t = {}) {
  configurations.push_back({grid, block, shared_bytes, site, nullptr});
}

inline std::string in_hex(const void* start, size_t size) {
  std::string text;
  for (size_t i = 0; i < size; ++i) {
    const unsigned char byte = static_cast<const unsigned char*>(start)[i];
    text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return text;
}

inline std::string demangled(const char* name) {
  const char* const text = __cxxabiv1::__cxa_demangle(name, nullptr, nullptr, nullptr);
  return text ? text : name;
}

template <class T>
constexpr bool kPointsToInt64 = false;
template <class T>
  requires Integer<std::remove_cv_t<T>>
constexpr bool kPointsToInt64<T*> = sizeof(T) == 8;

// `local` is a type inside the kernel, so its name has the kernel's, with all template arguments.
template <class... Parameter>
void record_launch(const char* unit, const std::type_info& local, const Parameter&... parameters) {
  if (configurations.empty()) throw std::runtime_error("a kernel is called without a launch");
  auto [grid, block, shared_bytes, site, listed] = configurations.back();
  configurations.pop_back();
  const std::vector<Value> arguments = {
      Value{in_hex(listed ? *listed++ : (const void*)&parameters, sizeof(Parameter)),
            kPointsToInt64<std::decay_t<Parameter>>}...};
  send("launch", site,
       {unit,
        demangled(local.name()),
        {grid.x, grid.y, grid.z},
        {block.x, block.y, block.z},
        shared_bytes,
        arguments});
}

}  // namespace jaxkern::extension

// clang-format off
template <class Kernel>
cudaError cudaLaunchKernel(Kernel kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes = 0, cudaStream_t = {}, JAXKERN_CALLER) {
  jaxkern::extension::configurations.push_back({grid, block, shared_bytes, site, arguments});
  ((void (*)())kernel)();  // The stub then reads none of its own parameters.
  return cudaSuccess;
}

template <class T> cudaError cudaMalloc(T** memory, size_t bytes, JAXKERN_CALLER) {
  *memory = static_cast<T*>(at::ask<at::Tensor>("allocate", site, {bytes, std::is_same_v<T, float>}).data_ptr(site));
  return cudaSuccess;
}
template <class T> cudaError cudaMallocAsync(T** memory, size_t bytes, cudaStream_t, JAXKERN_CALLER) { return cudaMalloc(memory, bytes, site); }
inline cudaError cudaFree(void*) { return cudaSuccess; }
inline cudaError cudaFreeAsync(void*, cudaStream_t) { return cudaSuccess; }
inline cudaError cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t = {}, JAXKERN_CALLER) {
  send("set_bytes", site, {uintptr_t(to), uint8_t(value), bytes});
  return cudaSuccess;
}
inline cudaError cudaMemset(void* to, int value, size_t bytes, JAXKERN_CALLER) { return cudaMemsetAsync(to, value, bytes, {}, site); }
inline cudaError cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = {}, JAXKERN_CALLER) {
  using jaxkern::extension::Value;
  send("copy_bytes", site, {uintptr_t(to), kind == cudaMemcpyHostToDevice ? Value(jaxkern::extension::in_hex(from, bytes)) : Value(uintptr_t(from)), bytes});
  return cudaSuccess;
}
inline cudaError cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, JAXKERN_CALLER) { return cudaMemcpyAsync(to, from, bytes, kind, {}, site); }

namespace c10 {

// There is one device and one stream, so a guard has nothing to do.
struct DeviceGuard {
  DeviceGuard(const auto&...) {}
  void set_index(int) {}
};
using OptionalDeviceGuard = DeviceGuard;

namespace cuda {
using CUDAGuard = DeviceGuard;
using OptionalCUDAGuard = DeviceGuard;
using CUDAStreamGuard = DeviceGuard;
struct CUDAStream {
  operator cudaStream_t() const { return {}; }
  cudaStream_t stream() const { return {}; }
  void synchronize() const {}
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline int current_device() { return 0; }
inline void set_device(int) {}
inline void device_synchronize() {}
inline int warp_size() { return warpSize; }
inline cudaDeviceProp* getDeviceProperties(int) {
  static cudaDeviceProp card = jaxkern::card();
  return &card;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
template <class T> T ATenCeilDiv(T a, T b) { return at::ceil_div(a, b); }
}  // namespace cuda
}  // namespace c10

namespace at { namespace cuda = c10::cuda; }
// clang-format on
