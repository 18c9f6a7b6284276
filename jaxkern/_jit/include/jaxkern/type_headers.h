// Stands in for <bit>, <limits>, <type_traits> and <utility>, with or without cuda/std/ before
// them.
#pragma once

#ifdef __CUDACC_RTC__
#include <cuda/std/bit>
#include <cuda/std/limits>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
namespace std {
using namespace cuda::std;
}
#else
#include <bit>
#include <limits>
#include <type_traits>
#include <utility>
namespace cuda {
namespace std = ::std;
}
#endif

#ifdef JAXKERN_DUAL
template <class V>
struct cuda::std::numeric_limits<jaxkern::Dual<V>> : cuda::std::numeric_limits<V> {};
#endif
