// A warp-specialised pipeline. A block's last warpgroup is the producer, which copies tiles into a
// ring of stages in shared memory. The others are consumers, which multiply them.
//
// Each architecture has a file that defines the same interface:
//
//   kProducerThreads
//   specialize_warps(produce, consume)   Calls produce() on the producer's threads, and
//                                        consume(index) on each consumer. A third argument of true
//                                        calls produce() on its whole warpgroup.
//   specialize_warps_with_helper<kConsumers>(produce, help, consume)
//                                        The same with one more warpgroup before the producer,
//                                        which calls help() to compute a part of each stage.
//   specialize_warps_with_spares<kConsumers>(produce, spare, consume)
//                                        The same with three warps that call spare(index). They add
//                                        kSpareThreads to the block, and have few registers.
//   load_tile(tile, array, index, full)  The producer starts a copy that `full` will wait for.
//   load_struct(to, from, full)          The same for an object of whole packs.
//   commit_loads(full)                   The producer has started all of a stage's copies.
//   store_tiles(issue)                   A warpgroup stores tiles that it has just written. issue()
//   store_tile(tile, array, index)       calls store_tile for each.
//   wait_for_stores()                    Those tiles may be written again, or the block may end.
//   add_floats(to, from, bytes, is_first, reuse)
//                                        A warp adds floats in shared memory to those in global
//                                        memory, or if `is_first` stores them. No one else may be
//                                        writing there. It calls reuse() once `from` is read.
//
// The blocks of a cluster can share tiles, and then release each stage to one another:
//
//   expect_bytes(full, bytes)            `full` will wait for this much from copy_tile.
//   copy_tile(tile, array, index, full)  load_tile, without that.
//   multicast_tile(...)                  The same, to both blocks of a cluster of two.
//   cluster_barrier()                    __syncthreads for the cluster.
//   release_in_cluster(empty, blocks)    A consumer arrives kReleasesPerConsumer times in each.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "cuda/template.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/mma/sm90_copy.cuh"
#else
#include "cuda/mma/sm80_copy.cuh"
#endif

namespace jaxkern {

constexpr int kDefaultStages = 4;

JAXKERN_INLINE constexpr int pipeline_threads(int consumers) {
  return (consumers + 1) * kWarpgroupSize;
}

struct StageBarriers {
  MBarrier full, empty;
};

// In shared memory. One thread calls init, before a __syncthreads.
template <int kMaxStages = kDefaultStages>
struct PipelineBarriers {
  StageBarriers stages[kMaxStages];

  __device__ void init(int consumers) { init(kProducerThreads, consumers * kWarpgroupSize); }

  __device__ void init(int commits, int releases) {
#pragma unroll
    for (StageBarriers& stage : stages) {
      stage.full.init(commits);
      stage.empty.init(releases);
    }
    fence_async_proxy();
  }
};

// As many stages as `available` bytes of shared memory hold, given the bytes for each number.
template <class SharedBytes>
constexpr int stages_for(SharedBytes shared_bytes, size_t available,
                         int max_stages = kDefaultStages) {
  int stages = max_stages;
  while (stages > 1 && shared_bytes(stages) > available) --stages;
  return stages;
}

// One thread's place in the ring.
class Pipeline {
 public:
  template <int kMaxStages>
  __device__ Pipeline(PipelineBarriers<kMaxStages>& barriers, int stages)
      : barriers_(barriers.stages), stages_(stages) {}

  __device__ int stage() const { return stage_; }
  __device__ int parity() const { return parity_; }

  // The producer waits for the stage to be free, and load(full) starts its copies.
  template <class Load>
  __device__ void produce(Load load) {
    MBarrier& full = acquire();
    load(full);
    commit_loads(full);
    advance();
  }

  // The first step of produce, for a producer that does the others in its own way.
  __device__ MBarrier& acquire() {
    barriers_[stage_].empty.wait(parity_ ^ 1);
    return barriers_[stage_].full;
  }

  // A consumer reads the stage between these two.
  __device__ void wait() { barriers_[stage_].full.wait(parity_); }
  __device__ void release() {
    barriers_[stage_].empty.arrive();
    advance();
  }

  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  StageBarriers* barriers_;
  int stages_, stage_ = 0, parity_ = 0;
};

}  // namespace jaxkern
