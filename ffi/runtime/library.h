// The shared library of an emulated kernel or of a host function, loaded from the bytes that came
// with a call.
#pragma once

#include <memory>
#include <string_view>

#include "runtime/scheduler.h"

namespace jaxkern {

struct Library {
  std::shared_ptr<void> handle;  // Keeps it loaded.
  // It has one of the two.
  EmulatedEntry entry;
  void (*host_entry)(abi::HostCall*);
  bool keeps_subnormals;

  // Throws what the function threw.
  void call(abi::HostCall call) const;
};

// Each GPU's `context` gets a copy of its own, since a static handle or allocation is for one card.
Library load_library(std::string_view digest, std::string_view image,
                     const void* context = nullptr);

}  // namespace jaxkern
