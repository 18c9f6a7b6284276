// Stands in for PyTorch's headers: what the kernels and launchers of an extension commonly use.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__NVCC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <jaxkern/emulator/half.h>
#endif
#include <jaxkern/traits.h>

#define C10_DEVICE __device__
#define C10_HOST_DEVICE __host__ __device__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_WARP_SIZE 32
#define C10_RESTRICT __restrict__
#define C10_UNUSED [[maybe_unused]]
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
#define CUDA_KERNEL_LOOP_TYPE(i, n, Index)                              \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (n); \
       i += Index(blockDim.x) * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

namespace c10 {

// A 16-bit float that computes in float. Mixed with another number, it becomes a float.
template <class N>
struct ShortFloat {
  using Native = N;
  Native bits;

  ShortFloat() = default;
  C10_HOST_DEVICE ShortFloat(Native value) : bits(value) {}
  template <jaxkern::Number T>
  C10_HOST_DEVICE ShortFloat(T value) : bits(float(value)) {}
  C10_HOST_DEVICE operator float() const { return float(bits); }
  C10_HOST_DEVICE ShortFloat operator-() const { return -float(bits); }

  // clang-format off
#define JAXKERN_OPERATOR(op) \
  template <jaxkern::OneOf<ShortFloat> T> \
  friend C10_HOST_DEVICE ShortFloat operator op(T a, T b) { return float(a) op float(b); } \
  C10_HOST_DEVICE ShortFloat& operator op##=(float other) { return *this = float(bits) op other; }
  JAXKERN_OPERATOR(+) JAXKERN_OPERATOR(-) JAXKERN_OPERATOR(*) JAXKERN_OPERATOR(/)
#undef JAXKERN_OPERATOR
  // clang-format on
};

using Half = ShortFloat<__half>;
using BFloat16 = ShortFloat<__nv_bfloat16>;

}  // namespace c10

namespace at {

using namespace c10;

template <class T>
using opmath_type = decltype(T() * 1);
template <class T, bool kIsCuda>
using acc_type = opmath_type<T>;

template <class A, class B>
C10_HOST_DEVICE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
C10_HOST_DEVICE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class T>
struct DefaultPtrTraits {};
template <class T>
struct RestrictPtrTraits {};

template <class T, size_t kRank, template <class> class = DefaultPtrTraits, class Index = int64_t>
struct GenericPackedTensorAccessor {
  using Element = T;
  static constexpr size_t kAxes = kRank;
  T* start;
  Index sizes[kRank], strides[kRank];

  // The accessor of a dense, row-major array.
  template <class... Size>
  C10_HOST_DEVICE static GenericPackedTensorAccessor dense(T* start, Size... sizes) {
    GenericPackedTensorAccessor whole{start, {Index(sizes)...}};
    for (Index axis = kRank, product = 1; axis-- > 0; product *= whole.sizes[axis]) {
      whole.strides[axis] = product;
    }
    return whole;
  }

  C10_HOST_DEVICE T* data() const { return start; }
  C10_HOST_DEVICE Index size(int axis) const { return sizes[axis]; }
  C10_HOST_DEVICE Index stride(int axis) const { return strides[axis]; }

  C10_HOST_DEVICE decltype(auto) operator[](Index i) const {
    if constexpr (kRank == 1) {
      return start[i * strides[0]];
    } else {
      GenericPackedTensorAccessor<T, kRank - 1, DefaultPtrTraits, Index> row{start + i * stride(0)};
      for (int axis = 1; axis < int(kRank); ++axis) {
        row.sizes[axis - 1] = sizes[axis];
        row.strides[axis - 1] = strides[axis];
      }
      return row;
    }
  }
};

template <class T, size_t kRank, template <class> class = DefaultPtrTraits, class Index = int64_t>
using TensorAccessor = GenericPackedTensorAccessor<T, kRank, DefaultPtrTraits, Index>;
template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, kRank, Traits, int>;
template <class T, size_t kRank, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, kRank, Traits>;
template <class T, size_t kRank, template <class> class P = DefaultPtrTraits, class I = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<T, kRank, P, I>;

}  // namespace at

namespace torch {
using namespace at;
}

template <class A, class B>
C10_HOST_DEVICE constexpr A THCCeilDiv(A a, B b) {
  return at::ceil_div(a, b);
}

template <class N>
__device__ c10::ShortFloat<N> __ldg(const c10::ShortFloat<N>* address) {
  return *address;
}

template <class N, class Term>
__device__ c10::ShortFloat<N> atomicAdd(c10::ShortFloat<N>* address, Term term) {
  return atomicAdd(&address->bits, c10::ShortFloat<N>(term).bits);
}

template <class T, class Term>
__device__ T gpuAtomicAdd(T* address, Term term) {
  if constexpr (jaxkern::Integer<T> && sizeof(T) == 8) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(address), term);
  } else {
    return atomicAdd(address, T(term));
  }
}

template <class T, class Term>
__device__ void gpuAtomicAddNoReturn(T* address, Term term) {
  gpuAtomicAdd(address, term);
}

namespace at::native {
template <class T, class Index, class Count, class Term>
__device__ void fastAtomicAdd(T* array, Index i, Count, Term term, bool) {
  gpuAtomicAdd(array + i, term);
}
}  // namespace at::native

#if defined(JAXKERN_HOSTED) && !defined(JAXKERN_EXTENSION)
namespace c10::cuda {
inline cudaStream_t getCurrentCUDAStream(int = -1) { return cudaStream_t(jaxkern::stream()); }
}  // namespace c10::cuda

#define TORCH_CHECK(condition, ...) \
  ((condition) ? void() : throw std::invalid_argument("TORCH_CHECK(" #condition ") " #__VA_ARGS__))
#define C10_CUDA_CHECK(status) jaxkern::check(status)
#define AT_CUDA_CHECK(status) jaxkern::check(status)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() jaxkern::check_launches()
#endif
