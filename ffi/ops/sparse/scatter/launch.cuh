// What cuda.cu, sorted.cu and unsorted.cu have in common.
#pragma once

#include "cuda/launch.cuh"
#include "ops/sparse/scatter/read.h"
#include "ops/sparse/scatter/terms.cuh"

namespace jaxkern::sparse {

// Workspace is counted in Accum elements.
int64_t sorted_workspace(const Sizes& sizes);
int64_t unsorted_workspace(const Sizes& sizes);
void reduce_sorted(const Call& call, cudaStream_t stream);
void reduce_unsorted(const Call& call, cudaStream_t stream);

inline LaunchConfig warps(int64_t count) {
  constexpr int kWarps = 4;
  return {ceil_div(count, kWarps), dim3(kWarps * kWarpSize)};
}

// Calls body.operator()<Lane>() with the widest reads that the rows allow.
template <class T, class Body, class... Others>
void dispatch_columns(const Entries<T>& p, Body body, const Others*... others) {
  if constexpr (std::is_same_v<Accum<T>, float>) {
    if (p.width % kPackSize<T> == 0 &&
        are_pack_aligned(p.values.data, p.mask.inputs.data, p.mask.extrema.data, others...)) {
      return body.template operator()<PackedColumns<T>>();
    }
  }
  if (p.width > kWarpSize) return body.template operator()<StridedColumns>();
  body.template operator()<OneColumn>();
}

}  // namespace jaxkern::sparse
