// The codes and scales of 64 inputs and 64 outputs in shared memory, and their way to registers.
//
// Config has T, kFormat, Scale, kGroupSize and kHasZeroPoints. A group size of 0 means all inputs.
// With two kTerms, a weight is the sum of two bfloat16 numbers, which has more bits than TF32.
#pragma once

#include "cuda/mma/gemm.cuh"
#include "ops/quantized/matmul/levels.cuh"

namespace jaxkern::quantized {

template <class Config>
class alignas(kPackBytes) Square {
  using T = typename Config::T;
  using Scale = typename Config::Scale;
  static constexpr Format kFormat = Config::kFormat;
  static constexpr int kWords = kWordsPerStep<kFormat>, kSteps = kTileInputs / 16;
  static constexpr int kGroupSize = Config::kGroupSize;
  static constexpr int kGroups = kGroupSize == 32 ? 2 : 1;
  static constexpr int kScalesPerTile = kFormat == Format::kFp8 ? 1 : kTileOutputs;

 public:
  struct Absent {
    int unused;
  };
  struct Levels {
    NormalFloats<T> rounded{0};
    std::conditional_t<Config::kTerms == 1, Absent, NormalFloats<T>> rest{1};
  };
  using Table = std::conditional_t<kFormat == Format::kNf4, Levels, Absent>;

  // A warpgroup's copies of a line of squares, which runs along the inputs or, if kTransposed,
  // along the outputs. What lies outside the weights becomes zeros.
  template <bool kTransposed>
  class Line {
   public:
    __device__ Line(const PackedWeights& from, int64_t matrix, unsigned first_feature) {
      const int line = first_feature / kTileSize;
      const int input_tile = kTransposed ? line : 0;
      const int output_tile = kTransposed ? 0 : line * kSquareTiles;
      // `tile` is the output tile that this thread copies from, of the square's four.
      const auto source = [&](const void* array, int64_t row, int tile_bytes, int tile, int byte) {
        const int tiles_left = from.output_tiles - output_tile - tile;
        const int steps = kTransposed
                              ? (line < from.input_tiles) * ceil_div(tiles_left, kSquareTiles)
                              : (tiles_left > 0) * from.input_tiles;
        const int64_t offset = (row * from.output_tiles + output_tile) * tile_bytes + byte;
        return Source{keep_in_register(static_cast<const char*>(array) + offset),
                      unsigned(kTransposed ? kSquareTiles : from.output_tiles) * tile_bytes,
                      int(pinned(steps))};
      };
      const auto by_group = [&](const void* array, int tile_bytes) {
        const int row_bytes = kSquareTiles * tile_bytes, byte = 4 * thread_in_warpgroup();
        const int64_t row = matrix * from.groups + group_of(input_tile) + byte / row_bytes;
        return source(array, row, tile_bytes, byte % row_bytes / tile_bytes, byte % row_bytes);
      };
      constexpr int kBytes = sizeof(Square::codes_[0]);
      const int warp = thread_in_warpgroup() / kWarpSize, lane = threadIdx.x % kWarpSize;
      codes_ = source(from.codes, matrix * from.input_tiles + input_tile, kBytes, warp,
                      warp * kBytes + lane * kPackBytes);
      own_pack_ = pinned(warp * kBytes + lane * kPackBytes);
      own_word_ = pinned(4 * thread_in_warpgroup());
      scales_ = by_group(from.scales, kScalesPerTile * sizeof(Scale));
      if constexpr (Config::kHasZeroPoints) zero_points_ = by_group(from.zero_points, kTileOutputs);
    }

    __device__ void load_async(Square& to, int step) const {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        cp_async(reinterpret_cast<char*>(to.codes_[0][i]) + own_pack_,
                 codes_.at(step) + i * kWarpSize * kPackBytes, step < codes_.steps);
      }
      const auto load_by_group = [&](auto& array, const Source& source) {
        if (own_word_ >= sizeof(array)) return;
        cp_async_word(reinterpret_cast<char*>(array) + own_word_,
                      source.at(kTransposed ? step : group_of(step)), step < source.steps);
      };
      load_by_group(to.scales_, scales_);
      if constexpr (Config::kHasZeroPoints) load_by_group(to.zero_points_, zero_points_);
    }

   private:
    struct Source {
      const char* first;
      unsigned stride;
      int steps;

      __device__ const char* at(unsigned index) const { return first + uint64_t{index} * stride; }
    };

    __device__ static unsigned group_of(unsigned input_tile) {
      if constexpr (kGroupSize == 0) return 0;
      return kGroups > 1 ? input_tile * kGroups : input_tile / max(kGroupSize / kTileInputs, 1);
    }

    Source codes_, scales_, zero_points_;
    unsigned own_pack_, own_word_;  // Their offsets in bytes.
  };

  // The weights, with the outputs as rows.
  __device__ FragmentA<T, kTileSize> by_output(const Table& table, int term = 0) const {
    const int warp = thread_in_warpgroup() / kWarpSize;
    Values<Pack<uint32_t, 4>, kWords> packs;
#pragma unroll
    for (int i = 0; i < kWords; ++i) packs[i] = codes_[warp][i][threadIdx.x % kWarpSize];
    const auto words = bit_cast<Values<Values<uint32_t, kWords>, kSteps>>(packs);
    FragmentA<T, kTileSize> fragment;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      fragment.steps[step] = widened(table, words[step], warp, step, step, term);
    return fragment;
  }

  // The same with the inputs as rows. Each warp transposes its own step of all four tiles.
  __device__ FragmentA<T, kTileSize> by_input(const Table& table, int term) const {
    const int step = thread_in_warpgroup() / kWarpSize;
    FragmentA<T, kTileSize> fragment;
#pragma unroll
    for (int tile = 0; tile < kSquareTiles; ++tile) {
      const auto& pack = codes_[tile][step * kWords / 4][threadIdx.x % kWarpSize];
      Values<uint32_t, kWords> words;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = pack.words[step * kWords % 4 + i];
      const Pairs pairs = widened(table, words, tile, step, tile, term);
      fragment.steps[tile] = {movmatrix(pairs[0]), movmatrix(pairs[2]), movmatrix(pairs[1]),
                              movmatrix(pairs[3])};
    }
    return fragment;
  }

 private:
  __device__ static uint32_t as_pair(Scale scale) {
    if constexpr (std::is_same_v<Scale, uint8_t>) {  // It is an exponent.
      if (std::is_same_v<T, BFloat16>) return scale * twice(1 << kMantissaBits<T>);
      return pair_of<T>(__uint_as_float(uint32_t{scale} << 23));
    } else if constexpr (std::is_same_v<Scale, T> && kUnit<T, kFormat> == 0) {
      return twice(scale.bits);
    } else {
      return pair_of<T>(widen(scale) * (1 << -kUnit<T, kFormat>));
    }
  }

  __device__ Pairs widened(const Table& table, const Values<uint32_t, kWords>& words, int tile,
                           int step, int turn, int term) const {
    const int group = step * kGroups / kSteps;
    Values<uint32_t, 2> scales, rests = {}, offsets;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = tile * kTileOutputs + threadIdx.x % kWarpSize / 4 + 8 * half;
      const Scale scale = scales_[group][kScalesPerTile == 1 ? tile : output];
      scales[half] = as_pair(scale);
      if constexpr (Config::kTerms > 1 && !std::is_same_v<Scale, uint8_t>) {
        rests[half] = pair_of<T>(widen(scale) - widen(narrow<T>(widen(scale))));
      }
      offsets[half] = offset_of<T>(Config::kHasZeroPoints ? zero_points_[group][output] : 0);
    }
    Pairs pairs, level_rests = {};
    if constexpr (kFormat == Format::kNf4) {
      const auto look_up = [&](const NormalFloats<T>& floats) {
        return turn < Config::kShuffled ? floats.by_shuffles(words[0]) : floats.by_bytes(words[0]);
      };
      pairs = look_up(table.rounded);
      if constexpr (Config::kTerms > 1) level_rests = term ? look_up(table.rest) : level_rests;
    } else {
      pairs = levels<T, kFormat>(words, offsets);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t level = pairs[j], scale = scales[j % 2];
      pairs[j] = multiply_pairs<T>(level, scale);
      if (!term) continue;
      const uint32_t error = fma_pairs<T>(level, scale, pairs[j] ^ kSignBits);
      pairs[j] = fma_pairs<T>(level_rests[j], scale, fma_pairs<T>(level, rests[j % 2], error));
    }
    return pairs;
  }

  Pack<uint32_t, 4> codes_[kSquareTiles][kWords][kWarpSize];
  Scale scales_[kGroups][kSquareTiles * kScalesPerTile];
  int8_t zero_points_[kGroups][kTileSize];
};

}  // namespace jaxkern::quantized
