// Copies tiles of 64 keys and values from the cache into a ring of stages in shared memory.
//
// Eight lanes copy a key. A slot that is not in use is never read, and becomes zeros. Float8 is
// widened into one 16-bit stage, and each thread widens what it copied, so that needs no barrier.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/attention/cached/tokens.cuh"

namespace jaxkern::attention {

template <class Config>
class Ring {
  using T = typename Config::T;
  using Element = StoredElement<Config>;
  static constexpr int kThreads = Config::kWarpgroups * kWarpgroupSize, kKeysPerPass = kThreads / 8;
  static constexpr int kPasses = kTileSize / kKeysPerPass;
  static constexpr int kKeyTiles = tiles_for(Config::kKeyWidth);
  static constexpr int kValueTiles = Config::kIsLatent ? 0 : tiles_for(Config::kValueWidth);
  // A chunk is what eight lanes copy at once.
  static constexpr int kChunk = 8 * kPackSize<Element>;
  static constexpr int kKeyChunks = ceil_div(Config::kKeyWidth, kChunk);
  static constexpr int kChunks = kKeyChunks + ceil_div(kValueTiles * kTileSize, kChunk);

  struct WideMemory {
    SquareTile<T> tiles[Config::kStages][kKeyTiles + kValueTiles];
  };
  struct NarrowMemory {
    SquareTile<T> tiles[1][kKeyTiles + kValueTiles];
    uint4 narrow[Config::kStages][kPasses][kChunks][kThreads];
  };

 public:
  using Memory = std::conditional_t<kIsFloat8<Config>, NarrowMemory, WideMemory>;

  // It has the keys [begin, end) of a sequence.
  __device__ Ring(const CachedAttention<T>& p, Memory& memory, int sequence, int head, int begin,
                  int end)
      : p_(p),
        memory_(memory),
        sequence_(sequence),
        head_(head),
        next_(begin & -kTileSize),
        begin_(begin),
        end_(end) {
    look_up_pages();
  }

  // Starts to copy the next tile, if there is one.
  __device__ void load(int slot) {
    if (next_ < end_) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) load_key(slot, pass);
      next_ += kTileSize;
      look_up_pages();
    }
    cp_async_commit();
  }

  __device__ void fill() {
#pragma unroll 1
    for (int slot = 0; slot < Config::kStages; ++slot) load(slot);
  }

  // Brings the next tile to L2.
  __device__ void prefetch() const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      for_chunks(pass, [](int, const void* from, bool exists) {
        if (exists) prefetch_to_l2(from);
      });
    }
  }

  // Waits for the oldest tile. The keys are its first squares. At an edge, some rows must not see
  // some of them.
  __device__ const SquareTile<T>* acquire(int slot, bool is_edge) {
    SquareTile<T>* const tiles = memory_.tiles[kIsFloat8<Config> ? 0 : slot];
    cp_async_wait<Config::kStages - 1>();
    if constexpr (kIsFloat8<Config>) widen(slot);
    if (Config::kTokens > 1 && is_edge) confine(tiles);
    fence_async_proxy();
    __syncthreads();
    if (kIsFloat8<Config>) load(slot);
    return tiles;
  }

  __device__ void release(int slot) {
    __syncthreads();
    if (!kIsFloat8<Config>) load(slot);
  }

 private:
  __device__ static int row(int pass) { return pass * kKeysPerPass + threadIdx.x / 8; }

  // It runs a tile ahead, so that no copy waits for the table.
  __device__ void look_up_pages() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int key = next_ + row(pass);
      pages_[pass] = key >= begin_ && key < end_ ? page_of<Config>(p_, sequence_, key) : -1;
    }
  }

  // Calls visit(chunk, address, exists) for this thread's packs of a key and its value.
  template <class Visit>
  __device__ void for_chunks(int pass, Visit visit) const {
    const bool is_used = unsigned(pages_[pass]) < p_.pages;
    const int64_t index =
        vector_index<Config>(p_, is_used ? pages_[pass] : 0, next_ + row(pass), head_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const bool is_key = i < kKeyChunks;
      const int width = is_key ? Config::kKeyWidth : Config::kValueWidth;
      const int channel =
          (is_key ? i : i - kKeyChunks) * kChunk + threadIdx.x % 8 * kPackSize<Element>;
      const auto* const from = static_cast<const Element*>(is_key ? p_.keys : p_.values);
      visit(i, from + index * width + channel, is_used && channel < width);
    }
  }

  __device__ void load_key(int slot, int pass) {
    for_chunks(pass, [&](int chunk, const void* from, bool exists) {
      if constexpr (kIsFloat8<Config>) {
        cp_async(&memory_.narrow[slot][pass][chunk][threadIdx.x], from, exists);
      } else {
        cp_async(&memory_.tiles[slot][chunk].at(row(pass), threadIdx.x % 8), from, exists);
      }
    });
  }

  // A weight of 0 would not remove a value that is not finite. So that becomes zeros, and its key
  // NaN, which spoils only the rows that see it.
  __device__ static void confine(SquareTile<T>* tiles) {
    constexpr int kOwnTiles = tiles_for(Config::kValueWidth), kLast = Config::kKeyWidth / 8 - 1;
    SquareTile<T>* const values = tiles + (Config::kIsLatent ? 0 : kKeyTiles);
    __syncwarp();
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      float probe = 0;
      for (int i = 0; i < kOwnTiles; ++i) {
        const auto pack = values[i].at(row(pass), threadIdx.x % 8).values();
        for (const float value : pack.at) probe += 0 * value;
      }
      const bool is_bad = isnan(octet_sum(probe));
      for (int i = 0; i < kOwnTiles && is_bad; ++i) values[i].at(row(pass), threadIdx.x % 8) = {};
      if (is_bad && threadIdx.x % 8 == kLast % 8)
        tiles[kLast / 8].at(row(pass), kLast % 8).words[3] = ~0u;
    }
  }

  // A pack becomes two. The lanes of a chunk's second square store them in the other order, so that
  // eight lanes use all banks.
  __device__ void widen(int slot) {
    const int square = threadIdx.x % 8 / 4, pack = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPasses * kChunks; ++i) {
      const int pass = i / kChunks, chunk = i % kChunks;
      const bool is_key = chunk < kKeyChunks;
      const int tile = 2 * (is_key ? chunk : chunk - kKeyChunks) + square;
      if (tile >= (is_key ? kKeyTiles : kValueTiles)) continue;
      const uint4 bytes = memory_.narrow[slot][pass][chunk][threadIdx.x];
      auto& to = memory_.tiles[0][is_key ? tile : kKeyTiles + tile];
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const bool is_upper = turn != square;
        const uint32_t words[] = {is_upper ? bytes.z : bytes.x, is_upper ? bytes.w : bytes.y};
        Pack<T, 8> wide;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          wide.words[j] =
              from_float8_pair<Config::kStored == Stored::kE5m2>(words[j / 2] >> j % 2 * 16);
          if constexpr (!std::is_same_v<T, Float16>) {
            wide.words[j] =
                Pack<T, 2>::from_values(Pack<Float16, 2>{wide.words[j]}.values()).words[0];
          }
        }
        to.at(row(pass), pack + is_upper) = wide;
      }
    }
  }

  const CachedAttention<T>& p_;
  Memory& memory_;
  int sequence_, head_, next_, begin_, end_;
  int pages_[kPasses];
};

}  // namespace jaxkern::attention
