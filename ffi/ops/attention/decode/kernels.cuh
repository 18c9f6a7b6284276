// Attention for a few queries, as problem.h defines it. Memory bandwidth bounds it.
//
// A block takes one split of one key head, for eight rows. Its warps take tiles of 16 keys in turn,
// each with its own online softmax, and load them from global memory straight into mma.sync
// fragments, 16 bytes a lane:
//
//   S = Q K^T     The lanes' columns are permuted, but in the same way in Q and K.
//   O^T = V^T P^T The accumulator of S is already the fragment of P^T. byte_perm transposes V.
//
// A key that no row sees is never read. Shared memory holds which rows see each key, and then each
// warp's result, for the block to merge.
#pragma once

#include "cuda/dependent_launch.cuh"
#include "cuda/mma/tiles.cuh"
#include "ops/attention/decode/problem.h"
#include "ops/attention/pairs.cuh"
#include "ops/attention/softmax.cuh"

namespace jaxkern::attention {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
constexpr int kDecodeTile = 16;  // The keys that a warp takes at a time.

using DecodeSoftmax = OnlineSoftmax<false>;

// A lane holds its part of 16 keys and values, which leaves wide heads no registers to spare.
template <class Config>
constexpr Block kDecodeAttentionBlock = {
    .threads = kDecodeThreads,
    .min_resident = Config::kKeyTiles + Config::kValueTiles <= 4 ? 3 : 2};

// Without Config::kIsMasked, all rows see all of the window. Without kRowsDiffer, they see the
// same.
template <class Config>
JAXKERN_KERNEL decode_attention(const AttentionDecode<typename Config::T>& p) {
  using T = typename Config::T;
  using Words = Values<uint32_t, 4>;
  constexpr int kKeyTiles = Config::kKeyTiles, kValueTiles = Config::kValueTiles;
  constexpr int kWidth = kTileSize * kValueTiles;
  constexpr bool kAligned = Config::kIsAligned;
  __shared__ float warp_outs[kDecodeWarps][kDecodeRows][kWidth + 1];
  __shared__ DecodeSoftmax warp_stats[kDecodeWarps][kDecodeRows];
  __shared__ unsigned char rows_that_see[Config::kIsMasked ? kMaxSplitKeys : 1];

  if (p.splits > 1) let_next_kernel_start();
  // Neighbouring blocks read the same keys, or neighbouring heads of them.
  const unsigned row_blocks = p.row_blocks(), heads = blockIdx.x / row_blocks;
  const int key_head = heads % p.key_heads, split = heads / p.key_heads % p.splits;
  const int item = heads / p.key_heads / p.splits;
  const Position at = p.batch.locate(item);
  const KeyRange range = p.keys_in(p.visibility.window(at));
  // The split's keys are counted from 0. In stripes, some between `begin` and `end` may be hidden.
  constexpr bool kIsStriped = Config::kIsStriped;
  const int origin = split * p.split_stride(kIsStriped);
  const auto key_of = [&](unsigned index) -> int {
    return origin + (kIsStriped ? index / kStripeKeys * p.splits * kStripeKeys + index % kStripeKeys
                                : index);
  };
  const int begin = kIsStriped ? 0 : max(range.begin - origin, 0);
  const int end = min(p.split_keys, range.end - origin);
  if (begin >= end && p.splits > 1) return;

  const int group_size = p.group_size(), first_row = blockIdx.x % row_blocks * kDecodeRows;
  const int rows = min(p.queries() * group_size - first_row, kDecodeRows);
  // Spare rows repeat the last one.
  const auto pair_of = [&](int row, int key) {
    const int index = first_row + min(row, rows - 1);
    return Pair{item, key_head * group_size + index % group_size, index / group_size, key};
  };
  if constexpr (Config::kIsMasked) {
    const auto is_visible = visibility_rule<Config>(p, item);
#pragma unroll 4
    for (int i = begin + threadIdx.x; i < end; i += kDecodeThreads) {
      unsigned bits = 0;
      for (int row = 0; row < (Config::kRowsDiffer ? rows : 1); ++row) {
        bits |= is_visible(pair_of(row, min(key_of(i), range.end - 1))) << row;
      }
      if (key_of(i) < range.begin || key_of(i) >= range.end) bits = 0;
      rows_that_see[i] = Config::kRowsDiffer ? bits : -bits;
    }
    __syncthreads();
  }
  const auto seen_by = [&](int index) -> unsigned {
    return index >= end ? 0 : Config::kIsMasked ? rows_that_see[index] : ~0u;
  };

  const int warp = threadIdx.x / kWarpSize, row = threadIdx.x % kWarpSize / 4;
  const int quad_lane = threadIdx.x % 4;
  const int64_t key_stride = int64_t{p.key_heads} * p.key_width;
  const int64_t value_stride = int64_t{p.key_heads} * p.value_width;
  const T* const keys = p.key[at] + key_head * p.key_width;
  const T* const values = p.value[at] + key_head * p.value_width;
  const float scale = scales_of<Config>(p, item, key_head).scores;
  const ItemScores<Config> item_scores(p, item);
  Pair pair = pair_of(row, 0);

  Words query[2 * kKeyTiles];
#pragma unroll
  for (int i = 0; i < 2 * kKeyTiles; ++i) {
    const int column = 32 * i + 8 * quad_lane;
    query[i] = load_words<kAligned>(
        p.query[at] + (int64_t{pair.query} * p.heads + pair.head) * p.key_width + column,
        column < p.key_width);
  }

  Values<float, 4> acc[kValueTiles][4] = {};
  auto softmax = DecodeSoftmax::empty();  // Of `row`. The sum is of this lane's keys.
  for (int first = begin + warp * kDecodeTile; first < end; first += kDecodeWarps * kDecodeTile) {
    if (Config::kIsMasked && !__any_sync(kFullMask, seen_by(first + threadIdx.x % kDecodeTile))) {
      continue;
    }
    const int shift = key_of(first) - first;  // A tile is within one stripe.
    // The four keys whose scores and values this lane holds.
    const auto own_key = [&](int i) { return first + i / 2 * 8 + 2 * quad_lane + i % 2; };
    Words k[2][2 * kKeyTiles], v[4][kValueTiles];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first + 8 * half + row;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const int column = 32 * i + 8 * quad_lane;
        k[half][i] = load_words<kAligned>(keys + (key + shift) * key_stride + column,
                                          seen_by(key) && column < p.key_width);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) {
        const int key = own_key(j), column = 64 * i + 8 * row;
        v[j][i] = load_words<kAligned>(values + (key + shift) * value_stride + column,
                                       seen_by(key) && column < p.value_width);
      }
    }

    Values<float, 4> products[2] = {};
#pragma unroll
    for (int step = 0; step < 4 * kKeyTiles; ++step) {
      const int i = step / 2, word = step % 2 * 2;
      const Words left = {query[i][word], 0, query[i][word + 1], 0};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_sync<T>(products[half], left, k[half][i][word], k[half][i][word + 1]);
      }
    }
    Values<float, 4> scores;
    float largest = -INFINITY;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pair.key = min(own_key(j) + shift, range.end - 1);
      const float bias = kHasScoreFunction<Config> ? bias_at<Config>(p.bias, pair) : 0;
      const float z = item_scores.of(pair, products[j / 2][j % 2] * scale, bias).value;
      scores[j] = seen_by(own_key(j)) >> row & 1 ? z : -INFINITY;
      largest = fmaxf(largest, scores[j]);
    }
    const float rescale = softmax.raise(quad_max(largest));
#pragma unroll
    for (float& score : scores.at) {
      score = softmax.weight(score);
      softmax.row_sum += score;
    }
    const auto probs = Pack<T, 4>::from_values(scores);

    // A lane accumulates rows 2 * quad_lane and the next.
    const float rescales[2] = {__shfl_sync(kFullMask, rescale, 8 * quad_lane),
                               __shfl_sync(kFullMask, rescale, 8 * quad_lane + 4)};
#pragma unroll
    for (int i = 0; i < kValueTiles; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Words left;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int two = j / 2 * 2;
          left[j] = __byte_perm(v[two][i][word], v[two + 1][i][word], j % 2 ? 0x7632 : 0x5410);
          acc[i][word][j] *= rescales[j % 2];
        }
        mma_sync<T>(acc[i][word], left, probs.words[0], probs.words[1]);
      }
    }
  }

  softmax.row_sum = quad_sum(softmax.row_sum);
  if (quad_lane == 0) warp_stats[warp][row] = softmax;
#pragma unroll
  for (int i = 0; i < 16 * kValueTiles; ++i) {
    const int column = i / 16 * 64 + 8 * row + i % 16 / 2;
    warp_outs[warp][2 * quad_lane + i % 2][column] = acc[i / 16][i / 4 % 4][i % 4];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < rows * kWidth; i += kDecodeThreads) {
    const int own_row = i / kWidth, column = i % kWidth;
    if (column >= p.value_width) continue;
    auto merged = DecodeSoftmax::empty();
    float out = 0;
#pragma unroll
    for (int w = 0; w < kDecodeWarps; ++w) {
      const auto factors = merged.merge(warp_stats[w][own_row]);
      out = factors.own * out + factors.other * warp_outs[w][own_row][column];
    }
    const Pair own = pair_of(own_row, 0);
    const int64_t in_item = int64_t{own.query} * p.heads + own.head;
    if (p.splits == 1) {
      const Normalizer total = merged.finish(sink_of(p, at, own.head));
      p.out[at][in_item * p.value_width + column] = narrow<T>(out * total.factor);
      if (column == 0) store_logsumexp(p, at, own.head, own.query, total.logsumexp);
    } else {
      const int64_t index = (int64_t{item} * p.queries() * p.heads + in_item) * p.splits + split;
      p.split_outs[index * p.value_width + column] = out;
      if (column == 0) reinterpret_cast<DecodeSoftmax*>(p.split_stats)[index] = merged;
    }
  }
}

// A block merges the splits of one row. Its warps take splits in turn, and its lanes the columns.
template <class Config>
constexpr Block kMergeSplitsBlock = {.threads = kWarpSize * kWarpSize};

template <class Config>
JAXKERN_KERNEL merge_splits(const AttentionDecode<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kColumns = Config::kValueTiles * kTileSize <= 4 * kWarpSize ? 4 : 8;
  using Columns = Values<float, kColumns>;
  __shared__ Columns warp_outs[kWarpSize][kWarpSize];
  __shared__ DecodeSoftmax warp_stats[kWarpSize];
  const int rows = p.queries() * p.heads, row = blockIdx.x % rows;
  const Position at = p.batch.locate(blockIdx.x / rows);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const KeyRange range = p.keys_in(p.visibility.window(at));
  const int stride = p.split_stride(Config::kIsStriped);
  const int first = Config::kIsStriped ? 0 : range.begin / stride;
  const int splits = min((range.end + stride - 1) / stride, p.splits);

  auto merged = DecodeSoftmax::empty();
  Columns out = {};
  const auto merge = [&](DecodeSoftmax other, const Columns& other_out) {
    const auto factors = merged.merge(other);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) out[i] = factors.own * out[i] + factors.other * other_out[i];
  };
  const int column = min(kColumns * lane, p.value_width - kColumns);
  wait_for_previous_kernel();
#pragma unroll 4
  for (int split = first + warp; split < splits; split += warps) {
    const int64_t index = int64_t{blockIdx.x} * p.splits + split;
    merge(reinterpret_cast<const DecodeSoftmax*>(p.split_stats)[index],
          reinterpret_cast<const Pack<float, kColumns>*>(p.split_outs + index * p.value_width +
                                                         column)
              ->values());
  }
  warp_outs[warp][lane] = out;
  if (lane == 0) warp_stats[warp] = merged;
  __syncthreads();
  if (warp > 0 || kColumns * lane >= p.value_width) return;
  for (int w = 1; w < warps; ++w) merge(warp_stats[w], warp_outs[w][lane]);
  const Normalizer total = merged.finish(sink_of(p, at, row % p.heads));
  T* const to = p.out[at] + int64_t{row} * p.value_width + column;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) to[i] = narrow<T>(out[i] * total.factor);
  if (lane == 0) store_logsumexp(p, at, row % p.heads, row / p.heads, total.logsumexp);
}

}  // namespace jaxkern::attention
