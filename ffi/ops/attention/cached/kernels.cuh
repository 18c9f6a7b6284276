// The step of problem.h. Memory bandwidth bounds it, unless a key head has very many rows.
//
// A block takes one share, for one key head and up to 64 of its rows. Neighbouring blocks have the
// other heads of the same keys. For each sequence, it writes the new tokens that are in its share,
// and runs an online softmax over tiles of 64 keys. Values that are wider than 256 go to two
// warpgroups, and the first hands its softmax to the second.
//
// Shared memory: the ring of keys and values, and the queries.
#pragma once

#include "ops/attention/cached/ring.cuh"
#include "ops/attention/softmax.cuh"

namespace jaxkern::attention {

using CachedSoftmax = OnlineSoftmax<true>;

// A thread's part of the softmax's weights for one tile of keys, and of its state after them.
template <class T>
struct Weighed {
  FragmentA<T, kTileSize> weights;
  CachedSoftmax softmax[2];
  float rescales[2];
};

// It takes those from one warpgroup to the other.
template <class T>
struct Handover {
  using Words = Values<uint2, sizeof(Weighed<T>) / sizeof(uint2)>;
  uint2 words[sizeof(Words) / sizeof(uint2)][kWarpgroupSize];

  __device__ void write(const Weighed<T>& weighed) {
    const auto own = bit_cast<Words>(weighed);
#pragma unroll
    for (int i = 0; i < sizeof(Words) / sizeof(uint2); ++i)
      words[i][thread_in_warpgroup()] = own[i];
  }
  __device__ Weighed<T> read() const {
    Words own;
#pragma unroll
    for (int i = 0; i < sizeof(Words) / sizeof(uint2); ++i)
      own[i] = words[i][thread_in_warpgroup()];
    return bit_cast<Weighed<T>>(own);
  }
};

template <class Config, int kWarpgroups = Config::kWarpgroups>
struct CachedMemory {
  typename Ring<Config>::Memory ring;
  SquareTile<typename Config::T> query[tiles_for(Config::kKeyWidth)];
};

template <class Config>
struct CachedMemory<Config, 2> : CachedMemory<Config, 1> {
  Handover<typename Config::T> handed;
};

// Which element of [sequences, tokens, heads] a row is.
template <class Config>
__device__ int64_t query_index(int sequence, int head, unsigned row) {
  const int64_t token = int64_t{sequence} * Config::kTokens + row / Config::kGroup;
  return (token * Config::kKeyHeads + head) * Config::kGroup + row % Config::kGroup;
}

template <class Config, class T>
__device__ float sink_of_row(const CachedAttention<T>& p, int head, unsigned row) {
  return p.sinks ? p.sinks[head * Config::kGroup + row % Config::kGroup] : -INFINITY;
}

// A block's rows of one sequence. The first 32 are the first half of each thread's accumulators, so
// with no more than those, it skips the softmax of the second half.
template <class Config>
class CachedRows {
  using T = typename Config::T;
  static constexpr int kHalves = Config::kTokens * Config::kGroup > kTileSize / 2 ? 2 : 1,
                       kKeyTiles = tiles_for(Config::kKeyWidth);
  static constexpr int kValueTiles = tiles_for(Config::kValueWidth) / Config::kWarpgroups;

 public:
  __device__ CachedRows(const CachedAttention<T>& p, int sequence, int head, int first_row,
                        Span span)
      : p_(p), sequence_(sequence), head_(head), first_row_(first_row), span_(span) {}

  // The keys that any of the rows sees.
  __device__ int2 seen_by_any() const { return {seen(first_row_).x, seen(last_row()).y}; }
  __device__ bool is_edge(int first_key) const {
    return first_key < seen(last_row()).x || first_key + kTileSize > seen(first_row_).y;
  }
  __device__ bool is_real(int row) const { return row < span_.count * Config::kGroup; }

  // A row that the step does not have is left as it is, since it reaches no result.
  __device__ void load_queries(SquareTile<T>* tiles) const {
#pragma unroll 1
    for (int i = threadIdx.x / 8; i < min(Config::kTokens * Config::kGroup + 3, kTileSize) / 4 * 4;
         i += blockDim.x / 8) {
      const int row = first_row_ + i;
      Vector<T, Config::kKeyWidth> q = {};
      if (is_real(row / 4 * 4)) {
        const T* const from =
            p_.query + query_index<Config>(sequence_, head_, row) * Config::kKeyWidth;
        const int64_t token = int64_t{sequence_} * Config::kTokens + row / Config::kGroup;
        q = prepared<Config, Config::kHasQueryNorm>(p_, from, p_.query_norm, token, is_real(row));
      }
#pragma unroll
      for (int j = 0; j < kKeyTiles; ++j)
        tiles[j].at(i % 32 / 8 * 16 + i / 32 * 8 + i % 8, threadIdx.x % 8) = q[j];
    }
  }

  __device__ void attend(CachedMemory<Config>& shared, const SquareTile<T>* stage, int first_key,
                         float scale) {
    Weighed<T> own;
    if (first_column() == 0) own = weigh(shared.query, stage, first_key, scale);
    if constexpr (Config::kWarpgroups > 1) {
      if (first_column() == 0) shared.handed.write(own);
      __syncthreads();
      if (first_column() > 0) own = shared.handed.read();
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      softmax_[half] = own.softmax[half];
#pragma unroll
      for (int i = 0; i < out_.kCount; ++i) out_.at(half, i) *= own.rescales[half];
    }
    auto& weights = own.weights;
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
    const int rows = Config::kTokens * Config::kGroup;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = own_row(half), column = first_column() + out_.first_column();
      CachedSoftmax softmax = {softmax_[half].row_max, quad_sum(softmax_[half].row_sum)};
      if (row >= rows) continue;
      if (!is_real(row)) softmax = CachedSoftmax::empty();
      const float factor =
          value_scale *
          (partial < 0 ? softmax.finish(sink_of_row<Config>(p_, head_, row)).factor : 1);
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
        write_to(p_.out + query_index<Config>(sequence_, head_, row) * Config::kValueWidth);
      } else {
        const int64_t index = (int64_t{partial} * Config::kKeyHeads + head_) * rows + row;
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

  __device__ Weighed<T> weigh(const SquareTile<T>* query, const SquareTile<T>* keys, int first_key,
                              float scale) const {
    Accumulator<kTileSize> scores;
    gemm_sync([&] { gemm<Major::kK, Major::kK, kKeyTiles>(scores, query, keys, false); }, scores);
    Weighed<T> result = {.softmax = {softmax_[0], softmax_[1]}};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        float& score = scores.at(half, i);
        score = Config::kHasSoftcap ? p_.softcap * kLog2E * tanhf(score * scale) : score * scale;
      }
      if (is_edge(first_key)) hide(scores, half, first_key);
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) largest = fmaxf(largest, scores.at(half, i));
      CachedSoftmax& softmax = result.softmax[half];
      result.rescales[half] = softmax.raise(quad_max(largest));
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        scores.at(half, i) = softmax.weight(scores.at(half, i));
        softmax.row_sum += scores.at(half, i);
      }
    }
    result.weights =
        result.weights.of([&](int half, int i) { return half < kHalves ? scores.at(half, i) : 0; });
    return result;
  }

  const CachedAttention<T>& p_;
  int sequence_, head_, first_row_;
  Span span_;
  Accumulator<kValueTiles * kTileSize> out_ = {};
  CachedSoftmax softmax_[2] = {CachedSoftmax::empty(), CachedSoftmax::empty()};
};

// They have left L2 since the last step, and would otherwise be read only after the lengths.
template <class Config, class T>
__device__ void prefetch_small_operands(const CachedAttention<T>& p) {
  const auto prefetch = [](const void* array, int64_t bytes) {
    constexpr int kSectorBytes = 32;
    const int byte = threadIdx.x * kSectorBytes;
    if (bytes <= blockDim.x * kSectorBytes && byte < bytes)
      prefetch_to_l1(static_cast<const char*>(array) + byte);
  };
  constexpr int kNormBytes = Config::kKeyWidth * sizeof(typename Config::Norm);
  if (Config::kHasQueryNorm) prefetch(p.query_norm, kNormBytes);
  if (Config::kHasKeyNorm) prefetch(p.key_norm, kNormBytes);
  if (Config::kPageSize)
    prefetch(p.page_table, Config::kSequences * sizeof(int32_t) * p.table_size);
  if (Config::kRopeHalf == 0) return;
  constexpr int64_t kAngleBytes =
      sizeof(float) * Config::kSequences * Config::kTokens * Config::kRopeHalf;
  prefetch(p.cos, kAngleBytes);
  prefetch(p.sin, kAngleBytes);
}

template <class Config>
constexpr Block kCachedAttentionBlock = {Config::kWarpgroups * kWarpgroupSize,
                                         sizeof(CachedMemory<Config>), Config::kResident};

template <class Config>
JAXKERN_KERNEL cached_attention(const CachedAttention<typename Config::T>& p) {
  auto& shared = *dynamic_shared_memory<CachedMemory<Config>>();
  constexpr unsigned kRowBlocks = tiles_for(Config::kTokens * Config::kGroup);
  const unsigned row_block = blockIdx.x % kRowBlocks,
                 head = blockIdx.x / kRowBlocks % Config::kKeyHeads;
  const int share = blockIdx.x / kRowBlocks / Config::kKeyHeads;
  if (!Config::kAppends) wait_for_previous_kernel();
  if (Config::kShares > 1) let_next_kernel_start();
  prefetch_small_operands<Config>(p);
  const CacheScales scales = scales_of_head<Config>(p, head);
  const float scale = (p.factor ? *p.factor : p.scale) * scales.key *
                      (Config::kHasSoftcap ? __fdividef(1, p.softcap) : kLog2E);
  const TileLine<Config> line(p);
  const int first_tile = line.begin_of(share), last_tile = line.begin_of(share + 1);
  if (first_tile == last_tile) return;

  auto [sequence, offset] = line.place_of(first_tile);
  do {
    const Span span = span_of<Config>(p, sequence);
    const int low = max(first_tile - offset, 0), high = min(last_tile - offset, span.tiles());
    const int begin = (span.first_tile() + low) * kTileSize,
              end = (span.first_tile() + high) * kTileSize;
    CachedRows<Config> rows(p, sequence, head, row_block * kTileSize, span);
    const int first_key = max(begin, rows.seen_by_any().x),
              last_key = min(end, rows.seen_by_any().y);
    const bool has_keys = rows.is_real(row_block * kTileSize) && first_key < last_key;
    Ring<Config> ring(p, shared.ring, sequence, head, has_keys ? first_key : 0,
                      has_keys ? last_key : 0);
    // The first copies overlap the rest of the preparation, unless they are of new tokens.
    const bool waits =
        Config::kAppends &&
        min((first_key & -kTileSize) + Config::kStages * kTileSize, end) > span.length;
    if (!waits) ring.fill();
    if (has_keys) rows.load_queries(shared.query);
    bool has_failed = span.has_failed;
    if (span.end > 0 && end > span.length) {
      if constexpr (Config::kAppends) {
        has_failed = append<Config>(p, sequence, head, span, begin, end, [&] {
          if (waits) ring.prefetch();
        });
      } else {
        has_failed = has_bad_page<Config>(p, sequence, span);
      }
      __syncthreads();
    }
    if (waits) ring.fill();
    if (has_keys) {
#pragma unroll 1
      for (int key = first_key & -kTileSize, slot = 0; key < last_key; key += kTileSize) {
        rows.attend(shared, ring.acquire(slot, rows.is_edge(key)), key, scale);
        ring.release(slot);
        if (++slot == Config::kStages) slot = 0;
      }
    }
    const bool is_cut = low == 0 && high < span.tiles();
    rows.write(low > 0 || is_cut ? 2 * share + is_cut : -1, has_failed, scales.value);
    offset += span.tiles();
  } while (++sequence < Config::kSequences && offset < last_tile);
}

// A thread merges eight columns of one row of the sequence that begins in a share and ends in a
// later one. kLanes neighbouring threads take its shares in turn.
template <class Config>
constexpr Block kMergeSharesBlock = {.threads = kWarpgroupSize, .min_resident = 4};

template <class Config>
JAXKERN_KERNEL merge_shares(const CachedAttention<typename Config::T>& p) {
  constexpr unsigned kLanes = Config::kLanes, kPacks = Config::kValueWidth / 8;
  constexpr unsigned kRows = Config::kTokens * Config::kGroup, kVectors = Config::kKeyHeads * kRows;
  constexpr unsigned kBlocks = ceil_div(int64_t{kVectors} * kPacks * kLanes, kWarpgroupSize);
  const unsigned share = blockIdx.x / kBlocks,
                 thread = blockIdx.x % kBlocks * kWarpgroupSize + threadIdx.x;
  const unsigned vector = min(thread / kLanes / kPacks, kVectors - 1),
                 column = thread / kLanes % kPacks * 8;
  const int head = vector / kRows, row = vector % kRows;

  const TileLine<Config> line(p);
  const int begin = line.begin_of(share), end = line.begin_of(share + 1);
  int sequence = 0, shares = 0;
  if (begin < end) {
    const auto place = line.place_of(end - 1);
    const int last = place.offset + span_of<Config>(p, place.sequence).tiles() - 1;
    sequence = place.sequence;
    if (place.offset >= begin && last >= end) shares = line.share_of(last) - share + 1;
  }
  if (shares == 0 && blockIdx.x > 0) return;  // One block must wait, for the kernel after this one.
  const float sink = sink_of_row<Config>(p, head, row);
  wait_for_previous_kernel();
  if (shares == 0) return;

  auto merged = CachedSoftmax::empty();
  Values<float, 8> out = {};
  const auto raise = [&](float largest) {
    const float rescale = merged.raise(largest);
#pragma unroll
    for (float& x : out.at) x *= rescale;
  };
  constexpr int kBatch = 3;  // Their loads are in flight at once.
  for (int first = 0; first < shares; first += kBatch * kLanes) {
    CachedSoftmax stats[kBatch];
    Pack<float, 8> outs[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * kLanes + thread % kLanes;
      const int64_t index = int64_t{2 * (share + i) + (i == 0)} * kVectors + vector;
      stats[j] = CachedSoftmax::empty();
      if (i >= shares) continue;
      stats[j] = reinterpret_cast<const CachedSoftmax*>(p.partial_stats)[index];
      outs[j] = pack_at(p.partial_outs + index * Config::kValueWidth + column);
    }
    __syncwarp();  // Otherwise ptxas would delay some of the loads.
    raise(fmaxf(fmaxf(stats[0].row_max, stats[1].row_max), stats[2].row_max));
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float weight = merged.weight(stats[j].row_max);
      merged.row_sum += weight * stats[j].row_sum;
#pragma unroll
      for (int i = 0; i < 8; ++i) out[i] += weight * outs[j].words[i];
    }
  }
  if constexpr (kLanes > 1) {
    static_assert(kLanes == 8);
    const float largest = quad_max(merged.row_max);
    raise(fmaxf(largest, __shfl_xor_sync(kFullMask, largest, 4)));
    merged.row_sum = octet_sum(merged.row_sum);
#pragma unroll
    for (float& x : out.at) x = octet_sum(x);
  }
  if (thread % kLanes || thread / kLanes / kPacks >= kVectors) return;
  const float factor = merged.finish(sink).factor;
#pragma unroll
  for (float& x : out.at) x *= factor;
  store(p.out + query_index<Config>(sequence, head, row) * Config::kValueWidth + column, out);
}

}  // namespace jaxkern::attention
