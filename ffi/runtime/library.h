// An emulated kernel's shared library, loaded from the bytes that came with a call.
#pragma once

#include <memory>
#include <string_view>

#include "runtime/scheduler.h"

namespace jaxkern {

struct Library {
  std::shared_ptr<void> handle;  // Keeps it loaded.
  EmulatedEntry entry;
};

Library load_library(std::string_view digest, std::string_view image);

}  // namespace jaxkern
