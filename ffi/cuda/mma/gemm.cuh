// A warpgroup's GEMMs. Each architecture has a file that defines the same interface:
//
//   gemm_nt(c, a, b, accumulate)  c (+)= a b^T, with both operands in shared memory. Warpgroup i
//                                 takes the i-th 64 rows of a.
//   gemm<kA, kB, kInnerTiles>(c, a, b, accumulate)  c (+)= a b, from square tiles in shared memory:
//                                 a[kInnerTiles] and b[kInnerTiles][columns / 64]. float is TF32,
//                                 and a byte is E4M3. Their operands must both be Major::kK.
//   gemm_nt(c, a, b, accumulate)  The same as the first, with a in registers.
//   gemm_nn(c, a, b)              c += a b, with a in registers and b's columns in several tiles.
//   gemm_commit(issue, regs...)   Starts the GEMMs that issue() calls, as one group.
//   gemm_wait<N>(regs...)         Waits for all groups but the last N.
//   gemm_wait_here<N>(regs...)    The same, but after the arithmetic that precedes it.
//   kAreGemmsAsynchronous         Whether a group may still be running when gemm_commit returns.
//   fence_operands(regs...)       Keeps the compiler from moving uses of these across a GEMM.
//   fence_async_proxy()           Makes this thread's writes to shared memory visible to GEMMs.
//                                 It goes before the barrier that precedes their use.
//   store_fragment<kTransposed>(tile, a)  The inverse of load_fragment.
//
// An operand in registers must be made anew for each turn of a loop. ptxas 13.0 can reuse the
// registers of one that is only read there.
#pragma once

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/mma/sm90.cuh"
#else
#include "cuda/mma/sm80.cuh"
#endif

namespace jaxkern {

template <class T>
__device__ void gemm_nn(Accumulator<kTileSize>& c, const FragmentA<T, kTileSize>& a,
                        const SquareTile<T>& b) {
  gemm_nn(c, a, reinterpret_cast<const SquareTile<T>(&)[1]>(b));
}

// Runs the GEMMs that issue() calls, and waits for them.
template <class Issue, class... Registers>
__device__ void gemm_sync(Issue issue, Registers&... registers) {
  gemm_commit(issue, registers...);
  gemm_wait<0>(registers...);
}

}  // namespace jaxkern
