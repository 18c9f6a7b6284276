// One launch of a kernel that was compiled at run time. Its binary comes with the call, so a
// program that JAX restores from a cache or an export needs nothing else.
#pragma once

#include <algorithm>
#include <array>

#include "xla/call.h"

namespace jaxkern {

struct Launch {
  using Shape = std::array<unsigned, 3>;

  std::string_view symbol, digest, image;
  Shape grid, block;
  unsigned items, shared_bytes;
  // The kernel takes a pointer for each array, and then `numbers` by value.
  std::vector<Buffer> arrays;
  std::vector<long long> numbers;

  explicit Launch(const RawCall& call)
      : symbol(call.attribute<std::string_view>("symbol")),
        digest(call.attribute<std::string_view>("digest")),
        image(call.attribute<std::string_view>("image")),
        arrays(call.operands) {
    const auto shape = call.attribute<RawCall::Integers>("shape");
    const auto fits = [](int64_t n) { return n >= 0 && n < int64_t{1} << 31; };
    if (shape.size() != 8 || !std::ranges::all_of(shape, fits)) {
      throw std::invalid_argument("shape must be a grid, a block, items and shared bytes");
    }
    std::copy_n(shape.begin(), 3, grid.begin());
    std::copy_n(shape.begin() + 3, 3, block.begin());
    items = shape[6];
    shared_bytes = shape[7];
    arrays.insert(arrays.end(), call.results.begin(), call.results.end());
    const auto listed = call.attribute<RawCall::Integers>("numbers");
    numbers.assign(listed.begin(), listed.end());
  }

  std::vector<void*> pointers() const {
    std::vector<void*> found;
    for (const Buffer& array : arrays) found.push_back(array.data);
    return found;
  }
};

}  // namespace jaxkern
