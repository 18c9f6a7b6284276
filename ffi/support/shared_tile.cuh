// A tile of a matrix in shared memory, as tensor cores read it.
#pragma once

#include "support/tensor_core.cuh"

namespace jaxkern {

// Rows have a spare pack, so that the eight of a matrix fall in different banks.
template <class T, int kRows, int kPacks>
struct SharedTile {
  static constexpr int kColumns = kPacks * kPackSize<T>;

  Pack<T, kPackSize<T>> packs[kRows][kPacks + 1];

  // Calls visit(row, pack) for this thread's share.
  template <int kThreads, class Visit>
  __device__ static void for_own_packs(Visit visit) {
    static_assert(kRows * kPacks % kThreads == 0);
#pragma unroll
    for (int i = 0; i < kRows * kPacks / kThreads; ++i) {
      if constexpr (kThreads % kPacks == 0) {
        visit(i * (kThreads / kPacks) + int(threadIdx.x / kPacks), int(threadIdx.x % kPacks));
      } else {
        visit(int((i * kThreads + threadIdx.x) / kPacks),
              int((i * kThreads + threadIdx.x) % kPacks));
      }
    }
  }

  // Starts to copy `rows` aligned rows of `columns` elements, in whole packs. The rest is zeros.
  template <int kThreads>
  __device__ void request(const T* from, int64_t stride, int rows, int columns) {
    for_own_packs<kThreads>([&](int row, int pack) {
      const bool exists = row < rows && pack * kPackSize<T> < columns;
      copy_async(&packs[row][pack], exists ? from + row * stride + pack * kPackSize<T> : from,
                 exists);
    });
  }

  // The same for rows of any alignment and length, an element at a time.
  template <int kThreads>
  __device__ __noinline__ void fill(const T* from, int64_t stride, int rows, int columns) {
    for_own_packs<kThreads>([&](int row, int pack) {
      Values<T, kPackSize<T>> elements = {};
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        const int column = pack * kPackSize<T> + i;
        if (row < rows && column < columns) elements[i] = from[row * stride + column];
      }
      packs[row][pack] = bit_cast<Pack<T, kPackSize<T>>>(elements);
    });
  }

  // Each of these is 16 rows by 2 packs: the a of a product, or the b of two.
  __device__ Values<uint32_t, 4> left(int row, int pack) const {
    return load_matrices(&packs[row + threadIdx.x % 16][pack + threadIdx.x / 16 % 2]);
  }
  // The rows are the product's columns.
  __device__ Values<uint32_t, 4> right(int row, int pack) const {
    return load_matrices(
        &packs[row + threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8][pack + threadIdx.x / 8 % 2]);
  }
  // The rows are what the product sums over.
  __device__ Values<uint32_t, 4> right_transposed(int row, int pack) const {
    return load_matrices<true>(&packs[row + threadIdx.x % 16][pack + threadIdx.x / 16 % 2]);
  }
};

}  // namespace jaxkern
