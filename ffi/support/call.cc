#include "support/call.h"

#include <algorithm>

namespace jaxkern {
namespace {

// Leaves an int room for a whole grid's stride past the end. Python has the same limit.
constexpr int64_t kLongestAxis = int64_t{1} << 30;

std::string describe(DType dtype, std::span<const int64_t> shape) {
  constexpr const char* kNames[] = {"unsupported", "int32",   "float16",  "bfloat16",
                                    "float32",     "float64", "complex64"};
  std::string text = std::string(kNames[static_cast<int>(dtype)]) + "[";
  for (size_t i = 0; i < shape.size(); ++i) text.append(i > 0, ',') += std::to_string(shape[i]);
  return text + "]";
}

[[noreturn]] void reject(const Array& array, const std::string& expected) {
  throw std::invalid_argument(std::string(array.name) + " is " +
                              describe(array.dtype, array.shape) + ", expected " + expected);
}

}  // namespace

Call::Call(RawCall raw) : raw_(std::move(raw)) {
  if (raw_.operands.empty()) throw std::invalid_argument("got no operands");
  if (raw_.operands[0].shape.size() < 2) reject(raw_.operands[0], "[groups, items, ...]");
  batch_ = {1, raw_.operands[0].shape[1]};
  for (const Array& array : raw_.operands) {
    if (array.shape.empty() || std::ranges::count(array.shape, 0)) {
      reject(array, "a leading axis of groups and no empty axis");
    }
    batch_.groups = std::max(batch_.groups, array.shape[0]);
  }
}

DType Call::dtype(std::string_view name) const {
  return find(has(name) ? raw_.operands : raw_.results, name, kRequired)->dtype;
}

int Call::size(std::string_view name, int axis) const {
  const Array& array = *find(has(name) ? raw_.operands : raw_.results, name, kRequired);
  if (std::ssize(array.shape) <= -axis) reject(array, "more axes");
  const int64_t length = array.shape.end()[axis];
  if (length < 1 || length > kLongestAxis) reject(array, "core axes from 1 to 2^30 long");
  return static_cast<int>(length);
}

const Array* Call::find(const std::vector<Array>& arrays, std::string_view name, Need need) {
  const auto found = std::ranges::find(arrays, name, &Array::name);
  if (found != arrays.end()) return &*found;
  if (need == kRequired) throw std::invalid_argument(std::string(name) + " is missing");
  return nullptr;
}

Items<void> Call::check(const Array* array, DType dtype, Core core, Layout layout) const {
  if (!array) return {};
  const bool repeats = layout.may_repeat && array->shape[0] == 1;
  std::vector<int64_t> shape = {repeats ? 1 : batch_.groups};
  if (layout.per_item) shape.push_back(batch_.items);
  int64_t elements = 1;
  for (const int64_t length : core) {
    shape.push_back(length);
    elements *= length;
  }
  if (array->dtype != dtype || !std::ranges::equal(array->shape, shape)) {
    reject(*array, describe(dtype, shape));
  }
  const int64_t per_group = layout.per_item ? batch_.items * elements : elements;
  return {array->data, repeats ? 0 : per_group, elements};
}

const Array& Call::checked_workspace(DType dtype, int64_t least) const {
  const Array& array = *find(raw_.results, "workspace", kRequired);
  if (array.dtype != dtype || array.shape.size() != 1 || array.shape[0] < least) {
    reject(array, "at least " + describe(dtype, {&least, 1}));
  }
  return array;
}

}  // namespace jaxkern
