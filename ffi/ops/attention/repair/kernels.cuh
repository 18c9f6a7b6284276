// Computes the flagged rows of a pass again. It is slow, and nearly always has nothing to do.
//
// A block takes the 16 rows of a flag, with a warp for each. The lanes share each vector, in packs.
#pragma once

#include "ops/attention/pairs.cuh"
#include "ops/attention/repair/problem.h"
#include "ops/attention/softmax.cuh"

namespace jaxkern::attention {

template <class Config>
class RowRepair {
 public:
  __device__ RowRepair(const AttentionOf<Config>& p, const Visibility& visibility, int item,
                       int row)
      : p_(p), visibility_(visibility), item_(item), at_(p.batch.locate(item)), row_(row) {}

  __device__ void of_value(int head) const {
    const Query query = query_of(head, row_);
    const Logsumexp total = exact_logsumexp(query);
    Vector out = {};
    for_terms(query, total, [&](const Term& term) {
      add(out, term.weight * term.dropout * query.scales.out, term.value);
    });
    write(p_.out, p_.heads, head, p_.value_width, out);
    if (p_.out_low) {
      for (float& x : out.at) x -= widen(narrow<typename Config::T>(x));
      write(p_.out_low, p_.heads, head, p_.value_width, out);
    }
    if (lane() == 0) store_logsumexp(p_, at_, head, row_, total);
  }

  __device__ void of_tangent(int head) const {
    const Query query = query_of(head, row_);
    const HeadScales& scales = query.scales;
    const Logsumexp total = exact_logsumexp(query);
    const Vector d_query = read(p_.tangents.query, row_, p_.heads, head, p_.key_width);
    const float factor = scales.out * scales.weights;
    Vector d_out = {};
    float d_total = 0;
    for_terms(query, total, [&](const Term& term) {
      const int key = term.pair.key, key_head = head / p_.group_size();
      const Vector d_key = read(p_.tangents.key, key, p_.key_heads, key_head, p_.key_width);
      const float d_x = scales.d_products * (dot(d_query, term.key) + dot(query.vector, d_key)) +
                        scales.d_scale * term.product;
      const float d_bias = bias_at<Config>(p_.tangents.bias, term.pair);
      const float direct = ItemScores<Config>(p_, item_).direct_tangent(term.z, d_bias);
      const float d_z = term.z.slope * d_x + direct / scales.weights;
      const float weight = term.weight * term.dropout * factor;
      add(d_out, weight * d_z, term.value);
      add(d_out, weight, read(p_.tangents.value, key, p_.key_heads, key_head, p_.value_width));
      d_total += term.weight * d_z;
    });
    d_total *= scales.weights;
    if (p_.tangents.sinks && total.high != -INFINITY) {
      d_total += weighted(probability(p_.sinks[at_][head], total), p_.tangents.sinks[at_][head]);
    }
    add(d_out, -d_total, read(p_.out, row_, p_.heads, head, p_.value_width));
    write(p_.tangents.out, p_.heads, head, p_.value_width, d_out);
    if (lane() == 0 && p_.d_logsumexp) p_.d_logsumexp[at_][p_.query_index(head, row_)] = d_total;
  }

  __device__ void of_query_gradient(int head) const {
    const Query query = query_of(head, row_);
    const Logsumexp total = exact_logsumexp(query);
    const Cotangent cotangent = cotangent_of(query);
    Vector d_query = {};
    for_terms(query, total, [&](const Term& term) {
      add(d_query, d_product(term, cotangent) * query.scales.d_query, term.key);
    });
    write(p_.d_query, p_.heads, head, p_.key_width, d_query);
    if (lane() == 0) saved_logsumexp(query) = total;
  }

  // `part` counts through the key heads and their parts.
  __device__ void of_key_gradients(int part) const {
    const int count = p_.group_size() / p_.parts;
    Vector d_key = {}, d_value = {};
    for (int head = part * count; head < (part + 1) * count; ++head) {
      for_visible(head, [&](Pair pair) {
        const Query query = query_of(head, pair.query);
        Logsumexp total = load_logsumexp(p_, at_, head, pair.query);
        if (!p_.logsumexp_low && total.high != INFINITY && is_extreme(total.high)) {
          total = saved_logsumexp(query);
        }
        const Term term = term_of(query, pair, total);
        if (term.z.value == -INFINITY) return;
        const Cotangent cotangent = cotangent_of(query);
        add(d_key, d_product(term, cotangent) * query.scales.d_key, query.vector);
        add(d_value, term.weight * term.dropout * query.scales.d_value, cotangent.d_out);
      });
    }
    write(p_.d_key, p_.key_heads * p_.parts, part, p_.key_width, d_key);
    write(p_.d_value, p_.key_heads * p_.parts, part, p_.value_width, d_value);
  }

 private:
  static constexpr int kPack = kPackSize<typename Config::T>, kSize = kPack * Config::kSlices;
  static_assert(kPack * kWarpSize == kMaxSliceWidth);
  using Vector = Values<float, kSize>;

  struct Query {
    int head, position;
    Vector vector;
    HeadScales scales;
  };

  struct Cotangent {
    Vector d_out;
    float delta;
  };

  // What one key is to a query. Its weight is the probability, before dropout's factor.
  struct Term {
    Pair pair;
    Vector key, value;
    float product;
    Score<Config> z;
    float weight, dropout;
  };

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ Query query_of(int head, int position) const {
    return {head, position, read(p_.query, position, p_.heads, head, p_.key_width),
            scales_of<Config>(p_, item_, head / p_.group_size())};
  }

  __device__ Cotangent cotangent_of(const Query& query) const {
    const auto row = [&](const auto& array) {
      return read(array, query.position, p_.heads, query.head, p_.value_width);
    };
    const Vector d_out = row(p_.d_out);
    float delta = (dot(d_out, row(p_.out)) + dot(d_out, row(p_.out_low))) / query.scales.out;
    if (p_.d_logsumexp) {
      delta -=
          p_.d_logsumexp[at_][p_.query_index(query.head, query.position)] / query.scales.weights;
    }
    return {d_out, delta};
  }

  // It is out of line so that every loop gets the same bits for a score. A row's largest score
  // must cancel its maximum exactly.
  __device__ __noinline__ Term term_of(const Query& query, Pair pair, Logsumexp total) const {
    const int key_head = pair.head / p_.group_size();
    Term term = {pair, read(p_.key, pair.key, p_.key_heads, key_head, p_.key_width),
                 read(p_.value, pair.key, p_.key_heads, key_head, p_.value_width)};
    term.product = dot(query.vector, term.key);
    term.z = ItemScores<Config>(p_, item_).of(pair, __fmul_rn(query.scales.scores, term.product),
                                              bias_at<Config>(p_.bias, pair));
    term.weight = probability(term.z.value, total);
    const bool is_kept = !p_.dropout.query_words ||
                         p_.dropout.keeps(dropout_words(p_, false, item_, pair.head)[pair.query],
                                          dropout_words(p_, true, item_, pair.head)[pair.key]);
    term.dropout = is_kept ? p_.dropout.factor : 0;
    return term;
  }

  __device__ static float d_product(const Term& term, const Cotangent& cotangent) {
    return term.weight * term.z.slope *
           (term.dropout * dot(cotangent.d_out, term.value) - cotangent.delta);
  }

  __device__ Logsumexp exact_logsumexp(const Query& query) const {
    auto softmax = OnlineSoftmax<false>::empty();
    for_terms(query, {}, [&](const Term& term) { softmax.merge({term.z.value, 1}); });
    return softmax.finish(sink_of(p_, at_, query.head)).logsumexp;
  }

  __device__ Logsumexp& saved_logsumexp(const Query& query) const {
    return p_.exact_logsumexp[int64_t{item_} * p_.heads * p_.queries() +
                              p_.query_index(query.head, query.position)];
  }

  // A score of -inf hides its key too.
  template <class Visit>
  __device__ void for_terms(const Query& query, Logsumexp total, Visit visit) const {
    for_visible(query.head, [&](Pair pair) {
      const Term term = term_of(query, pair, total);
      if (term.z.value != -INFINITY) visit(term);
    });
  }

  template <class Visit>
  __device__ void for_visible(int head, Visit visit) const {
    const RowWindow own = visibility_.window(at_);
    const auto is_visible = visibility_rule<Config>(p_, item_);
    const auto pair = [&](int column) {
      return visibility_.is_transposed ? Pair{item_, head, column, row_}
                                       : Pair{item_, head, row_, column};
    };
    for (int first = own.begin(row_), end = own.end(row_); first < end; first += kWarpSize) {
      const int column = first + lane();
      unsigned visible = __ballot_sync(kFullMask, column < end && is_visible(pair(column)));
      for (; visible; visible &= visible - 1) visit(pair(first + __ffs(visible) - 1));
    }
  }

  // An array that is absent is zeros. The decoding kernel's operands may have any alignment.
  __device__ Vector read(const auto& array, int position, int heads, int head, int width) const {
    Vector x = {};
    if (!array) return x;
    const auto* const row = array[at_] + (int64_t{position} * heads + head) * width;
    for_elements(width, [&](int i, int column) { x[i] = widen(row[column]); });
    return x;
  }

  template <class T>
  __device__ void write(Items<T> array, int heads, int head, int width, const Vector& x) const {
    T* const row = array[at_] + (int64_t{row_} * heads + head) * width;
    for_elements(width, [&](int i, int column) { row[column] = narrow<T>(x[i]); });
  }

  template <class Visit>
  __device__ static void for_elements(int width, Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int first = (i / kPack * kWarpSize + lane()) * kPack;
      if (first < width) visit(i, first + i % kPack);
    }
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
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      sum += __shfl_xor_sync(kFullMask, sum, distance);
    }
    return sum;
  }

  const AttentionOf<Config>& p_;
  const Visibility& visibility_;
  const int item_;
  const Position at_;
  const int row_;
};

template <class Config>
constexpr Block kRepairRowsBlock = {.threads = kRowsPerFlag * kWarpSize};

// Config::kPass is the first of the handler's passes.
template <class Config>
JAXKERN_KERNEL repair_rows(
    const RepairRows<typename Config::T, typename Config::Result>& operands) {
  const auto& [p, visibility, pass, heads] = operands;
  const int rows = visibility.rows.count, head_flags = operands.flags_per_head();
  constexpr int kBothHalves = 1 | 1 << kRowsPerFlag;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t flags = p.batch.size() * heads * head_flags;
  // The lanes read 32 of the block's flags at once.
  for (int64_t first = blockIdx.x; first < flags; first += int64_t{gridDim.x} * kWarpSize) {
    const int64_t own = first + int64_t{gridDim.x} * (threadIdx.x % kWarpSize);
    unsigned flagged =
        __ballot_sync(kFullMask, own < flags && own % head_flags * kRowsPerFlag + warp < rows &&
                                     p.flags[own] >> warp & kBothHalves);
    for (; flagged; flagged &= flagged - 1) {
      const int64_t flag = first + int64_t{gridDim.x} * (__ffs(flagged) - 1);
      const int row = flag % head_flags * kRowsPerFlag + warp, head = flag / head_flags % heads;
      const RowRepair<Config> repair(p, visibility, flag / head_flags / heads, row);
      if constexpr (Config::kPass == Pass::kValue) {
        repair.of_value(head);
      } else if constexpr (Config::kPass == Pass::kTangent) {
        repair.of_tangent(head);
      } else {
        rows_are_keys(pass) ? repair.of_key_gradients(head) : repair.of_query_gradient(head);
      }
    }
  }
}

}  // namespace jaxkern::attention
