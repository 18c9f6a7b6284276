// Catches an emulated kernel that writes outside its results, or reads what nothing wrote.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/scheduler.h"
#include "xla/call.h"

namespace jaxkern {

// A copy of an array with poison on both sides.
class GuardedBuffer {
 public:
  GuardedBuffer(const Buffer& array, bool has_values)
      : array_(array), bytes_(array.bytes + 2 * kGuardBytes, abi::kPoison) {
    if (has_values && array.bytes) std::memcpy(data(), array.data, array.bytes);
  }

  unsigned char* data() { return bytes_.data() + kGuardBytes; }

  void finish(bool is_result) {
    const auto is_intact = [](const unsigned char* guard) {
      return std::count(guard, guard + kGuardBytes, abi::kPoison) == kGuardBytes;
    };
    if (!is_intact(bytes_.data())) reject("before the start of ");
    if (!is_intact(data() + array_.bytes)) reject("past the end of ");
    if (!array_.bytes) return;
    if (is_result) std::memcpy(array_.data, data(), array_.bytes);
    if (std::memcmp(array_.data, data(), array_.bytes)) reject("to its input ");
  }

 private:
  [[noreturn]] void reject(const char* where) const {
    throw std::invalid_argument("the kernel wrote " + (where + std::string(array_.name)));
  }

  static constexpr size_t kGuardBytes = 256 << 10;  // Room for a tile's overrun of some rows.

  Buffer array_;
  std::vector<unsigned char> bytes_;
};

}  // namespace jaxkern
