// A handler's checked view of one call from XLA. Arrays are found by name, and every accessor
// throws std::invalid_argument unless the array has the dtype and shape asked for.
#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "common/batch.h"
#include "common/pass.h"

namespace jaxkern {

// Leaves an int room to step a whole grid's stride past the end of an axis.
constexpr int64_t kMaxAxisLength = int64_t{1} << 30;

enum class DType { kOther, kInt32, kFloat16, kBFloat16, kFloat32, kFloat64, kComplex64, kBool };

template <class T>
inline constexpr DType kDType = DType::kOther;
template <>
inline constexpr DType kDType<bool> = DType::kBool;
template <>
inline constexpr DType kDType<int32_t> = DType::kInt32;
template <>
inline constexpr DType kDType<Float16> = DType::kFloat16;
template <>
inline constexpr DType kDType<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDType<float> = DType::kFloat32;
template <>
inline constexpr DType kDType<double> = DType::kFloat64;
template <>
inline constexpr DType kDType<Complex<float>> = DType::kComplex64;

// Calls `body.operator()<T>()` with whichever of the listed types `dtype` names.
template <class T, class... Others, class Body>
auto dispatch(DType dtype, Body&& body) {
  if (dtype == kDType<T>) return body.template operator()<T>();
  if constexpr (sizeof...(Others) > 0) {
    return dispatch<Others...>(dtype, body);
  } else {
    throw std::invalid_argument("there is no kernel for the first operand's dtype");
  }
}

template <class Body>
auto dispatch_float(DType dtype, Body&& body) {
  return dispatch<Float16, BFloat16, float, double>(dtype, body);
}

enum Presence : bool { kOptional, kRequired };

// The op's named sizes, "groups", "items", "accum_bytes", and 1 for each result that is wanted.
using Sizes = std::map<std::string, int64_t>;

struct Buffer {
  std::string_view name;
  DType dtype;
  void* data;
  std::span<const int64_t> shape;
  size_t bytes;
};

// What XLA passed, with no layout assumed.
struct RawCall {
  using Integers = std::span<const int64_t>;
  using Attribute = std::variant<bool, int64_t, double, std::string_view, Integers>;

  std::vector<Buffer> operands, results;
  std::vector<std::pair<std::string_view, Attribute>> attributes;

  template <class Value>
  Value attribute(std::string_view name) const {
    for (const auto& [key, value] : attributes) {
      if (key == name && std::holds_alternative<Value>(value)) return std::get<Value>(value);
    }
    throw std::invalid_argument("the attribute " + std::string(name) +
                                " is missing, or has another type");
  }
};

class Call {
 public:
  using Core = std::initializer_list<int64_t>;

  Call(RawCall raw);  // Implicit, so that a handler may take either.

  Batch batch() const { return batch_; }
  template <class Value>
  Value option(std::string_view name) const {
    return raw_.attribute<Value>(name);
  }
  bool has_option(std::string_view name) const;
  bool has(std::string_view operand) const { return find(raw_.operands, operand, kOptional); }
  // These look at the operands, and then at the results. The first gives null if there is none.
  const Buffer* buffer(std::string_view name) const;
  DType dtype(std::string_view name) const;
  // The length of an axis, counted back from -1. It fits an int with room to step past.
  int size(std::string_view name, int axis) const;

  // [groups or 1, items, core...]
  template <class T>
  Items<const T> input(std::string_view name, Core core, Presence presence = kRequired) const {
    return view<const T>(find(raw_.operands, name, presence), core,
                         {.per_item = true, .may_broadcast = true});
  }

  // [groups, items, core...], for a kernel that counts through the whole batch.
  template <class T>
  const T* contiguous_input(std::string_view name, Core core) const {
    return view<const T>(find(raw_.operands, name, kRequired), core,
                         {.per_item = true, .may_broadcast = false})
        .data;
  }

  // [groups or 1, core...], as T or Accum<T>
  template <class T>
  Parameter<T> parameter(std::string_view name, Core core, Presence presence = kOptional) const {
    const Buffer* array = find(raw_.operands, name, presence);
    const bool is_accum_type = array && array->dtype == kDType<Accum<T>>;
    const Items<void> found = check(array, is_accum_type ? kDType<Accum<T>> : kDType<T>, core,
                                    {.per_item = false, .may_broadcast = true});
    return {found.data, found.group_stride, is_accum_type};
  }

  // [groups, items, core...]
  template <class T>
  Items<T> output(std::string_view name, Core core, Presence presence = kRequired) const {
    return view<T>(find(raw_.results, name, presence), core,
                   {.per_item = true, .may_broadcast = false});
  }

  // [groups, core...], summed over each group's items
  template <class T>
  T* parameter_gradient(std::string_view name, Core core) const {
    const Buffer* array = find(raw_.results, name, kOptional);
    return view<T>(array, core, {.per_item = false, .may_broadcast = false}).data;
  }

  // [1, shape...], for an operand or a result that is not divided into groups and items.
  template <class T>
  T* whole(std::string_view name, Core shape, Presence presence = kRequired) const {
    const Buffer* array = find(has(name) ? raw_.operands : raw_.results, name, presence);
    return view<T>(array, shape, {.per_item = false, .may_broadcast = true}).data;
  }

  // A flat scratch array of at least `minimum` elements.
  template <class T>
  std::span<T> workspace(int64_t minimum) const {
    if (minimum == 0) return {};
    const Buffer& array = checked_workspace(kDType<T>, minimum);
    return {static_cast<T*>(array.data), static_cast<size_t>(array.shape[0])};
  }

 private:
  struct Layout {
    bool per_item, may_broadcast;
  };

  static const Buffer* find(const std::vector<Buffer>& arrays, std::string_view name,
                            Presence presence);
  Items<void> check(const Buffer* array, DType dtype, Core core, Layout layout) const;
  const Buffer& checked_workspace(DType dtype, int64_t minimum) const;

  template <class T>
  Items<T> view(const Buffer* array, Core core, Layout layout) const {
    const Items<void> found = check(array, kDType<std::remove_const_t<T>>, core, layout);
    return {static_cast<T*>(found.data), found.group_stride, found.item_stride};
  }

  RawCall raw_;
  Batch batch_;
};

// Hands out consecutive pieces of a call's workspace.
template <class A>
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(const Call& call) : call_(call) {}

  A* take(int64_t count) {
    used_ += count;
    return call_.workspace<A>(used_).data() + used_ - count;
  }

  // Gives each PartialSums room for its parts.
  template <class... Sums>
  void allocate_parts(Sums&... sums) {
    ((sums.parts = take(sums.scratch())), ...);
  }

 private:
  const Call& call_;
  int64_t used_ = 0;
};

}  // namespace jaxkern
