// The tangent of attention, as problem.h defines it, with FlashAttention's tiling.
//
// A block takes a tile of one head's queries, and each warpgroup 64 of them. It loops over the
// tiles of keys that they can see, with an online softmax. All warps both load and multiply: values
// load while the keys are multiplied, and the next keys load while the values are. On Hopper the
// exponentials overlap the GEMMs of dS, and P * dS overlaps P dV.
//
// Shared memory: one tile each of Q, dQ, K, dK, V and dV.
#pragma once

#include <limits>

#include "cuda/mma/gemm.cuh"
#include "ops/attention/tangent/problem.h"

namespace jaxkern {

// Queries, and keys, in a tile. Only Hopper has the shared memory for the larger.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kAttentionTile = 128;
#else
constexpr int kAttentionTile = 64;
#endif
constexpr int kThreadsPerQuery = kWarpgroupSize / kWarpgroupRows;
constexpr int kAttentionThreads = kThreadsPerQuery * kAttentionTile;
constexpr int kAttentionMatrices = 6;
// The keys of this many heads fit in L2. Among them, the tiles that see the most keys start first.
constexpr int kHeadsPerWave = 8;

// Unless kAligned, arrays may start at any element, and move one element at a time.
template <class T, int kColumnTiles, bool kAligned = true>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    attention_tangent_kernel(const __grid_constant__ AttentionTangent<T> p) {
  constexpr int kTile = kAttentionTile;
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  using Matrix = SmemTile<T, kTile>[kColumnTiles];
  using Scores = Accumulator<kTile>;
  struct Matrices {
    Matrix query, d_query, key, d_key, value, d_value;
  };
  static_assert(sizeof(Matrices) == kAttentionMatrices * sizeof(Matrix));
  extern __shared__ __align__(1024) char tile_memory[];
  Matrices& tiles = *reinterpret_cast<Matrices*>(tile_memory);

  const unsigned query_tiles = (p.queries + kTile - 1) / kTile, all_heads = gridDim.x / query_tiles;
  const unsigned first_head = blockIdx.x / query_tiles / kHeadsPerWave * kHeadsPerWave;
  const unsigned wave_heads = min(all_heads - first_head, unsigned{kHeadsPerWave});
  const unsigned index_in_wave = blockIdx.x - first_head * query_tiles;
  const unsigned global_head = first_head + index_in_wave % wave_heads;
  const int first_query = (query_tiles - 1 - index_in_wave / wave_heads) * kTile,
            head = global_head % p.heads;
  const Position at = p.batch.locate(global_head / p.heads);

  const int queries = p.query_length ? max(min(*p.query_length[at], p.queries), 0) : p.queries;
  const int keys = p.key_length ? max(min(*p.key_length[at], p.keys), 0) : p.keys;
  const auto first_visible = [&](int query) { return max(query - p.left, 0); };
  const auto end_visible = [&](int query) { return query + min(p.right + 1, keys - query); };
  const int begin = first_visible(first_query) / kTile * kTile;
  const int end = first_query < queries ? end_visible(min(first_query + kTile, queries) - 1) : 0;

  // A tangent that is absent reads as zeros.
  const auto load_matrix = [&](Matrix& to, const Items<const T>& from, int heads, int head_index,
                               int first, int count) {
    const int64_t stride = int64_t{heads} * p.width;
    const T* const rows = (from ? from[at] : p.query.data) + first * stride + head_index * p.width;
#pragma unroll
    for (int i = 0; i < kColumnTiles; ++i) {
      const int valid_rows = from ? count - first : 0, columns = p.width - 64 * i;
      if constexpr (kAligned) {
        to[i].template load_async<kAttentionThreads>(rows + 64 * i, stride, valid_rows, columns);
      } else {
        to[i].template load_unaligned<kAttentionThreads>(rows + 64 * i, stride, valid_rows,
                                                         columns);
      }
    }
  };
  const int key_head = head / (p.heads / p.key_heads);
  const auto load_keys = [&](int first) {
    load_matrix(tiles.key, p.key, p.key_heads, key_head, first, keys);
    load_matrix(tiles.d_key, p.d_key, p.key_heads, key_head, first, keys);
  };
  const auto wait_for_tiles = [] {
    cp_async_wait_all();
    fence_async_proxy();
    __syncthreads();
  };
  const auto add = [](float a, float b) { return a + b; };

  // The mean of dS over a row's first tile is subtracted from dS. The exact result is the same, but
  // P * dS is rounded to 16 bits, and an offset common to all keys would cancel only after that.
  Accumulator<64 * kColumnTiles> acc = {};
  float row_max[2] = {kMasked, kMasked}, row_sum[2] = {}, d_row_sum[2] = {}, offset[2] = {};
  if (begin < end) {
    load_matrix(tiles.query, p.query, p.heads, head, first_query, queries);
    load_matrix(tiles.d_query, p.d_query, p.heads, head, first_query, queries);
    load_keys(begin);
  }
  for (int first = begin; first < end; first += kTile) {
    Scores scores, d_scores;
    wait_for_tiles();
    gemm_commit([&] {
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i) gemm_nt(scores, tiles.query[i], tiles.key[i], i);
    });
    gemm_commit([&] {
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i) {
        gemm_nt(d_scores, tiles.d_query[i], tiles.key[i], i);
        gemm_nt(d_scores, tiles.query[i], tiles.d_key[i], true);
      }
    });
    load_matrix(tiles.value, p.value, p.key_heads, key_head, first, keys);
    load_matrix(tiles.d_value, p.d_value, p.key_heads, key_head, first, keys);
    gemm_wait<1>(scores);

    FragmentA<T, kTile> probs, d_probs;
    bool is_first[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + Scores::row(half);
      if (first < first_visible(query) || first + kTile > end_visible(query)) {
        const int low = first_visible(query) - first - Scores::first_column();
        const int high = end_visible(query) - first - Scores::first_column();
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i) {
          if (Scores::offset(i) < low || Scores::offset(i) >= high) scores.at(half, i) = kMasked;
        }
      }
      float tile_max = kMasked;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) tile_max = fmaxf(tile_max, scores.at(half, i));
      const float scale_log2 = p.scale * kLog2E, previous = row_max[half];
      tile_max = quad_reduce(tile_max, [](float a, float b) { return fmaxf(a, b); });
      row_max[half] = fmaxf(previous, tile_max * scale_log2);
      is_first[half] = previous == kMasked;
      const float shift = row_max[half] == kMasked ? 0 : row_max[half];
      const float rescale = exp2_approx(previous - shift);
      float tile_sum = 0;
#pragma unroll
      for (int i = 0; i < Scores::kCount; i += 2) {
        const Values<float, 2> pair = {
            exp2_approx(fmaf(scores.at(half, i), scale_log2, -shift)),
            exp2_approx(fmaf(scores.at(half, i + 1), scale_log2, -shift))};
        tile_sum += pair[0] + pair[1];
        probs.pair(half, i) = Pack<T, 2>::from_values(pair).words[0];
      }
      row_sum[half] = row_sum[half] * rescale + tile_sum;
      d_row_sum[half] *= rescale;
#pragma unroll
      for (int i = 0; i < acc.kCount; ++i) acc.at(half, i) *= rescale;
    }

    // Waiting only in the branch and after it keeps ptxas from waiting before the exponentials.
    fence_operands(probs, acc);
    const auto probs_at = [&](int half, int i) { return Pack<T, 2>{probs.pair(half, i)}.values(); };
    if (__any_sync(kFullMask, is_first[0] || is_first[1])) {
      gemm_wait<0>(d_scores);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i) {
          sum += probs_at(half, i / 2 * 2)[i % 2] * d_scores.at(half, i);
        }
        const float mean =
            __fdividef(quad_reduce(sum, add), fmaxf(quad_reduce(row_sum[half], add), 0.5f));
        if (is_first[half]) offset[half] = mean * p.scale;
      }
    }
    gemm_wait<0>(d_scores);
    wait_for_tiles();
    gemm_commit([&] { gemm_nn(acc, probs, tiles.d_value); }, acc, probs);
    if (first + kTile < end) load_keys(first + kTile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Scores::kCount; i += 2) {
        auto pair = probs_at(half, i);
        pair[0] *= fmaf(d_scores.at(half, i), p.scale, -offset[half]);
        pair[1] *= fmaf(d_scores.at(half, i + 1), p.scale, -offset[half]);
        d_row_sum[half] += pair[0] + pair[1];
        d_probs.pair(half, i) = Pack<T, 2>::from_values(pair).words[0];
      }
    }
    gemm_commit([&] { gemm_nn(acc, d_probs, tiles.value); }, d_probs);
    gemm_wait<0>(acc, probs, d_probs);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = quad_reduce(row_sum[half], add), d_sum = quad_reduce(d_row_sum[half], add);
    const int query = first_query + Scores::row(half);
    if (query >= p.queries) continue;
    const bool has_keys = query < queries && sum != 0;
    const float inverse = __fdividef(1, sum);
    const int64_t row = (int64_t{query} * p.heads + head) * p.width + Scores::first_column();
    Pack<T, 2> outs[acc.kCount / 2];
#pragma unroll
    for (int i = 0; i < acc.kCount; i += 2) {
      if (Scores::offset(i) >= p.width) continue;
      const T* const from = p.out[at] + row + Scores::offset(i);
      outs[i / 2] =
          kAligned ? load<2>(from) : Pack<T, 2>{from[0].bits | uint32_t{from[1].bits} << 16};
    }
#pragma unroll
    for (int i = 0; i < acc.kCount; i += 2) {
      if (Scores::offset(i) >= p.width) continue;
      auto pair = outs[i / 2].values();
      for (int j = 0; j < 2; ++j) {
        pair[j] = has_keys ? (acc.at(half, i + j) - d_sum * pair[j]) * inverse : 0;
      }
      T* const to = p.d_out[at] + row + Scores::offset(i);
      if constexpr (kAligned) {
        store(to, pair);
      } else {
        to[0] = narrow<T>(pair[0]);
        to[1] = narrow<T>(pair[1]);
      }
    }
  }
}

}  // namespace jaxkern
