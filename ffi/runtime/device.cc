#include "runtime/device.h"

namespace jaxkern {
namespace {

// There are few instances, so they stay loaded, and a launch needs no event to mark its end.
Handle function_of(const Binary& binary, Handle context, unsigned shared_bytes) {
  return KernelTable::of(context).find(binary.digest, true)->prepare(binary, shared_bytes);
}

struct Description {
  LaunchAttribute attributes[2];
  DriverLaunch launch;

  Description(LaunchShape shape, Stream stream)
      : launch{
            {shape.blocks, 1, 1}, {shape.threads, 1, 1}, shape.shared_bytes, stream, attributes} {
    unsigned& count = launch.attribute_count;
    if (shape.cluster > 1) attributes[count++] = {LaunchAttribute::kCluster, {shape.cluster, 1, 1}};
    if (shape.is_dependent) attributes[count++] = {LaunchAttribute::kIsDependent, {1}};
  }
};

}  // namespace

Device::Device(Stream stream) : stream_(stream), current_(stream) {
  int device;
  driver().current_device(&device);
  const auto attribute = [&](DeviceAttribute which) {
    int value;
    driver().device_attribute(&value, which, device);
    return value;
  };
  capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  multiprocessors = attribute(kMultiprocessorCount);
  max_shared_bytes = attribute(kMaxSharedBytesPerBlock);
}

void Device::launch(const Binary& binary, LaunchShape shape, const void* parameters, size_t) const {
  const Handle function = function_of(binary, current_->context, shape.shared_bytes);
  const Description described(shape, stream_);
  void* arguments[] = {const_cast<void*>(parameters)};
  driver().launch(&described.launch, function, arguments, nullptr);
}

int Device::resident_clusters(const Binary& binary, LaunchShape shape) const {
  const Handle function = function_of(binary, current_->context, shape.shared_bytes);
  const Description described(shape, nullptr);
  int count = 0;
  return driver().resident_clusters.unchecked(&count, function, &described.launch) ? 0 : count;
}

void Device::encode_tensor_map(void* tensor_map, const TensorLayout& layout) const {
  // The values of CUtensorMapInterleave, Swizzle, L2promotion and FloatOOBfill.
  constexpr int kNotInterleaved = 0, kSwizzle128Bytes = 3, kFetch128Bytes = 2, kFillWithZeros = 0;
  // Three of CUtensorMapDataType. With the last, TMA converts float32 to TF32 as it copies.
  constexpr int kUint8 = 0, kUint16 = 1, kTf32 = 11;
  const int type = layout.element_bytes == 1 ? kUint8 : layout.element_bytes == 2 ? kUint16 : kTf32;
  const uint32_t box[] = {layout.tile_columns, layout.tile_rows, 1, 1, 1};
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  driver().encode_tensor_map(tensor_map, type, std::size(box), layout.data, layout.sizes,
                             layout.byte_strides, box, steps, kNotInterleaved, kSwizzle128Bytes,
                             kFetch128Bytes, kFillWithZeros);
}

}  // namespace jaxkern
