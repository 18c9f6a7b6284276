// The repairs of problem.h.
//
// A warp checks kRowsPerWarp rows of a result with one 16-byte load for each lane and row. That is
// all that it does in the usual case. To recompute a row, it takes 32 partners at a time (keys for
// a query, queries for a key). Each lane computes the weight of one pair, and then the lanes divide
// the head's columns to add up the weighted rows. There is no shared memory.
#pragma once

#include "cuda/row_reduce.cuh"
#include "ops/attention/repair/problem.h"

namespace jaxkern::attention {

constexpr int kRepairWarps = 8;  // The block is [kWarpSize, kRepairWarps].
constexpr int kRowsPerWarp = 4;  // Enough loads in flight to approach the memory's bandwidth.

using RowPart = Values<float, kMaxHeadSize / kWarpSize>;  // Column lane + 32 i.

__device__ inline bool is_extreme(float logsumexp) { return !(fabsf(logsumexp) < kMaxLogsumexp); }

// One sequence.
template <class T>
struct Sequence {
  const AttentionRepair<T>& p;
  Position at;
  int queries, keys;

  __device__ Sequence(const AttentionRepair<T>& p, int64_t index) : p(p), at{index, 0} {
    queries = p.query_length ? max(min(*p.query_length[at], p.queries), 0) : p.queries;
    keys = p.key_length ? max(min(*p.key_length[at], p.keys), 0) : p.keys;
  }

  __device__ int key_head(int h) const { return h / (p.heads / p.key_heads); }
  __device__ int first_key(int t) const { return max(t - p.left, 0); }
  __device__ int end_key(int t) const { return t < queries ? min(t + p.right + 1, keys) : 0; }
  __device__ int first_query(int s) const { return max(s - p.right, 0); }
  __device__ int end_query(int s) const { return s < keys ? min(s + p.left + 1, queries) : 0; }

  template <class U>
  __device__ U* query_row(Items<U> x, int h, int t) const {
    return x[at] + (int64_t{t} * p.heads + h) * p.width;
  }
  template <class U>
  __device__ U* key_row(Items<U> x, int h, int s) const {
    return x[at] + (int64_t{s} * p.key_heads + key_head(h)) * p.width;
  }
  __device__ float& logsumexp(int h, int t) const {
    return p.logsumexp[at][int64_t{h} * p.queries + t];
  }
  __device__ RowStats& stats(int h, int t) const {
    return p.stats[(at.group * p.heads + h) * p.queries + t];
  }
  __device__ RepairFlags& flags(int h) const {
    return p.flags[at.group * p.key_heads + key_head(h)];
  }

  __device__ float dot(const T* a, const T* b) const {
    float sum = 0;
    for (int i = 0; i < p.width; ++i) sum += widen(a[i]) * widen(b[i]);
    return sum;
  }

  __device__ bool is_visible(int h, int t, int s) const {
    if (s < first_key(t) || s >= end_key(t)) return false;
    if (p.mask && !p.mask[at][p.mask_strides(h, t, s)]) return false;
    return p.bias.at(at.group, p.bias_strides(h, t, s)) != -INFINITY;
  }

  __device__ float score(int h, int t, int s) const {
    return __fmaf_rn(p.scale, dot(query_row(p.query, h, t), key_row(p.key, h, s)),
                     p.bias.at(at.group, p.bias_strides(h, t, s)));
  }

  // Called by a whole warp. A row that sees nothing has a sum of 0.
  __device__ RowStats compute_stats(int h, int t) const {
    float row_max = -INFINITY, row_sum = 0;
    for (int s = first_key(t) + threadIdx.x; s < end_key(t); s += kWarpSize) {
      if (!is_visible(h, t, s)) continue;
      const float z = score(h, t, s), new_max = fmaxf(row_max, z);
      if (z != -INFINITY) row_sum = row_sum * expf(row_max - new_max) + expf(z - new_max);
      row_max = new_max;
    }
    const float warp_max = row_reduce_max(row_max);
    return {warp_max, row_reduce_sum(row_sum == 0 ? 0 : row_sum * expf(row_max - warp_max))};
  }

  __device__ RowStats saved_stats(int h, int t) const {
    return is_extreme(logsumexp(h, t)) ? stats(h, t) : RowStats{logsumexp(h, t), 1};
  }

  __device__ float probability(int h, int t, int s, RowStats row) const {
    return row.row_sum == 0 ? 0 : expf(score(h, t, s) - row.row_max) / row.row_sum;
  }

  __device__ float d_score(int h, int t, int s, RowStats row) const {
    const T* const d_out = query_row(p.d_out, h, t);
    const float mean = dot(d_out, query_row(p.out, h, t));
    return probability(h, t, s, row) * (dot(d_out, key_row(p.value, h, s)) - mean);
  }

  // Called by a whole warp: sum += weight(i) * row(i), for each i in [first, end) that counts.
  template <class Counts, class Weight, class Row>
  __device__ void accumulate(RowPart& sum, int first, int end, Counts counts, Weight weight,
                             Row row) const {
    for (int base = first; base < end; base += kWarpSize) {
      const int own = base + threadIdx.x;
      const bool own_counts = own < end && counts(own);
      const float own_weight = own_counts ? weight(own) : 0;
      for (unsigned left = __ballot_sync(kFullMask, own_counts); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        const float factor = __shfl_sync(kFullMask, own_weight, lane);
        const T* const x = row(base + lane);
        for_columns([&](int i, int column) { sum[i] += factor * widen(x[column]); });
      }
    }
  }

  template <class Body>
  __device__ void for_columns(Body body) const {
#pragma unroll
    for (int i = 0; i < kMaxHeadSize / kWarpSize; ++i) {
      const int column = threadIdx.x + i * kWarpSize;
      if (column < p.width) body(i, column);
    }
  }

  __device__ void write(T* row, const RowPart& sum, float factor) const {
    for_columns([&](int i, int column) { row[column] = narrow<T>(factor * sum[i]); });
  }
};

// The rows that one warp checks, of an array [sequences, positions, heads, width].
struct WarpRows {
  int64_t first, total;
  int positions, heads, width;

  __device__ WarpRows(int64_t sequences, int positions, int heads, int width)
      : first(row_index() * kRowsPerWarp),
        total(sequences * positions * heads),
        positions(positions),
        heads(heads),
        width(width) {}

  // Lane i < kRowsPerWarp evaluates test(sequence, head, position) for row i. Bit i is its answer.
  template <class Test>
  __device__ unsigned where(Test test) const {
    const bool has_row = threadIdx.x < kRowsPerWarp && first + threadIdx.x < total;
    return __ballot_sync(kFullMask, has_row && at_row(threadIdx.x, test));
  }

  // Bit i is set if row i has an infinity or a NaN.
  template <class T>
  __device__ unsigned not_finite(const T* x) const {
    constexpr int kPack = kPackSize<T>;
    Pack<T, kPack> packs[kRowsPerWarp] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerWarp; ++i) {
      if (first + i < total && threadIdx.x * kPack < width) {
        const uint4* const row = reinterpret_cast<const uint4*>(x + (first + i) * width);
        packs[i] = bit_cast<Pack<T, kPack>>(row[threadIdx.x]);
      }
    }
    unsigned rows = 0;
#pragma unroll
    for (int i = 0; i < kRowsPerWarp; ++i) {
      float zero_or_nan = 0;
      for (const float value : packs[i].values().at) zero_or_nan = fmaf(value, 0, zero_or_nan);
      rows |= unsigned(__any_sync(kFullMask, zero_or_nan != 0) != 0) << i;
    }
    return rows;
  }

  template <class Body>
  __device__ void for_each(unsigned rows, Body body) const {
    if (rows) out_of_line(*this, rows, body);
  }

 private:
  // Inlined, the slow path would make the check spill too.
  template <class Body>
  __device__ __noinline__ static void out_of_line(WarpRows self, unsigned rows, Body body) {
    for (; rows; rows &= rows - 1) self.at_row(__ffs(rows) - 1, body);
  }

  // cuDNN takes fewer than 2^31 elements, so the divisions are 32-bit.
  template <class Body>
  __device__ auto at_row(int i, Body body) const {
    const unsigned row = first + i, position = row / heads;
    return body(int64_t{position / positions}, int(row % heads), int(position % positions));
  }
};

// The slow paths spill, so that the check keeps its occupancy.
#define JAXKERN_REPAIR_BOUNDS __launch_bounds__(kWarpSize* kRepairWarps, 6)

template <class T>
__global__ void JAXKERN_REPAIR_BOUNDS
repair_output_kernel(const __grid_constant__ AttentionRepair<T> p) {
  const WarpRows rows(p.sequences, p.queries, p.heads, p.width);
  const unsigned wrong = rows.not_finite(p.out.data) | rows.where([&](int64_t b, int h, int t) {
    const Sequence<T> x(p, b);
    return x.first_key(t) >= x.end_key(t) || (p.logsumexp && is_extreme(x.logsumexp(h, t)));
  });
  rows.for_each(wrong, [&](int64_t b, int h, int t) {
    const Sequence<T> x(p, b);
    const RowStats row = x.compute_stats(h, t);
    RowPart out = {};
    x.accumulate(
        out, x.first_key(t), x.end_key(t), [&](int s) { return x.is_visible(h, t, s); },
        [&](int s) { return x.probability(h, t, s, row); },
        [&](int s) { return x.key_row(p.value, h, s); });
    x.write(x.query_row(p.out, h, t), out, 1);
    if (p.logsumexp && threadIdx.x == 0) x.logsumexp(h, t) = row.row_max + logf(row.row_sum);
  });
}

template <class T>
__global__ void JAXKERN_REPAIR_BOUNDS
repair_d_query_kernel(const __grid_constant__ AttentionRepair<T> p) {
  const WarpRows rows(p.sequences, p.queries, p.heads, p.width);
  RepairFlags& all = p.flags[p.sequences * p.key_heads];
  const unsigned not_finite = rows.not_finite(p.d_query.data);
  if (not_finite && threadIdx.x == 0) atomicOr(&all.has_nan, 1);
  const unsigned extreme = rows.where(
      [&](int64_t b, int h, int t) { return is_extreme(Sequence<T>(p, b).logsumexp(h, t)); });
  rows.for_each(not_finite | extreme, [&](int64_t b, int h, int t) {
    const Sequence<T> x(p, b);
    const float logsumexp = x.logsumexp(h, t);
    bool has_cotangent = false;
    x.for_columns([&](int, int i) { has_cotangent |= widen(x.query_row(p.d_out, h, t)[i]) != 0; });
    // Padding is the usual extreme row, and it adds nothing to any gradient.
    const bool counts = __any_sync(kFullMask, has_cotangent) && logsumexp != -INFINITY;
    RowStats row = {logsumexp, 1};
    if (is_extreme(logsumexp)) {
      row = counts ? x.compute_stats(h, t) : RowStats{};
      if (threadIdx.x == 0) x.stats(h, t) = row;
      if (threadIdx.x == 0 && counts) {
        atomicOr(&x.flags(h).has_extreme_row, 1);
        atomicOr(&all.has_extreme_row, 1);
      }
    }
    RowPart d_query = {};
    x.accumulate(
        d_query, x.first_key(t), counts ? x.end_key(t) : 0,
        [&](int s) { return x.is_visible(h, t, s); },
        [&](int s) { return x.d_score(h, t, s, row); },
        [&](int s) { return x.key_row(p.key, h, s); });
    x.write(x.query_row(p.d_query, h, t), d_query, p.scale);
  });
}

template <class T>
__global__ void JAXKERN_REPAIR_BOUNDS
repair_d_key_value_kernel(const __grid_constant__ AttentionRepair<T> p) {
  const WarpRows rows(p.sequences, p.keys, p.key_heads, p.width);
  const int group_size = p.heads / p.key_heads;
  const unsigned wrong =
      rows.not_finite(p.d_key.data) | rows.not_finite(p.d_value.data) |
      rows.where([&](int64_t b, int key_head, int s) {
        const Sequence<T> x(p, b);
        return x.first_query(s) >= x.end_query(s) || x.flags(key_head * group_size).has_extreme_row;
      });
  rows.for_each(wrong, [&](int64_t b, int key_head, int s) {
    const Sequence<T> x(p, b);
    const int first_head = key_head * group_size;
    RowPart d_key = {}, d_value = {};
    for (int h = first_head; h < first_head + group_size; ++h) {
      const auto counts = [&](int t) {
        return x.is_visible(h, t, s) && x.saved_stats(h, t).row_sum != 0;
      };
      x.accumulate(
          d_key, x.first_query(s), x.end_query(s), counts,
          [&](int t) { return x.d_score(h, t, s, x.saved_stats(h, t)); },
          [&](int t) { return x.query_row(p.query, h, t); });
      x.accumulate(
          d_value, x.first_query(s), x.end_query(s), counts,
          [&](int t) { return x.probability(h, t, s, x.saved_stats(h, t)); },
          [&](int t) { return x.query_row(p.d_out, h, t); });
    }
    x.write(x.key_row(p.d_key, first_head, s), d_key, p.scale);
    x.write(x.key_row(p.d_value, first_head, s), d_value, 1);
  });
}

// A thread for each element, in a grid-stride loop. A NaN in dS always shows in dQ, so if that had
// none, this kernel reads nothing.
template <class T>
__global__ void repair_d_bias_kernel(const __grid_constant__ AttentionRepair<T> p) {
  const RepairFlags all = p.flags[p.sequences * p.key_heads];
  if (!all.has_nan && !all.has_extreme_row) return;
  const int64_t bias_sequences = p.d_bias.group_stride ? p.sequences : 1;
  const int64_t total = bias_sequences * p.bias_heads * p.queries * p.keys;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < total;
       i += int64_t{gridDim.x} * blockDim.x) {
    if (!all.has_extreme_row && isfinite(widen(p.d_bias.data[i]))) continue;
    const int s = i % p.keys, t = i / p.keys % p.queries;
    const int64_t matrix = i / p.keys / p.queries;
    float sum = 0;
    // Along an axis that the bias lacks, the step is 1.
    for (int64_t b = matrix / p.bias_heads; b < p.sequences; b += bias_sequences) {
      const Sequence<T> x(p, b);
      for (int h = matrix % p.bias_heads; h < p.heads; h += p.bias_heads) {
        if (!x.is_visible(h, t, s)) continue;
        const RowStats row = x.saved_stats(h, t);
        if (row.row_sum != 0) sum += x.d_score(h, t, s, row);
      }
    }
    p.d_bias.data[i] = narrow<T>(sum);
  }
}

}  // namespace jaxkern::attention
