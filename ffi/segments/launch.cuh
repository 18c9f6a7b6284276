// What the three files of CUDA handlers share.
#pragma once

#include "segments/read.h"
#include "segments/terms.cuh"
#include "support/launch.cuh"

namespace jaxkern {

// Workspace is in wide elements.
int64_t sorted_workspace(const Sizes& sizes);
int64_t unsorted_workspace(const Sizes& sizes);
void reduce_sorted(const Call& call, cudaStream_t stream);
void reduce_unsorted(const Call& call, cudaStream_t stream);

inline Grid warps(int64_t count) {
  constexpr int kWarps = 4;
  return {ceil_div(count, kWarps), dim3(kWarps * kWarp)};
}

// Calls body.operator()<Lane>() with the widest reads that the rows allow.
template <class T, class Body, class... Others>
void dispatch_columns(const Entries<T>& p, Body body, const Others*... others) {
  if constexpr (std::is_same_v<Wide<T>, float>) {
    if (p.width % kPackSize<T> == 0 &&
        are_pack_aligned(p.values.data, p.contest.entrants.data, p.contest.peaks.data, others...)) {
      return body.template operator()<PackedColumns<T>>();
    }
  }
  if (p.width > kWarp) return body.template operator()<SpreadColumns>();
  body.template operator()<OneColumn>();
}

}  // namespace jaxkern
