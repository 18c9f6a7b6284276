#include "xla/call.h"

#include <algorithm>

namespace jaxkern {
namespace {

std::string describe(DType dtype, std::span<const int64_t> shape) {
  constexpr const char* kNames[] = {"unsupported", "int32",   "float16",   "bfloat16",
                                    "float32",     "float64", "complex64", "bool"};
  std::string text = std::string(kNames[static_cast<int>(dtype)]) + "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i > 0) text += ',';
    text += std::to_string(shape[i]);
  }
  return text + "]";
}

[[noreturn]] void reject(const Buffer& array, const std::string& expected) {
  throw std::invalid_argument(std::string(array.name) + " is " +
                              describe(array.dtype, array.shape) + ", expected " + expected);
}

}  // namespace

Call::Call(RawCall raw) : raw_(std::move(raw)) {
  if (raw_.operands.empty()) throw std::invalid_argument("got no operands");
  if (raw_.operands[0].shape.size() < 2) reject(raw_.operands[0], "[groups, items, ...]");
  batch_ = {1, raw_.operands[0].shape[1]};
  for (const Buffer& array : raw_.operands) {
    if (array.shape.empty() || std::ranges::count(array.shape, 0)) {
      reject(array, "a leading axis of groups and no empty axis");
    }
    batch_.groups = std::max(batch_.groups, array.shape[0]);
  }
}

bool Call::has_option(std::string_view name) const {
  return std::ranges::any_of(raw_.attributes, [&](const auto& pair) { return pair.first == name; });
}

const Buffer* Call::buffer(std::string_view name) const {
  return find(has(name) ? raw_.operands : raw_.results, name, kOptional);
}

DType Call::dtype(std::string_view name) const {
  return find(has(name) ? raw_.operands : raw_.results, name, kRequired)->dtype;
}

int Call::size(std::string_view name, int axis) const {
  const Buffer& array = *find(has(name) ? raw_.operands : raw_.results, name, kRequired);
  if (std::ssize(array.shape) <= -axis) reject(array, "more axes");
  const int64_t length = array.shape.end()[axis];
  if (length < 1 || length > kMaxAxisLength) reject(array, "core axes from 1 to 2^30 long");
  return static_cast<int>(length);
}

const Buffer* Call::find(const std::vector<Buffer>& arrays, std::string_view name,
                         Presence presence) {
  const auto found = std::ranges::find(arrays, name, &Buffer::name);
  if (found != arrays.end()) return &*found;
  if (presence == kRequired) throw std::invalid_argument(std::string(name) + " is missing");
  return nullptr;
}

Items<void> Call::check(const Buffer* array, DType dtype, Core core, Layout layout) const {
  if (!array) return {};
  const bool broadcasts = layout.may_broadcast && array->shape[0] == 1;
  std::vector<int64_t> shape = {broadcasts ? 1 : batch_.groups};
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
  return {array->data, broadcasts ? 0 : per_group, elements};
}

const Buffer& Call::checked_workspace(DType dtype, int64_t minimum) const {
  const Buffer& array = *find(raw_.results, "workspace", kRequired);
  if (array.dtype != dtype || array.shape.size() != 1 || array.shape[0] < minimum) {
    reject(array, "at least " + describe(dtype, {&minimum, 1}));
  }
  return array;
}

}  // namespace jaxkern
