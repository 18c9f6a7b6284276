// The interface of pipeline.cuh by cp.async, for every card but Hopper.
#pragma once

#include "cuda/mma/tiles.cuh"

namespace jaxkern {

constexpr int kProducerThreads = kWarpgroupSize;

template <int kProducerRegisters = 0, class Produce, class Consume>
__device__ void specialize_warps(Produce produce, Consume consume, bool = false) {
  if (threadIdx.x + kWarpgroupSize >= blockDim.x) {
    produce();
    cp_async_wait_all();
  } else {
    consume(warpgroup_index());
  }
}

template <int kConsumers, class Produce, class Help, class Consume>
__device__ void specialize_warps_with_helper(Produce produce, Help help, Consume consume) {
  specialize_warps(produce, [&](int warpgroup) {
    if (threadIdx.x + 2 * kWarpgroupSize >= blockDim.x) return help();
    consume(warpgroup);
  });
}

constexpr int kSpareThreads = kWarpgroupSize;
template <int kConsumers, class Produce, class Spare, class Consume>
__device__ void specialize_warps_with_spares(Produce produce, Spare spare, Consume consume) {
  const auto help = [&] {
    if (const int warp = thread_in_warpgroup() / kWarpSize) spare(warp - 1);
  };
  specialize_warps_with_helper<kConsumers>(produce, help, consume);
}

template <class T>
__device__ void load_tile(SquareTile<T>& tile, const TileArray<T>& array, TileIndex index,
                          MBarrier&) {
  for_copied_packs(array, tile, index, [&](auto& pack, const T* from, bool is_inside) {
    cp_async(&pack, is_inside ? from : array.items.data, is_inside);
  });
}

// There are no clusters, and no counts of bytes.
constexpr int kReleasesPerConsumer = kWarpgroupSize;
__device__ inline void expect_bytes(MBarrier&, uint32_t) {}
__device__ inline void cluster_barrier() { __syncthreads(); }
__device__ inline void release_in_cluster(MBarrier& empty, int) { empty.arrive(); }

template <class T>
__device__ void copy_tile(SquareTile<T>& tile, const TileArray<T>& array, TileIndex index,
                          MBarrier& full) {
  load_tile(tile, array, index, full);
}

template <class T>
__device__ void multicast_tile(SquareTile<T>&, const TileArray<T>&, TileIndex, MBarrier&) {
  __trap();
}

template <class Struct>
__device__ void load_struct(Struct& to, const Struct& from, MBarrier&) {
  for (int i = thread_in_warpgroup(); i < sizeof(Struct) / kPackBytes; i += kWarpgroupSize) {
    cp_async(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i, true);
  }
}

__device__ inline void commit_loads(MBarrier& full) { full.arrive_after_cp_async(); }

template <class Issue>
__device__ void store_tiles(Issue issue) {
  warpgroup_sync();
  issue();
}

template <class T>
__device__ void store_tile(const SquareTile<T>& tile, const TileArray<T>& array, TileIndex index) {
  for_copied_packs(array, tile, index, [](const auto& pack, T* to, bool is_inside) {
    if (is_inside) *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(pack);
  });
}

__device__ inline void wait_for_stores() { warpgroup_sync(); }

template <class Reuse>
__device__ void add_floats(void* to, const void* from, int bytes, bool is_first, Reuse reuse) {
  for (int i = threadIdx.x % kWarpSize; i < bytes / sizeof(float); i += kWarpSize) {
    float* const sum = static_cast<float*>(to) + i;
    *sum = (is_first ? 0 : __ldcg(sum)) + static_cast<const float*>(from)[i];
  }
  reuse();
  __syncwarp();
}

}  // namespace jaxkern
