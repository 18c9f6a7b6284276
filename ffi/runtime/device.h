// What a handler needs of the GPU to launch instances of kernel templates. The tests have a second
// implementation of this class, which runs them in the emulator.
#pragma once

#include <optional>

#include "runtime/kernel_table.h"

namespace jaxkern {

struct LaunchShape {
  unsigned blocks, threads, shared_bytes;
  unsigned cluster;   // Blocks that run together and see each other's shared memory.
  bool is_dependent;  // Whether it may start early, as cuda/dependent_launch.cuh describes.
};

// An array of five axes for TMA, which copies swizzled tiles of the first two.
struct TensorLayout {
  const void* data;
  int element_bytes;
  uint64_t sizes[5], byte_strides[4];  // The first axis is contiguous.
  uint32_t tile_columns, tile_rows;
};

// The device of a stream. It is current while this object lives.
class Device {
 public:
  explicit Device(Stream stream);

  void launch(const Binary& binary, LaunchShape shape, const void* parameters, size_t bytes) const;
  // How many clusters the card runs at once. A MIG slice may have room for none.
  int resident_clusters(const Binary& binary, LaunchShape shape) const;
  void encode_tensor_map(void* tensor_map, const TensorLayout& layout) const;

  int capability;  // 90 for an H100.
  int multiprocessors, max_shared_bytes;

 private:
  Stream stream_;
  std::optional<StreamContext> current_;
};

}  // namespace jaxkern
