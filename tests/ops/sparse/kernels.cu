// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/sparse/scatter/atomics.cuh"
#include "ops/sparse/scatter/runs.cuh"

using namespace jaxkern;

Reduce<float> sum_of(const float* values, const int* ids, float* totals, int n, int f, int k) {
  Reduce<float> p = {{{1, 1}, n, k, n, f, {ids}, {}, {values}}};
  p.totals.data = totals;
  return p;
}

template <int COLUMNS, int PACKED>
__global__ void runs(const float* values, const int* ids, float* totals, float* carried,
                     int* carried_ids, unsigned char* is_written, int* ascents, int n, int f, int k,
                     int span) {
  using Lane = Columns<COLUMNS, PACKED>;
  segment_runs_kernel<float, Lane, false>(sum_of(values, ids, totals, n, f, k), Sum<float>{},
                                          Tiling::of<Lane>(n, f, span),
                                          {carried, carried_ids, is_written, ascents});
}

__global__ void tables(const float* values, const int* ids, float* parts, int n, int f, int k,
                       int span) {
  segment_tables_kernel<float, false>(sum_of(values, ids, nullptr, n, f, k), Sum<float>{},
                                      Tiling::of<OneColumn>(n, f, span), parts);
}

template <class Lane>
__global__ void atomics(const float* values, const int* ids, float* totals, int n, int f, int k,
                        int span) {
  segment_atomics_kernel<float, false, Lane>(sum_of(values, ids, totals, n, f, k), Sum<float>{},
                                             Tiling::of<Lane>(n, f, span), SumCells<float>{totals},
                                             16);
}
