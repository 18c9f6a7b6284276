// Attention for one query, as problem.h defines it. Memory bandwidth bounds it.
//
// A block takes one split of one key head, for all query heads of its group. Its warps take tiles
// of 16 keys in turn, each with its own online softmax, and load them from global memory straight
// into mma.sync fragments, 16 bytes a lane:
//
//   S = Q K^T     The lanes' columns are permuted, but in the same way in Q and K.
//   O^T = V^T P^T The accumulator of S is already the fragment of P^T. byte_perm transposes V.
//
// Hidden keys are never read. Shared memory holds each warp's result, for the block to merge.
#pragma once

#include "cuda/mma/tiles.cuh"
#include "cuda/template.cuh"
#include "ops/attention/decode/problem.h"

namespace jaxkern::attention {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
constexpr int kDecodeTile = 16;  // The keys that a warp takes at a time.

// The factor that moves a partial result to a larger maximum. One that saw nothing stays 0.
__device__ inline float rescale_factor(float row_max, float new_max) {
  return row_max == new_max ? 1 : exp2_approx(row_max - new_max);
}

// What a row's sum of values is multiplied by, with its head's sink.
template <class T>
__device__ float normalizer(const AttentionDecode<T>& p, Position at, int head, SplitStats stats) {
  if (stats.row_sum == 0) return 0;
  return 1 /
         (stats.row_sum + (p.sinks ? exp2_approx(p.sinks[at][head] * kLog2E - stats.row_max) : 0));
}

// Eight elements, or zeros.
template <bool kAligned, class T>
__device__ Values<uint32_t, 4> load_words(const T* from, bool exists) {
  if (!exists) return {};
  Values<uint32_t, 4> words;
  if constexpr (kAligned) {
    words = load_streaming(from);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = from[2 * i].bits | uint32_t{from[2 * i + 1].bits} << 16;
  }
  return words;
}

// The head has up to 64 * kColumnTiles columns.
template <class Config>
constexpr Block kDecodeAttentionBlock = {.threads = kDecodeThreads, .min_resident = 3};

template <class Config>
JAXKERN_KERNEL decode_attention(const AttentionDecode<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kColumnTiles = Config::kColumnTiles;
  constexpr bool kAligned = Config::kIsAligned;
  using Words = Values<uint32_t, 4>;
  constexpr int kWidth = 64 * kColumnTiles;
  __shared__ float warp_outs[kDecodeWarps][kMaxDecodeGroup][kWidth + 1];
  __shared__ SplitStats warp_stats[kDecodeWarps][kMaxDecodeGroup];

  // Neighbouring blocks read neighbouring heads of the same keys.
  const int key_head = blockIdx.x % p.key_heads, split = blockIdx.x / p.key_heads % p.splits;
  const int64_t item = blockIdx.x / p.key_heads / p.splits;
  const Position at = p.batch.locate(item);
  const auto visible = p.visible(at);
  const int begin = max(split * p.split_keys, visible.begin);
  const int end = min((split + 1) * p.split_keys, visible.end);
  if (begin >= end && p.splits > 1) return;

  const int warp = threadIdx.x / kWarpSize, row = threadIdx.x % kWarpSize / 4;
  const int quad_lane = threadIdx.x % 4, group_size = p.heads / p.key_heads;
  const int first_head = key_head * group_size;
  const int64_t stride = int64_t{p.key_heads} * p.width;
  const T *keys = p.key[at] + key_head * p.width, *values = p.value[at] + key_head * p.width;
  const auto is_visible = [&](int key) { return key < end; };

  Words query[2 * kColumnTiles];
#pragma unroll
  for (int i = 0; i < 2 * kColumnTiles; ++i) {
    const int column = 32 * i + 8 * quad_lane;
    query[i] = load_words<kAligned>(p.query[at] + (first_head + row) * p.width + column,
                                    row < group_size && column < p.width);
  }

  Values<float, 4> acc[kColumnTiles][4] = {};
  float row_max = -INFINITY, row_sum = 0;  // Of head `row`.
  for (int first = begin + warp * kDecodeTile; first < end; first += kDecodeWarps * kDecodeTile) {
    // The four keys whose scores and values this lane holds.
    const auto own_key = [&](int i) { return first + i / 2 * 8 + 2 * quad_lane + i % 2; };
    Words k[2][2 * kColumnTiles], v[4][kColumnTiles];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) {
        const int key = first + 8 * half + row, column = 32 * i + 8 * quad_lane;
        k[half][i] =
            load_words<kAligned>(keys + key * stride + column, is_visible(key) && column < p.width);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < kColumnTiles; ++i) {
        const int key = own_key(j), column = 64 * i + 8 * row;
        v[j][i] = load_words<kAligned>(values + key * stride + column,
                                       is_visible(key) && column < p.width);
      }
    }

    Values<float, 4> products[2] = {};
#pragma unroll
    for (int step = 0; step < 4 * kColumnTiles; ++step) {
      const int i = step / 2, word = step % 2 * 2;
      const Words left = {query[i][word], 0, query[i][word + 1], 0};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_sync<T>(products[half], left, k[half][i][word], k[half][i][word + 1]);
      }
    }
    Values<float, 4> scores;
    float new_max = row_max;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float score = products[j / 2][j % 2] * p.scale;
      if (p.softcap != 0) score = p.softcap * tanh_approx(__fdividef(score, p.softcap));
      scores[j] = is_visible(own_key(j)) ? score * kLog2E : -INFINITY;
      new_max = fmaxf(new_max, scores[j]);
    }
    new_max = quad_reduce(new_max, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = rescale_factor(row_max, new_max);
    row_max = new_max;
    row_sum *= rescale;
#pragma unroll
    for (float& score : scores.at) {
      score = exp2_approx(score - (row_max == -INFINITY ? 0 : row_max));
      row_sum += score;
    }
    const auto probs = Pack<T, 4>::from_values(scores);

    // A lane accumulates heads 2 * quad_lane and the next.
    const float rescales[2] = {__shfl_sync(kFullMask, rescale, 8 * quad_lane),
                               __shfl_sync(kFullMask, rescale, 8 * quad_lane + 4)};
#pragma unroll
    for (int i = 0; i < kColumnTiles; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Words left;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int pair = j / 2 * 2;
          left[j] = __byte_perm(v[pair][i][word], v[pair + 1][i][word], j % 2 ? 0x7632 : 0x5410);
          acc[i][word][j] *= rescales[j % 2];
        }
        mma_sync<T>(acc[i][word], left, probs.words[0], probs.words[1]);
      }
    }
  }

  row_sum = quad_reduce(row_sum, [](float a, float b) { return a + b; });
  if (quad_lane == 0) warp_stats[warp][row] = {row_max, row_sum};
#pragma unroll
  for (int i = 0; i < 16 * kColumnTiles; ++i) {
    const int column = i / 16 * 64 + 8 * row + i % 16 / 2;
    warp_outs[warp][2 * quad_lane + i % 2][column] = acc[i / 16][i / 4 % 4][i % 4];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < group_size * kWidth; i += kDecodeThreads) {
    const int head = i / kWidth, column = i % kWidth;
    if (column >= p.width) continue;
    SplitStats stats = {-INFINITY, 0};
    for (const auto& of_warp : warp_stats) {
      stats.row_max = fmaxf(stats.row_max, of_warp[head].row_max);
    }
    float out = 0;
#pragma unroll
    for (int w = 0; w < kDecodeWarps; ++w) {
      const float weight = rescale_factor(warp_stats[w][head].row_max, stats.row_max);
      stats.row_sum += weight * warp_stats[w][head].row_sum;
      out += weight * warp_outs[w][head][column];
    }
    if (p.splits == 1) {
      p.out[at][(first_head + head) * p.width + column] =
          narrow<T>(out * normalizer(p, at, first_head + head, stats));
    } else {
      const int64_t index = (item * p.heads + first_head + head) * p.splits + split;
      p.split_outs[index * p.width + column] = out;
      if (column == 0) p.split_stats[index] = stats;
    }
  }
}

constexpr int kMergeWidth = 4 * kWarpSize;
static_assert(kMaxDecodeHeadSize <= kMergeWidth);

// A block merges the splits of one head. Its warps take splits in turn, and a lane four columns.
template <class Config>
constexpr Block kMergeSplitsBlock = {.threads = kWarpSize * kWarpSize};

template <class Config>
JAXKERN_KERNEL merge_splits(const AttentionDecode<typename Config::T>& p) {
  using T = typename Config::T;
  __shared__ Pack<float, 4> warp_outs[kWarpSize][kWarpSize];
  __shared__ SplitStats warp_stats[kWarpSize];
  const Position at = p.batch.locate(blockIdx.x / p.heads);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const auto visible = p.visible(at);
  const int splits = (visible.end + p.split_keys - 1) / p.split_keys;

  SplitStats stats = {-INFINITY, 0};
  Pack<float, 4> out = {};
  const auto merge = [&](SplitStats other, Pack<float, 4> other_out) {
    const float new_max = fmaxf(stats.row_max, other.row_max);
    const float own_weight = rescale_factor(stats.row_max, new_max);
    const float weight = rescale_factor(other.row_max, new_max);
    stats = {new_max, own_weight * stats.row_sum + weight * other.row_sum};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out.words[i] = own_weight * out.words[i] + weight * other_out.words[i];
    }
  };
  const int column = min(4 * lane, p.width - 4);
#pragma unroll 4
  for (int split = visible.begin / p.split_keys + warp; split < splits; split += warps) {
    const int64_t index = int64_t{blockIdx.x} * p.splits + split;
    merge(p.split_stats[index], load<4>(p.split_outs + index * p.width + column));
  }
  warp_outs[warp][lane] = out;
  if (lane == 0) warp_stats[warp] = stats;
  __syncthreads();
  if (warp > 0 || 4 * lane >= p.width) return;
  for (int w = 1; w < warps; ++w) merge(warp_stats[w], warp_outs[w][lane]);
  T* const to = p.out[at] + blockIdx.x % p.heads * p.width + column;
  const float factor = normalizer(p, at, blockIdx.x % p.heads, stats);
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = narrow<T>(out.words[i] * factor);
}

}  // namespace jaxkern::attention
