// Launches an instance through a mock driver that is declared by CUDA's own <cuda.h>, and prints
// what the driver was asked for, by that header's names. It takes the card's compute capability.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>

#define dlopen(name, flags) dlopen(nullptr, flags)  // This program is the driver.
#include "cuda/mma/tensor_map.h"
#include "runtime/device.cc"
#include "runtime/instances.cc"
#include "runtime/kernel_table.cc"
#include "xla/call.cc"

static_assert(sizeof(jaxkern::DriverLaunch) == sizeof(CUlaunchConfig));
static_assert(sizeof(jaxkern::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(int(jaxkern::LaunchAttribute::kIsDependent) ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(sizeof(jaxkern::TileArray<float>::tensor_map) == sizeof(CUtensorMap));

namespace {

int capability;

unsigned cluster_of(const CUlaunchConfig& config) {
  if (config.numAttrs == 0) return 1;
  const auto [x, y, z] = config.attrs[0].value.clusterDim;
  return config.attrs[0].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ? x * y * z : 0;
}

}  // namespace

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? capability / 10
           : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? capability % 10
           : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? 132
           : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 2000
                                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  std::printf("load %s\n", static_cast<const char*>(image));
  *module = reinterpret_cast<CUmodule>(1);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  std::printf("find %s\n", name);
  *function = reinterpret_cast<CUfunction>(1);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) std::printf("allow %d\n", value);
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
  *count = 132 / cluster_of(*config);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction, void** parameters, void**) {
  std::printf("launch %u blocks of %u, %u bytes, clusters of %u, stream %td, parameter %d\n",
              c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX * c->blockDimY * c->blockDimZ,
              c->sharedMemBytes, cluster_of(*c), reinterpret_cast<intptr_t>(c->hStream),
              *static_cast<int*>(parameters[0]));
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void*,
                                const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const auto expected =
      box[0] == 64 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (type != expected || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B || promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::printf("map");
  for (unsigned i = 0; i < rank; ++i) {
    std::printf(" %lu/%lu/%u", sizes[i], i ? strides[i - 1] : 128 / box[0], box[i]);
  }
  std::printf("\n");
  return CUDA_SUCCESS;
}

// clang-format off
CUresult cuStreamGetCtx(CUstream, CUcontext* context) { *context = nullptr; return {}; }
CUresult cuCtxGetDevice(CUdevice* device) { *device = 0; return {}; }
CUresult cuCtxPushCurrent(CUcontext) { return {}; }
CUresult cuCtxPopCurrent(CUcontext*) { return {}; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return {}; }
CUresult cuModuleUnload(CUmodule) { return {}; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*) { return {}; }
CUresult cuEventCreate(CUevent*, unsigned) { return {}; }
CUresult cuEventRecord(CUevent, CUstream) { return {}; }
CUresult cuEventQuery(CUevent) { return {}; }
CUresult cuEventDestroy(CUevent) { return {}; }
CUresult cuGetErrorString(CUresult, const char**) { return {}; }
// clang-format on

int main(int, char** argv) try {
  using namespace jaxkern;
  using namespace std::literals;
  capability = std::atoi(argv[1]);
  const int64_t shape[] = {1, 1}, cards[] = {90, 90, 2000, 1, 80, 999, 1000, 0};
  const Call call(RawCall{{{.name = "x", .shape = shape}},
                          {},
                          {{"headers", JAXKERN_HEADERS_DIGEST ""sv},
                           {"cards", RawCall::Integers(cards)},
                           {"main.0", " symbol=a digest=0 threads=384 shared_bytes=2000"sv},
                           {"main.0.image", "hopper"sv},
                           {"main.0.ptx", ""sv},
                           {"main.1", " symbol=b digest=1 threads=256 shared_bytes=1000"sv},
                           {"main.1.image", "portable"sv},
                           {"main.1.ptx", "ptx"sv}}});
  const Instances instances(call, reinterpret_cast<Stream>(5));
  alignas(16) static BFloat16 data[8];
  Tiler(instances, {6, 4}).rows_first(Items<BFloat16>{data, 0, 2400}, 100, 3, 8);
  Tiler(instances, {6, 1})
      .heads_first(Items<float>{reinterpret_cast<float*>(data), 24, 24}, 2, 3, 4);
  const Instance kernel = instances["main"];
  if (instances.uses_tma)
    kernel.launch({.blocks = 2 * kernel.resident_clusters(2), .cluster = 2}, 7);
  kernel.launch({instances.device.multiprocessors - 1}, 8);
} catch (const std::exception& error) {
  std::puts(error.what());
}
