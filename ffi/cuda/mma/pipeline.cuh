// A warp-specialised pipeline. A block's last warpgroup is the producer, which copies tiles into a
// ring of stages in shared memory. The others are consumers, which multiply them.
//
// Each architecture has a file that defines the same interface:
//
//   kMaxConsumers, kProducerThreads
//   specialize_warps(produce, consume)   Calls produce() on the producer's threads, and
//                                        consume(index) on each consumer.
//   load_tile(tile, array, index, full)  The producer starts a copy that `full` will wait for.
//   load_struct(to, from, full)          The same for an object of whole packs.
//   commit_loads(full)                   The producer has started all of a stage's copies.
//   store_tiles(issue)                   A warpgroup stores tiles that it has just written. issue()
//   store_tile(tile, array, index)       calls store_tile for each.
//   wait_for_stores()                    Those tiles may be written again, or the block may end.
#pragma once

#include "cuda/mma/gemm.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/mma/sm90_copy.cuh"
#else
#include "cuda/mma/sm80_copy.cuh"
#endif

namespace jaxkern {

constexpr int kPipelineThreads = (kMaxConsumers + 1) * kWarpgroupSize;
constexpr int kMaxStages = 4;

JAXKERN_INLINE int consumers_in(int block_threads) { return block_threads / kWarpgroupSize - 1; }

// In shared memory. One thread calls init, before a __syncthreads.
struct PipelineBarriers {
  MBarrier full[kMaxStages], empty[kMaxStages];

  __device__ void init(int consumers) {
#pragma unroll
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(kProducerThreads);
      empty[stage].init(consumers * kWarpgroupSize);
    }
    fence_async_proxy();
  }
};

// One thread's place in the ring.
class Pipeline {
 public:
  __device__ Pipeline(PipelineBarriers& barriers, int stages)
      : barriers_(barriers), stages_(stages) {}

  __device__ int stage() const { return stage_; }

  // The producer waits for the stage to be free, and load(full) starts its copies.
  template <class Load>
  __device__ void produce(Load load) {
    barriers_.empty[stage_].wait(parity_ ^ 1);
    load(barriers_.full[stage_]);
    commit_loads(barriers_.full[stage_]);
    advance();
  }

  // A consumer reads the stage between these two.
  __device__ void wait() { barriers_.full[stage_].wait(parity_); }
  __device__ void release() {
    barriers_.empty[stage_].arrive();
    advance();
  }

 private:
  __device__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  PipelineBarriers& barriers_;
  int stages_, stage_ = 0, parity_ = 0;
};

}  // namespace jaxkern
