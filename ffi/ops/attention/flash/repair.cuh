// Computes the flagged rows of a pass again, from their visible pairs alone, and with exact
// statistics. It is slow, and nearly always has nothing to do.
//
// A block takes the 16 rows of a flag, with a warp for each. A lane has eight elements of a vector.
#pragma once

#include "cuda/template.cuh"
#include "ops/attention/flash/schedule.h"

namespace jaxkern::attention {

template <class T>
class RowRepair {
 public:
  __device__ RowRepair(const Attention<T>& p, const Visibility& visibility, int64_t item, int row)
      : p_(p), visibility_(visibility), item_(item), at_(p.batch.locate(item)), row_(row) {}

  __device__ void of_query(Pass pass, int head) const {
    const int key_head = head / p_.group_size();
    const Vector query = read_query(p_.query, row_, head);
    const float sink = p_.sinks ? p_.sinks[at_][head] : -INFINITY;
    ExactStats stats = {sink, sink == -INFINITY ? 0.f : 1.f};
    for_visible([&](int key) {
      const float z = score(query, read_key(p_.key, key, key_head)).value,
                  largest = fmaxf(stats.row_max, z);
      if (z == -INFINITY) return;
      stats = {largest, stats.row_sum * expf(stats.row_max - largest) + expf(z - largest)};
    });

    const int64_t index = int64_t{head} * p_.queries() + row_;
    const bool is_tangent = pass == Pass::kTangent, is_value = pass == Pass::kValue;
    const Vector given = is_value     ? Vector{}
                         : is_tangent ? read_query(p_.d_query, row_, head)
                                      : read_out(p_.d_out, row_, head);
    const float delta = is_value || is_tangent ? 0 : dot(given, read_out(p_.out, row_, head));
    Vector result = {};
    float d_row_sum = p_.d_sinks ? weighted(probability(sink, stats), p_.d_sinks[at_][head]) : 0;
    for_visible([&](int column) {
      const Vector key = read_key(p_.key, column, key_head),
                   value = read_value(p_.value, column, key_head);
      const Score z = score(query, key);
      const float weight = probability(z.value, stats);
      if (is_value) return add(result, weight, value);
      if (!is_tangent) return add(result, weight * z.slope * (dot(given, value) - delta), key);
      const float d_z =
          z.slope * (dot(given, key) + dot(query, read_key(p_.d_key, column, key_head)));
      add(result, weight * d_z, value);
      add(result, weight, read_value(p_.d_value, column, key_head));
      d_row_sum += weight * d_z;
    });

    if (is_tangent) add(result, -d_row_sum, read_out(p_.out, row_, head));
    if (is_value || is_tangent) {
      write(is_value ? p_.out : p_.d_out, p_.heads, head, p_.value_width, result);
    } else {
      write(p_.d_query, p_.heads, head, p_.key_width, result);
    }
    if (lane() > 0) return;
    if (is_value && p_.logsumexp) p_.logsumexp[at_][index] = stats.row_max + logf(stats.row_sum);
    if (!is_value && !is_tangent) p_.exact_stats[item_ * p_.heads * p_.queries() + index] = stats;
  }

  // `part` counts through the key heads and their parts.
  __device__ void of_key(int part) const {
    const int key_head = part / p_.parts, count = p_.group_size() / p_.parts;
    const Vector key = read_key(p_.key, row_, key_head),
                 value = read_value(p_.value, row_, key_head);
    Vector d_key = {}, d_value = {};
    for (int head = part * count; head < (part + 1) * count; ++head) {
      for_visible([&](int column) {
        const int64_t index = int64_t{head} * p_.queries() + column;
        ExactStats stats = {p_.logsumexp[at_][index], 1};
        if (needs_exact_stats(stats.row_max))
          stats = p_.exact_stats[item_ * p_.heads * p_.queries() + index];
        const Vector query = read_query(p_.query, column, head),
                     d_out = read_out(p_.d_out, column, head);
        const Score z = score(query, key);
        const float weight = probability(z.value, stats),
                    delta = dot(d_out, read_out(p_.out, column, head));
        add(d_key, weight * z.slope * (dot(d_out, value) - delta), query);
        add(d_value, weight, d_out);
      });
    }
    write(p_.d_key, p_.key_heads * p_.parts, part, p_.key_width, d_key);
    write(p_.d_value, p_.key_heads * p_.parts, part, p_.value_width, d_value);
  }

 private:
  static constexpr int kSize = kPackSize<T>;
  static_assert(kSize * kWarpSize == kMaxHeadSize);
  using Vector = Values<float, kSize>;

  struct Score {
    float value, slope;  // Z, and its derivative in the product of Q and K.
  };

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  template <class Visit>
  __device__ void for_visible(Visit visit) const {
    const RowWindow window = visibility_.window(at_);
    const Items<const int32_t>&own = visibility_.rows.ids, &others = visibility_.columns.ids;
    for (int first = window.begin(row_), end = window.end(row_); first < end; first += kWarpSize) {
      const int column = first + lane();
      unsigned visible =
          __ballot_sync(kFullMask, column < end && (!own || own[at_][row_] == others[at_][column]));
      for (; visible; visible &= visible - 1) visit(first + __ffs(visible) - 1);
    }
  }

  // An array that is absent is zeros.
  __device__ Vector read(const auto& array, int position, int heads, int head, int width) const {
    if (!array || lane() * kSize >= width) return {};
    return load<kSize>(array[at_] + (int64_t{position} * heads + head) * width + lane() * kSize)
        .values();
  }
  __device__ Vector read_query(const auto& x, int t, int head) const {
    return read(x, t, p_.heads, head, p_.key_width);
  }
  __device__ Vector read_out(const auto& x, int t, int head) const {
    return read(x, t, p_.heads, head, p_.value_width);
  }
  __device__ Vector read_key(const auto& x, int s, int head) const {
    return read(x, s, p_.key_heads, head, p_.key_width);
  }
  __device__ Vector read_value(const auto& x, int s, int head) const {
    return read(x, s, p_.key_heads, head, p_.value_width);
  }

  __device__ void write(Items<T> array, int heads, int head, int width, const Vector& x) const {
    if (lane() * kSize < width)
      store(array[at_] + (int64_t{row_} * heads + head) * width + lane() * kSize, x);
  }

  __device__ static void add(Vector& sum, float weight, const Vector& x) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum[i] += weight * x[i];
  }

  __device__ static float dot(const Vector& a, const Vector& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum = fmaf(a[i], b[i], sum);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kFullMask, sum, distance);
    return sum;
  }

  // The products are rounded, so that a row's largest score cancels its maximum exactly.
  __device__ Score score(const Vector& query, const Vector& key) const {
    const float product = __fmul_rn(p_.scale, dot(query, key));
    if (p_.softcap == 0) return {product, p_.scale};
    const float capped = tanhf(product / p_.softcap);
    return {__fmul_rn(p_.softcap, capped), p_.scale * (1 - capped * capped)};
  }

  __device__ static float probability(float z, ExactStats stats) {
    return z == -INFINITY ? 0 : expf(z - stats.row_max) / stats.row_sum;
  }

  const Attention<T>& p_;
  const Visibility& visibility_;
  const int64_t item_;
  const Position at_;
  const int row_;
};

template <class Config>
constexpr Block kRepairRowsBlock = {.threads = kRowsPerFlag * kWarpSize};

template <class Config>
JAXKERN_KERNEL repair_rows(const RepairRows<typename Config::T>& operands) {
  using T = typename Config::T;
  const auto& [p, visibility, pass, heads] = operands;
  const int rows = visibility.rows.count, head_flags = padded_length(rows) / kRowsPerFlag;
  const int64_t flags = p.batch.size() * heads * head_flags;
  // The lanes read 32 of the block's flags at once.
  for (int64_t first = blockIdx.x; first < flags; first += int64_t{gridDim.x} * kWarpSize) {
    const int64_t own = first + int64_t{gridDim.x} * (threadIdx.x % kWarpSize);
    unsigned flagged = __ballot_sync(
        kFullMask, own < flags && own % head_flags * kRowsPerFlag < rows && p.flags[own]);
    for (; flagged; flagged &= flagged - 1) {
      const int64_t flag = first + int64_t{gridDim.x} * (__ffs(flagged) - 1);
      const int row = flag % head_flags * kRowsPerFlag + threadIdx.x / kWarpSize,
                head = flag / head_flags % heads;
      if (row >= rows) continue;
      const RowRepair<T> repair(p, visibility, flag / head_flags / heads, row);
      rows_are_keys(pass) ? repair.of_key(head) : repair.of_query(pass, head);
    }
  }
}

}  // namespace jaxkern::attention
