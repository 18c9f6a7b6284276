// How the blocks of a cluster use each other's shared memory. It needs sm_90.
#pragma once

namespace jaxkern {

constexpr int kMaxClusterSize = 8;  // What every card with clusters allows.

// Comes first in a kernel, since a block's shared memory may be written only once it has started.
__device__ inline void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_arrive_relaxed();
#endif
}

// __syncthreads for the shared memory of a cluster of kSize blocks.
template <int kSize>
__device__ void cluster_sync() {
#if __CUDA_ARCH__ >= 900
  if constexpr (kSize > 1) {
#if __CUDACC_VER_MAJOR__ >= 13  // The barrier's own fence would wait for global memory too.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    __cluster_barrier_arrive_relaxed();
#else
    __cluster_barrier_arrive();
#endif
    return __cluster_barrier_wait();
  }
#endif
  __syncthreads();
}

// What another block has in the same place of its shared memory.
template <int kSize, class Value>
__device__ const Value& in_block(int rank, const Value& own) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kSize > 1) return *static_cast<const Value*>(__cluster_map_shared_rank(&own, rank));
#endif
  return own;
}

// A block must not end while another reads its shared memory.
template <int kSize>
__device__ void cluster_finish() {
#if __CUDA_ARCH__ >= 900
  if constexpr (kSize > 1) {
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }
#endif
}

// Each block's `local`, by rank. A kernel may call it once.
template <class Value>
__device__ const Value* cluster_all_gather(const Value& local, unsigned rank, unsigned size) {
  __shared__ Value values[kMaxClusterSize];
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
  if (threadIdx.x < size) {
    *static_cast<Value*>(__cluster_map_shared_rank(values + rank, threadIdx.x)) = local;
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
#endif
  return values;
}

}  // namespace jaxkern
