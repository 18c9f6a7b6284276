// The step of problem.h. Memory bandwidth bounds it, unless a key head has very many rows.
//
// A block takes one share, for one key head and up to 64 of its rows. Neighbouring blocks have the
// other heads of the same keys. For each sequence, it writes the new tokens that are in its share,
// and runs an online softmax over tiles of 64 keys. Values that are wider than 256 go to two
// warpgroups, and each computes the scores for itself.
//
// Shared memory: the ring of keys and values, and the queries.
#pragma once

#include "ops/attention/cached/ring.cuh"
#include "ops/attention/softmax.cuh"

namespace jaxkern::attention {

using CachedSoftmax = OnlineSoftmax<true>;

template <class Config>
struct CachedMemory {
  typename Ring<Config>::Memory ring;
  SquareTile<typename Config::T> query[tiles_for(Config::kKeyWidth)];
};

// The share's tiles are [begin, end). It starts in `sequence`, whose own tiles start at `offset`.
struct Share {
  int size, begin, end, sequence, offset;
};

// Each warp works it out for itself.
template <class T>
__device__ Share find_share(const CachedAttention<T>& p, int index) {
  const int lane = threadIdx.x % kWarpSize;
  // The tiles of this lane's sequence, and of those before it in the warp.
  const auto running_sum = [&](int first) {
    int sum = first + lane < p.sequences ? p.span(first + lane).tiles() : 0;
#pragma unroll
    for (int step = 1; step < kWarpSize && step < p.sequences; step *= 2) {
      const int before = __shfl_up_sync(kFullMask, sum, step);
      if (lane >= step) sum += before;
    }
    return sum;
  };
  const auto total_of = [&](int sums) {
    return __shfl_sync(kFullMask, sums, min(p.sequences, kWarpSize) - 1);
  };
  int sums = running_sum(0), total = total_of(sums);
  for (int i = kWarpSize; i < p.sequences; i += kWarpSize) total += total_of(running_sum(i));

  const int size = unsigned(total + p.shares - 1) / p.shares;
  Share share = {size, min(index * size, total), min((index + 1) * size, total), 0, 0};
  if (share.begin == share.end) return share;
  while (share.offset + total_of(sums) <= share.begin) {
    share.offset += total_of(sums);
    share.sequence += kWarpSize;
    sums = running_sum(share.sequence);
  }
  const int passed = __ffs(__ballot_sync(kFullMask, share.offset + sums > share.begin)) - 1;
  const int before = __shfl_sync(kFullMask, sums, max(passed - 1, 0));
  share.sequence += passed;
  share.offset += passed ? before : 0;
  return share;
}

// Which element of [sequences, tokens, heads] a row is.
template <class Config, class T>
__device__ int64_t query_index(const CachedAttention<T>& p, int sequence, int head, int row) {
  const int64_t token = int64_t{sequence} * p.tokens + row / Config::kGroup;
  return (token * p.key_heads + head) * Config::kGroup + row % Config::kGroup;
}

template <class Config, class T>
__device__ float final_factor(const CachedAttention<T>& p, CachedSoftmax softmax, int head,
                              int row) {
  const float sink = p.sinks ? p.sinks[head * Config::kGroup + row % Config::kGroup] : -INFINITY;
  return softmax.finish(sink).factor;
}

// A block's rows of one sequence. The first 32 are the first half of each thread's accumulators, so
// with no more than those, it skips the softmax of the second half.
template <class Config>
class CachedRows {
  using T = typename Config::T;
  static constexpr int kHalves = Config::kHalves, kKeyTiles = tiles_for(Config::kKeyWidth);
  static constexpr int kValueTiles = tiles_for(Config::kValueWidth) / Config::kWarpgroups;

 public:
  __device__ CachedRows(const CachedAttention<T>& p, int sequence, int head, int first_row,
                        Span span)
      : p_(p), sequence_(sequence), head_(head), first_row_(first_row), span_(span) {}

  // The keys that any of the rows sees, and that all of them do.
  __device__ int2 seen_by_any() const { return {seen(first_row_).x, seen(last_row()).y}; }
  __device__ int2 seen_by_all() const { return {seen(last_row()).x, seen(first_row_).y}; }
  __device__ bool is_real(int row) const { return row < span_.count * Config::kGroup; }

  __device__ void load_queries(SquareTile<T>* tiles) const {
#pragma unroll 1
    for (int i = threadIdx.x / 8; i < kTileSize; i += blockDim.x / 8) {
      const int row = first_row_ + i;
      Vector<T, Config::kKeyWidth> q = {};
      if (is_real(row / 4 * 4)) {
        const T* const from =
            p_.query + query_index<Config>(p_, sequence_, head_, row) * Config::kKeyWidth;
        const int64_t token = int64_t{sequence_} * p_.tokens + row / Config::kGroup;
        q = prepared<Config, Config::kHasQueryNorm>(p_, from, p_.query_norm, token, is_real(row));
      }
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j)
        tiles[j].at(i % 32 / 8 * 16 + i / 32 * 8 + i % 8, threadIdx.x % 8) = q[j];
    }
  }

  __device__ void attend(const SquareTile<T>* query, const SquareTile<T>* stage, int first_key,
                         float scale) {
    Accumulator<kTileSize> scores;
    gemm_sync([&] { gemm<Major::kK, Major::kK, kKeyTiles>(scores, query, stage, false); }, scores);
    const bool is_edge = first_key < seen_by_all().x || first_key + kTileSize > seen_by_all().y;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        float& score = scores.at(half, i);
        score = Config::kHasSoftcap ? p_.softcap * kLog2E * tanhf(score * scale) : score * scale;
      }
      if (is_edge) hide(scores, half, first_key);
      weigh(scores, half);
    }
    auto weights = FragmentA<T, kTileSize>::of(
        [&](int half, int i) { return half < kHalves ? scores.at(half, i) : 0; });
    const auto* const values =
        stage + (Config::kIsLatent ? 0 : kKeyTiles) + first_column() / kTileSize;
    gemm_sync(
        [&] {
          gemm_nn(out_, weights, reinterpret_cast<const SquareTile<T>(&)[kValueTiles]>(*values));
        },
        out_, weights);
  }

  // Writes the results, or if `partial` is not negative, that partial result.
  __device__ void write(int partial, bool has_failed, float value_scale) {
    const int rows = p_.tokens * Config::kGroup;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = own_row(half), column = first_column() + out_.first_column();
      CachedSoftmax softmax = {softmax_[half].row_max, quad_sum(softmax_[half].row_sum)};
      if (row >= rows) continue;
      if (!is_real(row)) softmax = CachedSoftmax::empty();
      const float factor =
          value_scale * (partial < 0 ? final_factor<Config>(p_, softmax, head_, row) : 1);
      const auto write_to = [&](auto* to) {
#pragma unroll
        for (int i = 0; i < out_.kCount; i += 2) {
          Values<float, 2> pair = {out_.at(half, i) * factor, out_.at(half, i + 1) * factor};
          if (softmax.row_sum == 0) pair = {};
          if (has_failed && is_real(row)) pair = {NAN, NAN};
          if (column + out_.offset(i) < Config::kValueWidth)
            store(to + column + out_.offset(i), pair);
        }
      };
      if (partial < 0) {
        write_to(p_.out + query_index<Config>(p_, sequence_, head_, row) * Config::kValueWidth);
      } else {
        const int64_t index = (int64_t{partial} * p_.key_heads + head_) * rows + row;
        write_to(p_.partial_outs + index * Config::kValueWidth);
        if (column == 0) reinterpret_cast<CachedSoftmax*>(p_.partial_stats)[index] = softmax;
      }
    }
  }

 private:
  __device__ int own_row(int half) const {
    return first_row_ + 32 * half + thread_in_warpgroup() / 4;
  }
  __device__ int last_row() const {
    return min(first_row_ + kTileSize, span_.count * Config::kGroup) - 1;
  }
  __device__ static int first_column() {
    return Config::kWarpgroups == 1 ? 0 : warpgroup_index() * kValueTiles * kTileSize;
  }

  __device__ int2 seen(int row) const {
    const int position = span_.length + unsigned(row) / Config::kGroup;
    return {max(span_.first, position - p_.window), min(position + 1, span_.end)};
  }

  __device__ void hide(Accumulator<kTileSize>& scores, int half, int first_key) const {
    const int2 range = seen(own_row(half));
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const int key = first_key + scores.first_column() + scores.offset(i);
      if (key < range.x || key >= range.y) scores.at(half, i) = -INFINITY;
    }
  }

  __device__ void weigh(Accumulator<kTileSize>& scores, int half) {
    CachedSoftmax& softmax = softmax_[half];
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) largest = fmaxf(largest, scores.at(half, i));
    const float rescale = softmax.raise(quad_max(largest));
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      scores.at(half, i) = softmax.weight(scores.at(half, i));
      softmax.row_sum += scores.at(half, i);
    }
#pragma unroll
    for (int i = 0; i < out_.kCount; ++i) out_.at(half, i) *= rescale;
  }

  const CachedAttention<T>& p_;
  int sequence_, head_, first_row_;
  Span span_;
  Accumulator<kValueTiles * kTileSize> out_ = {};
  CachedSoftmax softmax_[2] = {CachedSoftmax::empty(), CachedSoftmax::empty()};
};

template <class Config>
constexpr Block kCachedAttentionBlock = {Config::kWarpgroups * kWarpgroupSize,
                                         sizeof(CachedMemory<Config>), Config::kResident};

template <class Config>
JAXKERN_KERNEL cached_attention(const CachedAttention<typename Config::T>& p) {
  auto& shared = *dynamic_shared_memory<CachedMemory<Config>>();
  const unsigned row_block = blockIdx.x % p.row_blocks,
                 head = blockIdx.x / p.row_blocks % p.key_heads;
  const int index = blockIdx.x / p.row_blocks / p.key_heads;
  wait_for_previous_kernel();
  if (p.shares > 1) let_next_kernel_start();
  const CacheScales scales = scales_of_head<Config>(p, head);
  const float scale = (p.factor ? *p.factor : p.scale) * scales.key *
                      (Config::kHasSoftcap ? __fdividef(1, p.softcap) : kLog2E);
  const Share share = find_share(p, index);

  Cut cut = {};
  for (int sequence = share.sequence, offset = share.offset; max(offset, share.begin) < share.end;
       ++sequence) {
    const Span span = p.span(sequence);
    const int low = max(share.begin - offset, 0), high = min(share.end - offset, span.tiles());
    const int begin = (span.first_tile() + low) * kTileSize,
              end = (span.first_tile() + high) * kTileSize;
    bool has_failed = span.has_failed;
    if (span.end > 0 && end > span.length) {
      has_failed = Config::kAppends ? append<Config>(p, sequence, head, span, begin, end)
                                    : has_bad_page<Config>(p, sequence, span);
      __syncthreads();
    }

    CachedRows<Config> rows(p, sequence, head, row_block * kTileSize, span);
    const int first_key = max(begin, rows.seen_by_any().x),
              last_key = min(end, rows.seen_by_any().y);
    if (!has_failed && rows.is_real(row_block * kTileSize) && first_key < last_key) {
      Ring<Config> ring(p, shared.ring, sequence, head, first_key / kTileSize, first_key, last_key);
#pragma unroll 1
      for (int slot = 0; slot < Config::kStages; ++slot) ring.load(slot);
      rows.load_queries(shared.query);
#pragma unroll 1
      for (int key = first_key / kTileSize * kTileSize, slot = 0; key < last_key;
           key += kTileSize) {
        rows.attend(shared.query, ring.acquire(slot), key, scale);
        ring.release(slot);
        if (++slot == Config::kStages) slot = 0;
      }
    }
    const bool is_cut = low == 0 && high < span.tiles();
    rows.write(low > 0 || is_cut ? 2 * index + is_cut : -1, has_failed, scales.value);
    offset += span.tiles();
    if (is_cut) cut = {sequence, (offset - 1) / share.size - index + 1};
  }
  if (row_block == 0 && head == 0 && threadIdx.x == 0) p.cuts[index] = cut;
}

// A thread merges eight columns of one row. kLanes neighbouring threads take the shares in turn.
template <class Config>
constexpr Block kMergeSharesBlock = {kWarpgroupSize};

template <class Config>
JAXKERN_KERNEL merge_shares(const CachedAttention<typename Config::T>& p) {
  constexpr int kLanes = Config::kLanes, kPacks = Config::kValueWidth / 8;
  const unsigned rows = p.tokens * Config::kGroup, vectors = p.key_heads * rows;
  const unsigned blocks = gridDim.x / (p.shares - 1), share = blockIdx.x / blocks;
  const unsigned thread = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const unsigned vector = min(thread / kLanes / kPacks, vectors - 1),
                 column = thread / kLanes % kPacks * 8;
  wait_for_previous_kernel();
  const Cut cut = p.cuts[share];
  if (cut.shares == 0) return;

  auto merged = CachedSoftmax::empty();
  Values<float, 8> out = {};
  const auto merge = [&](CachedSoftmax other, auto other_out) {
    const auto factors = merged.merge(other);
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = factors.own * out[i] + factors.other * other_out(i);
  };
  // Several loads are in flight at once.
  constexpr int kBatch = kLanes > 1 ? 4 : 2;
  for (int first = thread % kLanes; first < cut.shares; first += kBatch * kLanes) {
    CachedSoftmax stats[kBatch];
    Pack<float, 8> outs[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = min(first + j * kLanes, cut.shares - 1);
      const int64_t index = int64_t{2 * (share + i) + (i == 0)} * vectors + vector;
      stats[j] = reinterpret_cast<const CachedSoftmax*>(p.partial_stats)[index];
      outs[j] = pack_at(p.partial_outs + index * Config::kValueWidth + column);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j * kLanes < cut.shares) merge(stats[j], [&](int i) { return outs[j].words[i]; });
    }
  }
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const auto swapped = [&](float x) { return __shfl_xor_sync(kFullMask, x, step); };
    merge({swapped(merged.row_max), swapped(merged.row_sum)},
          [&](int i) { return swapped(out[i]); });
  }
  if (thread % kLanes || thread / kLanes / kPacks >= vectors) return;
  const int head = vector / rows, row = vector % rows;
  const float factor = final_factor<Config>(p, merged, head, row);
#pragma unroll
  for (float& x : out.at) x *= factor;
  store(p.out + query_index<Config>(p, cut.sequence, head, row) * Config::kValueWidth + column,
        out);
}

}  // namespace jaxkern::attention
