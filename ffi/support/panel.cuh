// 128 bytes of each of a matrix's rows, in shared memory as tensor cores read them.
#pragma once

#include "support/tensor_core.cuh"

namespace jaxkern {

constexpr int kPanelPacks = 8;

// Each row has its packs in an order of its own, so that a column of them spans all banks. It is
// Hopper's 128-byte swizzle.
template <class T, int kRows>
struct alignas(1024) Panel {
  static constexpr int kColumns = kPanelPacks * kPackSize<T>;
  using Part = Pack<T, kPackSize<T>>;

  Part packs[kRows][kPanelPacks];

  __device__ Part& at(int row, int pack) { return packs[row][pack ^ row % 8]; }
  __device__ const Part& at(int row, int pack) const { return packs[row][pack ^ row % 8]; }

  __device__ static int own_column() { return threadIdx.x % kPanelPacks * kPackSize<T>; }

  // Calls visit(part, row) for this thread's share, all of which starts at own_column().
  template <int kThreads, class Visit>
  __device__ void for_own_parts(Visit visit) {
    constexpr int kStep = kThreads / kPanelPacks;
    static_assert(kRows % kStep == 0 && kStep % 8 == 0);
    const int row = threadIdx.x / kPanelPacks;
    Part* const first = &at(row, threadIdx.x % kPanelPacks);
#pragma unroll
    for (int i = 0; i < kRows; i += kStep) visit(first[i * kPanelPacks], row + i);
  }

  // Starts to copy `rows` aligned rows of `columns` elements, in whole packs. The rest is zeros.
  template <int kThreads>
  __device__ void request(const T* from, int64_t stride, int rows, int columns) {
    from += threadIdx.x / kPanelPacks * stride + own_column();
    if (own_column() >= columns) rows = 0;
    for_own_parts<kThreads>([&](Part& part, int row) {
      copy_async(&part, from, row < rows);
      from += kThreads / kPanelPacks * stride;
    });
  }

  // The same for rows of any alignment and length, an element at a time.
  template <int kThreads>
  __device__ void fill(const T* from, int64_t stride, int rows, int columns) {
    for_own_parts<kThreads>([&](Part& part, int row) {
      Values<T, kPackSize<T>> elements = {};
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (row < rows && own_column() + i < columns)
          elements[i] = from[row * stride + own_column() + i];
      }
      part = bit_cast<Part>(elements);
    });
  }
};

}  // namespace jaxkern
