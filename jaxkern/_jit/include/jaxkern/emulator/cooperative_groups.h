// Stands in for <cooperative_groups.h> and its reduce.h: grids, blocks, and groups within a warp.
#pragma once

#include <jaxkern/emulator/warp.h>

namespace cooperative_groups {

// clang-format off
struct thread_block {
  static void sync(JAXKERN_SITE) { __syncthreads(file, line); }
  static unsigned thread_rank() { return jaxkern::thread_rank(); }
  static unsigned size() { return jaxkern::block->threads; }
  static unsigned num_threads() { return size(); }
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_dim() { return blockDim; }
  static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
  using Count = unsigned long long;
  static Count block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + Count{gridDim.y} * blockIdx.z); }
  static Count num_blocks() { return Count{gridDim.x} * gridDim.y * gridDim.z; }
  static Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static Count size() { return num_blocks() * thread_block::size(); }
  static Count num_threads() { return size(); }
};

template <unsigned kSize, class Parent = void>
  requires(kSize <= warpSize)
struct thread_block_tile {
  static constexpr unsigned size() { return kSize; }
  static constexpr unsigned num_threads() { return kSize; }
  static unsigned thread_rank() { return jaxkern::thread_rank() % kSize; }
  unsigned meta_group_rank() const { return jaxkern::thread_rank() % parent_size / kSize; }
  unsigned meta_group_size() const { return (parent_size + kSize - 1) / kSize; }

  static void sync(JAXKERN_SITE) { __syncwarp(mask(), file, line); }
  static unsigned ballot(int vote, JAXKERN_SITE) { return __ballot_sync(mask(), vote, file, line) >> first(); }
  static int any(int vote, JAXKERN_SITE) { return __any_sync(mask(), vote, file, line); }
  static int all(int vote, JAXKERN_SITE) { return __all_sync(mask(), vote, file, line); }
  template <class T> static T shfl(T x, int source) { return __shfl_sync(mask(), x, source, kSize); }
  template <class T> static T shfl_up(T x, int by) { return __shfl_up_sync(mask(), x, by, kSize); }
  template <class T> static T shfl_down(T x, int by) { return __shfl_down_sync(mask(), x, by, kSize); }
  template <class T> static T shfl_xor(T x, int bits) { return __shfl_xor_sync(mask(), x, bits, kSize); }

  static unsigned first() { return jaxkern::lane() & -kSize; }
  static unsigned mask() { return ~0u >> (warpSize - kSize) << first(); }
  unsigned parent_size;
};

// Any lanes of a warp.
struct coalesced_group {
  unsigned mask;

  unsigned size() const { return __popc(mask); }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const { return __popc(mask & ((1u << jaxkern::lane()) - 1)); }
  void sync(JAXKERN_SITE) const { __syncwarp(mask, file, line); }
  template <class T> T shfl(T x, int rank) const {
    unsigned rest = mask;
    while (rank-- > 0) rest &= rest - 1;
    return __shfl_sync(mask, x, __ffs(rest) - 1);
  }
};

inline coalesced_group coalesced_threads(JAXKERN_SITE) { return {__activemask(file, line)}; }
template <unsigned kSize, class Parent, class Label>
coalesced_group labeled_partition(const thread_block_tile<kSize, Parent>& tile, Label label) { return {__match_any_sync(tile.mask(), label)}; }
template <class Label>
coalesced_group labeled_partition(const coalesced_group& group, Label label) { return {__match_any_sync(group.mask, label)}; }
inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
template <unsigned kSize, class Parent>
thread_block_tile<kSize> tiled_partition(const Parent& parent) { return {parent.size()}; }
template <class Group> void sync(const Group& group, JAXKERN_SITE) { group.sync(file, line); }

template <class T> struct plus { T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { T operator()(T a, T b) const { return a < b ? b : a; } };
// clang-format on

template <class Tile, class T, class Combine>
T reduce(const Tile& tile, T x, Combine combine) {
  for (int bits = tile.size() / 2; bits > 0; bits /= 2) x = combine(x, tile.shfl_xor(x, bits));
  return x;
}

template <class T, class Combine>
T reduce(const coalesced_group& group, T x, Combine combine) {
  return jaxkern::Meeting(group.mask, x, {"a reduction", 0}).fold(combine);
}

}  // namespace cooperative_groups
