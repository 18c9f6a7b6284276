// Two ways for the threads of row_reduce.cuh to read a row: held in registers, or streamed once.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/row_reduce.cuh"

namespace jaxkern {

// Which columns each thread has, in kernels that pass over a row several times.
//
// A thread takes packs of kPack elements and keeps kHeld of them in registers. With kHeld = 0, a
// row of any width is read again on each pass. A pack's elements are kStride apart. A stride of 1
// loads it with one instruction, but needs aligned rows of whole packs. Otherwise kStride threads
// interleave their packs, so that loads of single elements are still coalesced.
// Cache hints help only if the loads of a row's threads cover whole lines.
template <int kPackSize, int kHeldPacks, int kElementStride = 1, bool kUsesCacheHints = false>
struct RowLayout {
  static constexpr int kPack = kPackSize, kHeld = kHeldPacks, kStride = kElementStride;
  static constexpr bool kCacheHints = kUsesCacheHints;
  static constexpr int kSlots = kHeld ? kHeld : 1;

  int width;

  __device__ static int step() { return blockDim.x * kPack; }
  __device__ static int column_of(int slot) {
    return slot * step() + threadIdx.x / kStride * kStride * kPack + threadIdx.x % kStride;
  }

  // Calls visit(slot, column) for each pack that starts inside the row.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    if constexpr (kHeld) {
#pragma unroll
      for (int slot = 0; slot < kHeld; ++slot) {
        if (column_of(slot) < width) visit(slot, column_of(slot));
      }
    } else {
#pragma unroll 1
      for (int column = column_of(0); column < width; column += step()) visit(0, column);
    }
  }

  // Whether element i of such a pack is inside too. Elements outside the row read as 0.
  __device__ bool has(int column, int i) const {
    return kStride == 1 || i * kStride < width - column;
  }

  template <class T>
  __device__ Pack<T, kPack> read(const T* row, int column) const {
    constexpr Reuse kReuse = kHeld && kCacheHints ? Reuse::kNone : Reuse::kLikely;
    if constexpr (kStride == 1) return load<kPack, kReuse>(row + column);
    const T* first = keep_in_register(row + column);
    Values<T, kPack> elements = {};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (has(column, i)) elements[i] = load<1>(first + i * kStride).words[0];
    }
    return bit_cast<Pack<T, kPack>>(elements);
  }

  template <class T>
  __device__ void write(T* row, int column, const Values<Accum<T>, kPack>& values) const {
    if constexpr (kStride == 1) return store(row + column, values);
    T* first = keep_in_register(row + column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (has(column, i)) first[i * kStride] = narrow<T>(values[i]);
    }
  }

  // Calls use(i, value) for each element of a pack of `row`, unless the row is null.
  template <class T, class Use>
  __device__ void for_elements(const T* row, int column, Use use) const {
    if (!row) return;
    if constexpr (kStride == 1) {
      const auto values = load<kPack>(row + column).values();
#pragma unroll
      for (int i = 0; i < kPack; ++i) use(i, values[i]);
    } else {
      const T* first = keep_in_register(row + column);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (has(column, i)) use(i, load<1>(first + i * kStride).values()[0]);
      }
    }
  }
};

// One thread's elements of a row. A null row reads as zeros if it may be absent.
template <class T, class Layout>
class RowFragment {
 public:
  __device__ RowFragment(const T* data, Layout layout, bool may_be_absent = false)
      : data_(data), layout_{may_be_absent && !data ? 0 : layout.width} {
    // No branch between the loads, so that all of them are in flight together.
#pragma unroll
    for (int slot = 0; slot < Layout::kHeld; ++slot) {
      const int column = Layout::column_of(slot);
      if (Layout::kStride > 1 || column < layout_.width) held_[slot] = layout_.read(data, column);
    }
  }

  __device__ const T* data() const { return data_; }

  __device__ const Pack<T, Layout::kPack>& held(int slot) const { return held_[slot]; }

  // Stops the compiler from keeping the last pass's widened values, in twice the registers.
  __device__ void prevent_hoisted_widening() {
#pragma unroll
    for (auto& pack : held_) {
      for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
    }
  }

  __device__ Values<Accum<T>, Layout::kPack> operator()(int slot, int column) const {
    if (Layout::kHeld || layout_.width == 0) return held_[slot].values();
    return layout_.read(data_, column).values();
  }

 private:
  const T* data_;
  Layout layout_;
  Pack<T, Layout::kPack> held_[Layout::kSlots] = {};
};

// Asks for a row that these threads will load next.
template <class T>
__device__ void prefetch_row(const T* row, int width) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int column = threadIdx.x * kLine; column < width; column += blockDim.x * kLine) {
    prefetch_to_l2(row + column);
  }
}

// The columns of a row that aligned packs cover.
struct WholePacks {
  int begin, end;

  template <int kPack, class T>
  __device__ static WholePacks of(const T* row, int width) {
    const int past_boundary = reinterpret_cast<uintptr_t>(row) / sizeof(T) % kPack;
    const int begin = min(width, (kPack - past_boundary) % kPack);
    return {begin, width - (width - begin) % kPack};
  }

  // The i-th of the other columns.
  __device__ int outside(int i) const { return i < begin ? i : end + i - begin; }
};

// How many packs each thread of `stream_row` requests before it uses the first.
constexpr int kPacksInFlight = 4;

// For kernels that pass over a row once, whatever its alignment. Calls use(column, fetched) with
// the result of fetch.operator()<N>(column), where N is kPack, or 1 at the row's ragged ends.
template <int kPack, class T, class Fetch, class Use>
__device__ void stream_row(const T* row, int width, Fetch fetch, Use use) {
  const WholePacks packs = WholePacks::of<kPack>(row, width);
  const int begin = packs.begin, end = packs.end;
  const int step = blockDim.x * kPack;

  for (int first = begin + threadIdx.x * kPack; first < end; first += kPacksInFlight * step) {
    decltype(fetch.template operator()<kPack>(0)) fetched[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + i * step < end) fetched[i] = fetch.template operator()<kPack>(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + i * step < end) use(first + i * step, fetched[i]);
    }
  }
  if constexpr (kPack > 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < begin + width - end; i += blockDim.x) {
      const int column = packs.outside(i);
      use(column, fetch.template operator()<1>(column));
    }
  }
}

}  // namespace jaxkern
