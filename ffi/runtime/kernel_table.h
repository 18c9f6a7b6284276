// The kernels that were compiled at run time and are loaded on each GPU.
//
// Loading, unloading and launching can each block for as long as a card is busy, and the card may
// be waiting in a collective for another's launch. So no lock that two kernels share is held
// during a call to the driver.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "runtime/driver.h"

namespace jaxkern {

// The image is machine code for one kind of card. Any other card compiles the PTX.
struct Binary {
  std::string_view symbol, digest, image, ptx;
};

class LoadedKernel {
 public:
  // Loads the kernel if it is new, and returns its function. Its context must be current.
  Handle prepare(const Binary& binary, unsigned shared_bytes);

  // Marks the end of a launch, so that the kernel is not unloaded before then.
  void record_launch(Stream stream);
  bool is_running() const;
  void unload() const;

 private:
  void load(const Binary& binary);

  std::mutex mutex_;
  Handle module_ = nullptr, function_ = nullptr, last_launch_ = nullptr;  // The last is an event.
  unsigned shared_bytes_ = 0;
};

class KernelTable {
 public:
  static KernelTable& of(Handle context);

  // A kernel stays loaded while the result is held, and for ever once it is pinned. One that a
  // graph records must be pinned, since the graph may launch it long after its handler last ran.
  std::shared_ptr<LoadedKernel> find(std::string_view digest, bool pin);

 private:
  struct Entry {
    std::shared_ptr<LoadedKernel> kernel = std::make_shared<LoadedKernel>();
    uint64_t last_use = 0;
    bool is_pinned = false;
  };

  std::shared_ptr<LoadedKernel> evict_if_full();

  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace jaxkern
