// How a kernel finds its data. Work is `groups` x `items`; a group has one set of parameters.
// A null pointer is an absent operand, a zero tangent, or a result that nobody wants.
#pragma once

#include "common/numeric.h"

namespace jaxkern {

struct Position {
  int64_t group, item;
};

struct Batch {
  int64_t groups, items;

  JAXKERN_INLINE int64_t size() const { return groups * items; }

  JAXKERN_INLINE Position locate(int64_t index) const {
    if (groups == 1) return {0, index};  // Division is slow on a GPU.
    return {index / items, index % items};
  }
};

// One array for each item. A stride of 0 broadcasts an array without copying it.
template <class T>
struct Items {
  T* data;
  int64_t group_stride, item_stride;

  JAXKERN_INLINE explicit operator bool() const { return data != nullptr; }

  JAXKERN_INLINE T* operator[](Position at) const {
    return data + at.group * group_stride + at.item * item_stride;
  }
};

// A parameter, stored as T or as Accum<T>.
template <class T>
struct Parameter {
  const void* data;
  int64_t group_stride;
  bool is_accum_type;

  JAXKERN_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Stored>
  JAXKERN_INLINE const Stored* of_group(int64_t group) const {
    return static_cast<const Stored*>(data) + group * group_stride;
  }

  JAXKERN_INLINE Accum<T> at(int64_t group, int64_t index, Accum<T> if_absent = 0) const {
    if (!data) return if_absent;
    return is_accum_type ? of_group<Accum<T>>(group)[index] : widen(of_group<T>(group)[index]);
  }
};

}  // namespace jaxkern
