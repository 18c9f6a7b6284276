// Wrappers for the sm_80 instructions that feed and run tensor cores. ldmatrix and mma.sync are
// collective over a warp. The tests replace this one file to run kernels in the emulator.
#pragma once

#include "cuda/pack.cuh"

namespace jaxkern {

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The block's dynamic shared memory, aligned for swizzled tiles.
template <class T>
__device__ T* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char dynamic_memory[];
  return reinterpret_cast<T*>(dynamic_memory);
}

// Starts to copy a pack to shared memory, or zeros if it is out of bounds.
__device__ inline void cp_async(void* to, const void* from, bool is_in_bounds) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(is_in_bounds ? kPackBytes : 0)
      : "memory");
}

// The same for four bytes.
__device__ inline void cp_async_word(void* to, const void* from, bool is_in_bounds) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_in_bounds ? 4 : 0)
               : "memory");
}

// Waits for this thread's copies.
__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The first ends a group of copies. The second waits for all groups but the last kPending.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four matrices of 8 packs. Lane i gives the address of row i % 8 of matrix i / 8, and gets
// word i % 4 of row i / 4 of each. Transposed ones have 16-bit elements.
template <bool kTransposed = false>
__device__ Values<uint32_t, 4> ldmatrix_x4(const void* row) {
  Values<uint32_t, 4> words;
  const uint32_t address = __cvta_generic_to_shared(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
  return words;
}

// Transposes one such matrix.
__device__ inline uint32_t movmatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Waits for `threads` threads, in whole warps. Barrier 0 is that of __syncthreads.
template <int kBarrier>
__device__ void named_barrier_sync(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// One of the first two warpgroups waits until the other has given it the turn. These use the named
// barriers 4 and 5. An MBarrier's loop would cost ptxas registers between GEMMs.
__device__ inline void take_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(4 + warpgroup) : "memory");
}
__device__ inline void give_turn(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(4 + warpgroup) : "memory");
}

// From memory that no one writes meanwhile. Unlike __ldg, the compiler may merge and move these.
template <class T>
__device__ T load_invariant(const T* from) {
  if constexpr (sizeof(T) == 8) {
    uint64_t bits;
    asm("ld.global.nc.b64 %0, [%1];" : "=l"(bits) : "l"(from));
    return bit_cast<T>(bits);
  } else {
    uint32_t bits;
    asm("ld.global.nc.u%2 %0, [%1];" : "=r"(bits) : "l"(from), "n"(int(8 * sizeof(T))));
    return bit_cast<Values<T, 4 / sizeof(T)>>(bits)[0];
  }
}

// A block that reads a word with the first sees all that preceded the second's store of it.
__device__ inline unsigned load_acquire(const unsigned* word) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}
__device__ inline void store_release(unsigned* word, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

// A barrier in shared memory. A phase ends when `count` arrivals have come, and the next begins.
struct MBarrier {
  uint64_t word;

  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile(
        "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
        : "memory");
  }

  // Arrives once this thread's earlier cp_async copies are done.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Waits for the end of the phase with this parity. The one before the first has parity 1.
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define JAXKERN_WAIT "try_wait"  // It sleeps, where test_wait returns at once.
#else
#define JAXKERN_WAIT "test_wait"
#endif
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier." JAXKERN_WAIT
        ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
#undef JAXKERN_WAIT
  }
};

// Tensor cores would truncate the low bits instead.
__device__ inline float round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Two floats as two bytes of E4M3 or E5M2. Large ones saturate. These two need sm_89.
template <bool kIsE5m2>
__device__ uint32_t to_float8_pair(float first, float second) {
  uint16_t pair;
  if constexpr (kIsE5m2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Two such bytes as a pair of float16.
template <bool kIsE5m2>
__device__ uint32_t from_float8_pair(uint16_t pair) {
  if constexpr (kIsE5m2) return __byte_perm(pair, 0, 0x1404);
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// a b + c for both 16-bit halves of a word. Subnormal numbers are kept.
template <class T>
__device__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// (word & mask) | bits. With two constants, the compiler would make it two instructions.
__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// __byte_perm, for selectors whose nibbles are known to be under 8, which spares it a mask.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// c[16, 8] += a[16, 2 packs] * b[8, 2 packs]^T, where float is TF32 and a byte is E4M3. Lane i has
// the columns 2 * (i % 4) and the next, of row i / 4 in c[0] and c[1], and of that row + 8 in c[2]
// and c[3].
template <class T>
__device__ void mma_sync(Values<float, 4>& c, const Values<uint32_t, 4>& a, uint32_t b0,
                         uint32_t b1) {
#define JAXKERN_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    JAXKERN_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, Float16>) {
    JAXKERN_MMA("m16n8k16", "f16");
  } else if constexpr (sizeof(T) == 1) {
    JAXKERN_MMA("m16n8k32", "e4m3");
  } else {
    JAXKERN_MMA("m16n8k8", "tf32");
  }
#undef JAXKERN_MMA
}

}  // namespace jaxkern
