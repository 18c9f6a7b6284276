// A block takes a tile of one head's queries, and walks the tiles of keys that they can see with a
// running softmax.
//
// Keys and values take turns: one loads while the other is multiplied. On Hopper the exponentials
// run beside the products of dS, and P * dS beside P dV.
#pragma once

#include <limits>

#include "attention/problem.h"
#include "support/warpgroup.cuh"

namespace jaxkern {

// Queries, and keys, in a tile. Only Hopper has the shared memory for the larger.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kAttentionTile = 128;
#else
constexpr int kAttentionTile = 64;
#endif
constexpr int kThreadsPerQuery = kWarpgroup / kWarpgroupRows;
constexpr int kAttentionThreads = kThreadsPerQuery * kAttentionTile;
constexpr int kAttentionMatrices = 6;
// Their keys fit in L2 together. Within them, the tiles that see the most keys start first.
constexpr int kHeadsTogether = 8;

// Unless kAligned, arrays may start at any element, and move one element at a time.
template <class T, int kPanels, bool kAligned = true>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    attention_tangent_kernel(const __grid_constant__ AttentionTangent<T> p) {
  constexpr int kTile = kAttentionTile;
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  using Matrix = Panel<T, kTile>[kPanels];
  using Scores = Product<kTile>;
  struct Matrices {
    Matrix query, d_query, key, d_key, value, d_value;
  };
  static_assert(sizeof(Matrices) == kAttentionMatrices * sizeof(Matrix));
  extern __shared__ __align__(1024) char panel_memory[];
  Matrices& tiles = *reinterpret_cast<Matrices*>(panel_memory);

  const unsigned query_tiles = (p.queries + kTile - 1) / kTile, all_heads = gridDim.x / query_tiles;
  const unsigned first_head = blockIdx.x / query_tiles / kHeadsTogether * kHeadsTogether;
  const unsigned together = min(all_heads - first_head, unsigned{kHeadsTogether});
  const unsigned place = blockIdx.x - first_head * query_tiles,
                 any_head = first_head + place % together;
  const int first_query = (query_tiles - 1 - place / together) * kTile, head = any_head % p.heads;
  const Position at = p.batch.locate(any_head / p.heads);

  const int queries = p.query_length ? max(min(*p.query_length[at], p.queries), 0) : p.queries;
  const int keys = p.key_length ? max(min(*p.key_length[at], p.keys), 0) : p.keys;
  const auto first_seen = [&](int query) { return max(query - p.left, 0); };
  const auto end_seen = [&](int query) { return query + min(p.right + 1, keys - query); };
  const int begin = first_seen(first_query) / kTile * kTile;
  const int end = first_query < queries ? end_seen(min(first_query + kTile, queries) - 1) : 0;

  // A tangent that is absent reads as zeros.
  const auto request = [&](Matrix& to, const Items<const T>& from, int heads, int own, int first,
                           int count) {
    const int64_t stride = int64_t{heads} * p.width;
    const T* const rows = (from ? from[at] : p.query.data) + first * stride + own * p.width;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int present = from ? count - first : 0, columns = p.width - 64 * i;
      kAligned ? to[i].template request<kAttentionThreads>(rows + 64 * i, stride, present, columns)
               : to[i].template fill<kAttentionThreads>(rows + 64 * i, stride, present, columns);
    }
  };
  const int key_head = head / (p.heads / p.key_heads);
  const auto request_keys = [&](int first) {
    request(tiles.key, p.key, p.key_heads, key_head, first, keys);
    request(tiles.d_key, p.d_key, p.key_heads, key_head, first, keys);
  };
  const auto await_tiles = [] {
    await_copies();
    publish_panels();
    __syncthreads();
  };
  const auto add = [](float a, float b) { return a + b; };

  // dS is taken less its mean over a row's first tile. That changes nothing exact, but P * dS is
  // rounded, and an offset that all keys share would only cancel afterwards.
  Product<64 * kPanels> total = {};
  float peak[2] = {kMasked, kMasked}, mass[2] = {}, moved[2] = {}, offset[2] = {};
  if (begin < end) {
    request(tiles.query, p.query, p.heads, head, first_query, queries);
    request(tiles.d_query, p.d_query, p.heads, head, first_query, queries);
    request_keys(begin);
  }
  for (int first = begin; first < end; first += kTile) {
    Scores scores, d_scores;
    await_tiles();
    start_products([&] {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        multiply_transposed(scores, tiles.query[i], tiles.key[i], i);
    });
    start_products([&] {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        multiply_transposed(d_scores, tiles.d_query[i], tiles.key[i], i);
        multiply_transposed(d_scores, tiles.query[i], tiles.d_key[i], true);
      }
    });
    request(tiles.value, p.value, p.key_heads, key_head, first, keys);
    request(tiles.d_value, p.d_value, p.key_heads, key_head, first, keys);
    await_products<1>(scores);

    Factor<T, kTile> weights, d_weights;
    bool is_first[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + Scores::row(half);
      if (first < first_seen(query) || first + kTile > end_seen(query)) {
        const int low = first_seen(query) - first - Scores::first_column();
        const int high = end_seen(query) - first - Scores::first_column();
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i) {
          if (Scores::offset(i) < low || Scores::offset(i) >= high) scores.at(half, i) = kMasked;
        }
      }
      float highest = kMasked;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) highest = fmaxf(highest, scores.at(half, i));
      const float sharpness = p.scale * kLog2E, previous = peak[half];
      highest = reduce_row(highest, [](float a, float b) { return fmaxf(a, b); });
      peak[half] = fmaxf(previous, highest * sharpness);
      is_first[half] = previous == kMasked;
      const float shift = peak[half] == kMasked ? 0 : peak[half],
                  fading = power_of_two(previous - shift);
      float added = 0;
#pragma unroll
      for (int i = 0; i < Scores::kCount; i += 2) {
        const Values<float, 2> pair = {
            power_of_two(fmaf(scores.at(half, i), sharpness, -shift)),
            power_of_two(fmaf(scores.at(half, i + 1), sharpness, -shift))};
        added += pair[0] + pair[1];
        weights.pair(half, i) = Pack<T, 2>::rounding(pair).words[0];
      }
      mass[half] = mass[half] * fading + added, moved[half] *= fading;
#pragma unroll
      for (int i = 0; i < total.kCount; ++i) total.at(half, i) *= fading;
    }

    // Waiting only in the branch and after it keeps ptxas from waiting before the exponentials.
    hold(weights, total);
    const auto weights_at = [&](int half, int i) {
      return Pack<T, 2>{weights.pair(half, i)}.values();
    };
    if (__any_sync(kAllLanes, is_first[0] || is_first[1])) {
      await_products<0>(d_scores);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i)
          sum += weights_at(half, i / 2 * 2)[i % 2] * d_scores.at(half, i);
        const float mean =
            __fdividef(reduce_row(sum, add), fmaxf(reduce_row(mass[half], add), 0.5f));
        if (is_first[half]) offset[half] = mean * p.scale;
      }
    }
    await_products<0>(d_scores);
    await_tiles();
    start_products([&] { multiply(total, weights, tiles.d_value); }, total, weights);
    if (first + kTile < end) request_keys(first + kTile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Scores::kCount; i += 2) {
        auto pair = weights_at(half, i);
        pair[0] *= fmaf(d_scores.at(half, i), p.scale, -offset[half]);
        pair[1] *= fmaf(d_scores.at(half, i + 1), p.scale, -offset[half]);
        moved[half] += pair[0] + pair[1];
        d_weights.pair(half, i) = Pack<T, 2>::rounding(pair).words[0];
      }
    }
    start_products([&] { multiply(total, d_weights, tiles.value); }, d_weights);
    await_products<0>(total, weights, d_weights);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_row(mass[half], add), slope = reduce_row(moved[half], add);
    const int query = first_query + Scores::row(half);
    if (query >= p.queries) continue;
    const bool sees_keys = query < queries && sum != 0;
    const float inverse = __fdividef(1, sum);
    const int64_t row = (int64_t{query} * p.heads + head) * p.width + Scores::first_column();
    Pack<T, 2> outs[total.kCount / 2];
#pragma unroll
    for (int i = 0; i < total.kCount; i += 2) {
      if (Scores::offset(i) >= p.width) continue;
      const T* const from = p.out[at] + row + Scores::offset(i);
      outs[i / 2] =
          kAligned ? load<2>(from) : Pack<T, 2>{from[0].bits | uint32_t{from[1].bits} << 16};
    }
#pragma unroll
    for (int i = 0; i < total.kCount; i += 2) {
      if (Scores::offset(i) >= p.width) continue;
      auto pair = outs[i / 2].values();
      for (int j = 0; j < 2; ++j)
        pair[j] = sees_keys ? (total.at(half, i + j) - slope * pair[j]) * inverse : 0;
      T* const to = p.d_out[at] + row + Scores::offset(i);
      kAligned ? store(to, pair) : void((to[0] = narrow<T>(pair[0]), to[1] = narrow<T>(pair[1])));
    }
  }
}

}  // namespace jaxkern
