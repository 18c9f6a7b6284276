// Normalises and rotates new tokens, and writes them to the cache.
//
// Eight lanes take a vector. Each has one pack of every 64 channels.
#pragma once

#include "cuda/dependent_launch.cuh"
#include "cuda/mma/tiles.cuh"
#include "cuda/template.cuh"
#include "ops/attention/cached/shares.cuh"

namespace jaxkern::attention {

template <class Config>
constexpr bool kIsFloat8 = Config::kStored != Stored::kAsQuery;
template <class Config>
using StoredElement = std::conditional_t<kIsFloat8<Config>, uint8_t, typename Config::T>;

template <class T, int kWidth>
using Vector = Values<Pack<T, 8>, tiles_for(kWidth)>;

__device__ inline int own_channel(int tile) { return tile * kTileSize + threadIdx.x % 8 * 8; }

template <int kWidth, class T>
__device__ Vector<T, kWidth> load_vector(const T* from, bool exists) {
  Vector<T, kWidth> vector = {};
#pragma unroll
  for (int i = 0; i < tiles_for(kWidth); ++i) {
    if (exists && own_channel(i) < kWidth) vector[i] = pack_at(from + own_channel(i));
  }
  return vector;
}

// A query or a key of this token, or zeros. The norm's scale commutes with the rotation, so no load
// waits for it. The whole warp must call this.
template <class Config, bool kHasNorm, class T>
__device__ auto prepared(const CachedAttention<T>& p, const T* from, const void* norm,
                         int64_t token, bool exists) {
  constexpr int kWidth = Config::kKeyWidth, kTiles = tiles_for(kWidth), kHalf = Config::kRopeHalf;
  Vector<T, kWidth> vector = load_vector<kWidth>(from, exists);
  const auto weighted = [&](Values<float, 8> x, int channel) {
    if constexpr (kHasNorm) {
      const auto weights =
          pack_at(static_cast<const typename Config::Norm*>(norm) + channel).values();
#pragma unroll
      for (int j = 0; j < 8; ++j) x[j] *= weights[j];
    }
    return x;
  };
  Values<float, 8> wide[kTiles];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const int channel = min(own_channel(i), kWidth - 8), offset = channel - Config::kRopeFirst;
    const auto x = vector[i].values();
#pragma unroll
    for (int j = 0; j < 8; ++j) squares += x[j] * x[j];
    wide[i] = weighted(x, channel);
    if (!exists || own_channel(i) >= kWidth || offset < 0 || offset >= 2 * kHalf) continue;
    const bool is_second = offset >= kHalf;
    const int partner = is_second ? channel - kHalf : channel + kHalf;
    const int64_t angle = token * kHalf + offset - is_second * kHalf;
    const auto other = weighted(pack_at(from + partner).values(), partner);
    const auto cos = pack_at(p.cos + angle).values(), sin = pack_at(p.sin + angle).values();
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      wide[i][j] = wide[i][j] * cos[j] + (is_second ? other[j] : -other[j]) * sin[j];
    }
  }
  const float scale = kHasNorm ? rsqrtf(octet_sum(squares) * (1.0f / kWidth) + p.eps) : 1;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
#pragma unroll
    for (float& x : wide[i].at) x *= scale;
    if (exists && own_channel(i) < kWidth) vector[i] = Pack<T, 8>::from_values(wide[i]);
  }
  return vector;
}

// The page that has a key. Without a table, sequence i has the one page i.
template <class Config, class T>
__device__ int page_of(const CachedAttention<T>& p, int sequence, unsigned key) {
  if constexpr (Config::kPageSize == 0)
    return sequence;
  else
    return p.page_table[int64_t{sequence} * p.table_size + key / Config::kPageSize];
}

// Which vector of the cache a key is.
template <class Config, class T>
__device__ int64_t vector_index(const CachedAttention<T>& p, int page, unsigned key, int head) {
  const int64_t size = Config::kPageSize ? Config::kPageSize : p.room;
  return (page * size + (Config::kPageSize ? key % unsigned(size) : key)) * Config::kKeyHeads +
         head;
}

// Whether a page that the sequence needs is out of range. The whole block must call this.
template <class Config, class T>
__device__ bool has_bad_page(const CachedAttention<T>& p, int sequence, Span span) {
  if constexpr (Config::kPageSize == 0) {
    return false;
  } else {
    const int32_t* const table = p.page_table + int64_t{sequence} * p.table_size;
    const int end = ceil_div(span.end, Config::kPageSize);
    bool is_bad = false;
#pragma unroll 4
    for (int i = min(span.first, span.length) / Config::kPageSize + threadIdx.x; i < end;
         i += blockDim.x) {
      is_bad |= unsigned(table[i]) >= p.pages;
    }
    return __syncthreads_or(is_bad);
  }
}

template <class Config, int kWidth, class T>
__device__ void store_vector(void* cache, int64_t index, const Vector<T, kWidth>& vector,
                             float scale) {
#pragma unroll
  for (int i = 0; i < tiles_for(kWidth); ++i) {
    if (own_channel(i) >= kWidth) continue;
    auto* const to = static_cast<StoredElement<Config>*>(cache) + index * kWidth + own_channel(i);
    auto x = vector[i].values();
#pragma unroll
    for (int j = 0; j < 8 && Config::kIsScaled; ++j) x[j] = fast_divide(x[j], scale);
    if constexpr (kIsFloat8<Config>) {
      const auto pair = [&](int j) {
        return to_float8_pair<Config::kStored == Stored::kE5m2>(x[j], x[j + 1]);
      };
      *reinterpret_cast<uint2*>(to) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    } else {
      store(to, x);
    }
  }
}

struct CacheScales {
  float key, value;
};

template <class Config, class T>
__device__ CacheScales scales_of_head(const CachedAttention<T>& p, int head) {
  if (!Config::kIsScaled) return {1, 1};
  const float key = p.key_scales ? p.key_scales[head * p.key_scale_stride] : 1;
  if (Config::kIsLatent) return {key, key};
  return {key, p.value_scales ? p.value_scales[head * p.value_scale_stride] : 1};
}

// A block writes those new tokens of one key head that are among the keys [begin, end), unless a
// page is bad. Returns whether one is. It calls meanwhile() once the tokens are loaded.
template <class Config, class T, class Meanwhile>
__device__ bool append(const CachedAttention<T>& p, int sequence, int head, Span span, int begin,
                       int end, Meanwhile meanwhile) {
  constexpr int kKeyWidth = Config::kKeyWidth, kValueWidth = Config::kValueWidth;
  const CacheScales scales = scales_of_head<Config>(p, head);
  end = min(end, span.end);
  bool is_checked = false;
  for (int first = max(begin, span.length); first < end; first += blockDim.x / 8) {
    // The last warp has the first tokens, since the first one is busy with the first queries.
    const int own = first + (blockDim.x - 1 - threadIdx.x) / 8, key = min(own, end - 1);
    const bool exists = own < end;
    const int64_t token = int64_t{sequence} * Config::kTokens + key - span.length;
    const int64_t source = token * Config::kKeyHeads + head;
    const int page = page_of<Config>(p, sequence, key);
    const auto v =
        load_vector<kValueWidth>(p.value + source * kValueWidth, exists && !Config::kIsLatent);
    const auto k = prepared<Config, Config::kHasKeyNorm>(p, p.key + source * kKeyWidth, p.key_norm,
                                                         token, exists);
    if (!is_checked) meanwhile();
    // The check comes after the loads, so that it does not delay them.
    if (!is_checked && has_bad_page<Config>(p, sequence, span)) return true;
    is_checked = true;
    if (!exists) continue;
    const int64_t index = vector_index<Config>(p, page, key, head);
    store_vector<Config, kKeyWidth>(p.keys, index, k, scales.key);
    if (!Config::kIsLatent) store_vector<Config, kValueWidth>(p.values, index, v, scales.value);
  }
  return false;
}

// For a prompt, whose tokens many blocks read. A block writes up to 64 of one key head.
template <class Config>
constexpr Block kAppendTokensBlock = {2 * kWarpgroupSize};

template <class Config>
JAXKERN_KERNEL append_tokens(const CachedAttention<typename Config::T>& p) {
  let_next_kernel_start();
  const unsigned tiles = tiles_for(Config::kTokens), head = blockIdx.x % Config::kKeyHeads;
  const unsigned tile = blockIdx.x / Config::kKeyHeads % tiles,
                 sequence = blockIdx.x / Config::kKeyHeads / tiles;
  const Span span = span_of<Config>(p, sequence);
  const int begin = span.length + tile * kTileSize;
  append<Config>(p, sequence, head, span, begin, begin + kTileSize, [] {});
}

}  // namespace jaxkern::attention
