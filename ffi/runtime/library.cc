#include "runtime/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>

namespace jaxkern {
namespace {

constexpr size_t kMaxLoaded = 256;  // Each takes a few mappings, and shared memory on each thread.

Library open(std::string_view digest, std::string_view image) {
  const char* folder = std::getenv("TMPDIR");
  // dlopen knows libraries by name, so two that differ must never share one.
  std::string path = (folder && *folder ? folder : "/tmp") + ("/jaxkern-" + std::string(digest));
  const int file = mkstemp((path += "-XXXXXX").data());
  const bool is_written = file >= 0 && write(file, image.data(), image.size()) == std::ssize(image);
  const std::string write_error = is_written ? "" : path + ": " + std::strerror(errno);
  void* handle = is_written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (file >= 0) {
    close(file);
    unlink(path.c_str());
  }
  if (!handle) {
    throw std::runtime_error("cannot load the kernel: " + (is_written ? dlerror() : write_error) +
                             "; TMPDIR must be a folder where programs can be written and run");
  }
  const Library library{{handle, dlclose},
                        reinterpret_cast<EmulatedEntry>(dlsym(handle, abi::kEntry)),
                        reinterpret_cast<void (*)(abi::HostCall*)>(dlsym(handle, abi::kHostEntry)),
                        dlsym(handle, abi::kKeepsSubnormals) != nullptr};
  if (!library.entry && !library.host_entry)
    throw std::runtime_error("the kernel was built by a later jaxkern");
  return library;
}

}  // namespace

void Library::call(abi::HostCall call) const {
  if (!host_entry) throw std::invalid_argument("the library has no host function");
  host_entry(&call);
  if (*call.error) throw std::runtime_error(call.error);
}

Library load_library(std::string_view digest, std::string_view image, const void* context) {
  struct Entry {
    std::string digest;
    const void* context;
    Library library;
  };
  static std::mutex mutex;
  static auto& recent = *new std::list<Entry>;
  const auto move_to_front = [&] {
    const auto found = std::ranges::find_if(recent, [&](const Entry& entry) {
      return entry.digest == digest && entry.context == context;
    });
    if (found == recent.end()) return false;
    recent.splice(recent.begin(), recent, found);
    return true;
  };

  if (const std::lock_guard lock(mutex); move_to_front()) return recent.front().library;
  // A library's constructors and destructors may wait for a GPU, so they run outside the lock.
  std::list<Entry> outside{{std::string(digest), context, open(digest, image)}};
  const std::lock_guard lock(mutex);
  if (!move_to_front()) recent.splice(recent.begin(), outside);
  if (recent.size() > kMaxLoaded) outside.splice(outside.end(), recent, std::prev(recent.end()));
  return recent.front().library;
}

}  // namespace jaxkern
