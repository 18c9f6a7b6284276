// The interface of pipeline.cuh by TMA, which one thread drives. setmaxnreg needs sm_90a.
#pragma once

#include "cuda/mma/sm90.cuh"

namespace jaxkern {

constexpr int kProducerThreads = 1;

// There are two consumers. All three warpgroups start with 168 registers a thread, and the producer
// hands most of its own over.
template <int kProducerRegisters = 40, class Produce, class Consume>
__device__ void specialize_warps(Produce produce, Consume consume, bool all_produce = false) {
  constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;
  const int warpgroup = warpgroup_index();
  if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (all_produce || thread_in_warpgroup() == 0) produce();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume(warpgroup);
  }
}

// The spare warps are the rest of the producer's warpgroup.
constexpr int kSpareThreads = 0;
template <int kConsumers, class Produce, class Spare, class Consume>
__device__ void specialize_warps_with_spares(Produce produce, Spare spare, Consume consume) {
  const auto produce_or_spare = [&] {
    const int warp = __shfl_sync(kFullMask, thread_in_warpgroup() / kWarpSize, 0);
    if (warp > 0) return spare(warp - 1);
    if (thread_in_warpgroup() == 0) produce();
  };
  specialize_warps(produce_or_spare, consume, true);
}

// Four warpgroups start with 128 registers a thread, and three with 168.
template <int kConsumers, class Produce, class Help, class Consume>
__device__ void specialize_warps_with_helper(Produce produce, Help help, Consume consume) {
  const int warpgroup = warpgroup_index();
  if (warpgroup == kConsumers + 1) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (thread_in_warpgroup() == 0) produce();
  } else if (warpgroup == kConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 112 : 160));
    help();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 184 : 256));
    consume(warpgroup);
  }
}

__device__ inline void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Lane i of each warp arrives in block i.
constexpr int kReleasesPerConsumer = kWarpgroupSize / kWarpSize;
__device__ inline void release_in_cluster(MBarrier& empty, int blocks) {
  const int lane = threadIdx.x % kWarpSize;
  asm volatile(
      "{ .reg .pred arrives; .reg .b32 remote; setp.ne.u32 arrives, %2, 0;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "@arrives mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&empty)),
      "r"(lane & (blocks - 1)), "r"(int{lane < blocks})
      : "memory");
}

__device__ inline void expect_bytes(MBarrier& full, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&full)), "r"(bytes)
               : "memory");
}

#define JAXKERN_TENSOR_OPERANDS                                                         \
  "r"(shared_address(&tile)), "l"(array.tensor_map), "r"(index.column), "r"(index.row), \
      "r"(index.head), "r"(int(index.at.item)),                                         \
      "r"(array.items.group_stride ? int(index.at.group) : 0)

template <class T>
__device__ void copy_tile(SquareTile<T>& tile, const TileArray<T>& array, TileIndex index,
                          MBarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::JAXKERN_TENSOR_OPERANDS,
      "r"(shared_address(&full))
      : "memory");
}

template <class T>
__device__ void multicast_tile(SquareTile<T>& tile, const TileArray<T>& array, TileIndex index,
                               MBarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::JAXKERN_TENSOR_OPERANDS,
      "r"(shared_address(&full)), "h"(uint16_t{0b11})
      : "memory");
}

template <class T>
__device__ void load_tile(SquareTile<T>& tile, const TileArray<T>& array, TileIndex index,
                          MBarrier& full) {
  expect_bytes(full, sizeof(tile));
  copy_tile(tile, array, index, full);
}

template <class T>
__device__ void store_tile(const SquareTile<T>& tile, const TileArray<T>& array, TileIndex index) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
      " [%1, {%2, %3, %4, %5, %6}], [%0];" ::JAXKERN_TENSOR_OPERANDS
      : "memory");
}

#undef JAXKERN_TENSOR_OPERANDS

template <class Struct>
__device__ void load_struct(Struct& to, const Struct& from, MBarrier& full) {
  expect_bytes(full, sizeof(Struct));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(&from), "n"(sizeof(Struct)), "r"(shared_address(&full))
      : "memory");
}

__device__ inline void commit_loads(MBarrier& full) { full.arrive(); }

template <class Issue>
__device__ void store_tiles(Issue issue) {
  fence_async_proxy();
  warpgroup_sync();
  if (thread_in_warpgroup() == 0) {
    issue();
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();
}

template <class Reuse>
__device__ void add_floats(void* to, const void* from, int bytes, bool is_first, Reuse reuse) {
#define JAXKERN_BULK(instruction)                                                              \
  asm volatile(instruction " [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)), "r"(bytes) \
               : "memory")
  if (threadIdx.x % kWarpSize == 0) {
    if (is_first) {
      JAXKERN_BULK("cp.async.bulk.global.shared::cta.bulk_group");
    } else {
      JAXKERN_BULK("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32");
    }
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
#undef JAXKERN_BULK
  __syncwarp();
  reuse();
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncwarp();
}

// Only the thread that started the stores has any to wait for.
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  warpgroup_sync();
}

}  // namespace jaxkern
