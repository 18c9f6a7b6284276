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
                        reinterpret_cast<void (*)(abi::HostCall*)>(dlsym(handle, abi::kHostEntry))};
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

Library load_library(std::string_view digest, std::string_view image) {
  using Entry = std::pair<std::string, Library>;
  static std::mutex mutex;
  static auto& recent = *new std::list<Entry>;

  const std::lock_guard lock(mutex);
  if (const auto found = std::ranges::find(recent, digest, &Entry::first); found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
  } else {
    recent.emplace_front(digest, open(digest, image));
    if (recent.size() > kMaxLoaded) recent.pop_back();
  }
  return recent.front().second;
}

}  // namespace jaxkern
