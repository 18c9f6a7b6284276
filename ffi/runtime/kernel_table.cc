#include "runtime/kernel_table.h"

#include <cstring>
#include <vector>

namespace jaxkern {
namespace {

constexpr int kMaxDynamicSharedBytes = 8;  // A CUfunction_attribute.
constexpr unsigned kUntimed = 2;           // A CUevent_flags.
constexpr size_t kMaxUnpinned = 256;       // On each device.

}  // namespace

Handle LoadedKernel::prepare(const Binary& binary, unsigned shared_bytes) {
  const std::lock_guard lock(mutex_);
  if (!module_) load(binary);
  if (!function_) driver().find_function(&function_, module_, std::string(binary.symbol).c_str());
  if (!last_launch_) driver().create_event(&last_launch_, kUntimed);
  if (shared_bytes > shared_bytes_) {
    driver().set_attribute(function_, kMaxDynamicSharedBytes, shared_bytes);
    shared_bytes_ = shared_bytes;
  }
  return function_;
}

void LoadedKernel::record_launch(Stream stream) { driver().record_event(last_launch_, stream); }

bool LoadedKernel::is_running() const {
  return last_launch_ && driver().query_event.unchecked(last_launch_);
}

void LoadedKernel::unload() const {
  if (last_launch_) driver().destroy_event.unchecked(last_launch_);
  if (module_) driver().unload_module.unchecked(module_);
}

void LoadedKernel::load(const Binary& binary) {
  std::vector<uint64_t> aligned(binary.image.size() / 8 + 1);
  std::memcpy(aligned.data(), binary.image.data(), binary.image.size());
  Handle module = nullptr;
  try {
    if (binary.ptx.empty()) {
      driver().load_module(&module, aligned.data());
    } else if (driver().load_module.unchecked(&module, aligned.data())) {
      driver().load_module(&module, std::string(binary.ptx).c_str());
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("this card cannot load " + std::string(binary.symbol) + " (" +
                             error.what() +
                             "); trace the program again on this machine, or upgrade the driver");
  }
  module_ = module;
}

KernelTable& KernelTable::of(Handle context) {
  static std::mutex mutex;
  static auto& tables = *new std::map<Handle, KernelTable>;
  const std::lock_guard lock(mutex);
  return tables[context];
}

std::shared_ptr<LoadedKernel> KernelTable::find(std::string_view digest, bool pin) {
  std::unique_lock lock(mutex_);
  const auto [position, is_new] = entries_.try_emplace(std::string(digest));
  Entry& entry = position->second;
  entry.last_use = ++uses_;
  entry.is_pinned |= pin;
  const std::shared_ptr<LoadedKernel> kernel = entry.kernel;
  const std::shared_ptr<LoadedKernel> evicted = is_new && !pin ? evict_if_full() : nullptr;
  lock.unlock();
  if (evicted) evicted->unload();
  return kernel;
}

// Removes the kernel that has been idle longest, if there are too many.
std::shared_ptr<LoadedKernel> KernelTable::evict_if_full() {
  auto oldest = entries_.end();
  size_t count = 0;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->second.is_pinned) continue;
    if (!count++ || entry->second.last_use < oldest->second.last_use) oldest = entry;
  }
  if (count <= kMaxUnpinned) return nullptr;
  const std::shared_ptr<LoadedKernel>& kernel = oldest->second.kernel;
  if (kernel.use_count() > 1 || kernel->is_running()) return nullptr;
  return entries_.extract(oldest).mapped().kernel;
}

}  // namespace jaxkern
