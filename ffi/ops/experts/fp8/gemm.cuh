// The grouped GEMM's pipeline, with consumers that scale each step.
//
// Hopper's FP8 sums keep about 14 bits. So a consumer multiplies one step for half of its columns,
// and adds that to its float32 total, times the scales. Meanwhile it is the other consumer's turn
// on the tensor cores. No registers are left to hold a result, so it is written before the next
// task starts.
//
// In the last form every column has its own scale, which makes a step a third slower. So the
// rounding gives a tile's columns the same one where it can, and each warp looks whether it did.
// Otherwise the scales pass through the consumer's staging tiles.
#pragma once

#include "ops/experts/fp8/problem.h"
#include "ops/experts/grouped_gemm/kernels.cuh"

namespace jaxkern::experts {

// A thread's scales, one step after another: of its two rows, and of some columns in each half.
template <class Config>
class ScaleReader {
  static constexpr bool kSumsRows = Config::kForm == Form::kRhs;

 public:
  // In the last form a warp has all of a half's: lane i has pair i of each of its two tiles.
  using OfHalf = Values<float, kSumsRows ? 4 : 1>;
  struct Scales {
    Values<float, 2> rows;
    OfHalf columns[2];
  };

  __device__ ScaleReader(const Fp8Gemm<typename Config::Result>& p, ResultTile tile) : p_(p) {
    const GroupBounds& groups = p.gemm.schedule.groups;
    Position at;
    if constexpr (kSumsRows) {
      at = {tile.matrix / groups.groups, 0};
      const RowSpan span = groups.of(at, tile.matrix % groups.groups);
      const int64_t step = span.size ? span.start / kFp8Step : 0;
      a_ = p.a_scales[at] + step * p.a_scale_stride;
      b_ = p.b_scales[at] + step * p.gemm.out.columns;
      has_steps_ = span.size > 0;
    } else {
      at = groups.batch.locate(tile.matrix);
      a_ = p.a_scales[at];
      b_ = p.b_scales[{at.group, tile.group}];
    }
    column_ = tile.column + kSumsRows * 2 * (threadIdx.x % kWarpSize);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = tile.row + Accumulator<kHalfColumns>::row_in_warpgroup(i);
      rows_[i] = has_steps_ && tile.first_row <= row && row < p.gemm.out.rows ? row : -1;
      if (Config::kGathersRows && rows_[i] >= 0) {
        const unsigned source = p.gemm.sources[at][row];
        rows_[i] = source < p.gemm.a.rows ? source : -1;
      }
    }
  }

  // Loads that are started together are waited for together, a step later.
  __device__ Scales next() {
    const Scales scales = {{of_row(0), of_row(1)}, {of_columns(0), of_columns(1)}};
    a_ += p_.a_scale_stride;
    b_ += p_.gemm.out.columns;
    return scales;
  }

 private:
  __device__ float of_row(int i) const { return rows_[i] < 0 ? 0 : __ldg(a_ + rows_[i]); }

  __device__ OfHalf of_columns(int half) const {
    const int columns = p_.gemm.out.columns;
    const int column = column_ + half * half_stride_of<Config>(p_.gemm.out);
    if constexpr (kSumsRows) {
      if (!has_steps_) return {};
      const auto pair = [&](int first) {
        return __ldg(reinterpret_cast<const float2*>(b_ + min(first, columns - 2)));
      };
      const float2 first = pair(column), second = pair(column + kTileSize);
      return {first.x, first.y, second.x, second.y};
    } else {
      return {column < columns ? __ldg(b_ + column) : 0};
    }
  }

  const Fp8Gemm<typename Config::Result>& p_;
  const float *a_, *b_;
  int rows_[2], column_;
  bool has_steps_ = true;
};

__device__ inline bool are_equal_in_warp(float a, float b, float c, float d) {
  const float first = __shfl_sync(kFullMask, a, 0);
  return __all_sync(kFullMask, (a == first) & (b == first) & (c == first) & (d == first));
}

// One for each warp of a warpgroup. An array would be put in local memory.
__device__ inline float of_warp(float a, float b, float c, float d) {
  const bool is_odd = threadIdx.x & kWarpSize;
  return threadIdx.x & 2 * kWarpSize ? (is_odd ? d : c) : (is_odd ? b : a);
}

// Where the scales of a pair of columns wait, so that two of a thread's pairs are one pack.
__device__ inline int place_of_pair(int pair) { return pair / 8 * 8 + pair % 4 * 2 + pair % 8 / 4; }

template <class Config>
struct Fp8Output : Config {
  using T = typename Config::Result;
};

template <class Config>
__device__ void consume_fp8(const Fp8Gemm<typename Config::Result>& p,
                            const GemmMemory<Config>& shared, int consumer) {
  constexpr bool kSumsRows = Config::kForm == Form::kRhs;
  constexpr bool kTakesTurns = Config::kConsumers == 2;
  using Part = Accumulator<kHalfColumns>;
  Pipeline pipeline(shared.barriers, shared.kStages);
  void* const staging = shared.tiles + consumer * kStagingTiles;

  if (kTakesTurns && consumer == 1) give_turn(0);
  for_each_tile(p.gemm, shared, pipeline, consumer, [&](ResultTile tile) {
    ScaleReader<Config> reader(p, tile);
    Accumulator<kBlockColumns> total = {};
    auto next = reader.next();
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
      const Values<float, 2> of_rows = next.rows,
                             of_halves = {next.columns[0][0], next.columns[1][0]};
      bool has_own_scales[2] = {};
      float2* const by_column = static_cast<float2*>(staging) + step % 2 * kBlockColumns / 2;
      if constexpr (kSumsRows) {
        const auto [a, b, c, d] = next.columns[0].at;
        const auto [e, f, g, h] = next.columns[1].at;
        has_own_scales[0] = !are_equal_in_warp(a, b, c, d);
        has_own_scales[1] = !are_equal_in_warp(e, f, g, h);
        by_column[place_of_pair(thread_in_warpgroup())] = {of_warp(a, c, e, g),
                                                           of_warp(b, d, f, h)};
      }
      if (step + 1 < tile.steps) next = reader.next();
      pipeline.wait();
      if (Config::kGathersRows) fence_async_proxy();  // cp.async writes through the generic proxy.
      const int stage = pipeline.stage();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Part part;
        if (kTakesTurns) take_turn(consumer);
        gemm_commit(
            [&] {
              gemm<Major::kK, Major::kK>(part, shared.a(stage) + consumer,
                                         shared.b(stage) + 2 * half, false);
            },
            part);
        if (kTakesTurns) give_turn(1 - consumer);
        if (!kTakesTurns && kSumsRows && half == 0) warpgroup_sync();
        gemm_wait<0>(part);
        if (half == 1) release_stage(p.gemm, shared, stage);
        if (has_own_scales[half]) {
          const float4* const fours =
              reinterpret_cast<float4*>(by_column + half * kHalfColumns / 2);
#pragma unroll
          for (int i = 0; i < Part::kCount; i += 4) {
            const auto scales = bit_cast<Values<float, 4>>(fours[i + threadIdx.x % 4]);
#pragma unroll
            for (int j = 0; j < 8; ++j) part.at(j % 2, i + j / 2) *= scales[j / 2];
          }
        }
        const float common = has_own_scales[half] ? 1 : of_halves[half];
#pragma unroll
        for (int i = 0; i < 2 * Part::kCount; ++i) {
          total.at(i % 2, half * Part::kCount + i / 2) +=
              of_rows[i % 2] * common * part.at(i % 2, i / 2);
        }
        fence_operands(total);  // Or the sums would wait, and both parts would need registers.
      }
    }
    if (kSumsRows) warpgroup_sync();
    Epilogue<Fp8Output<Config>> epilogue(
        p.gemm.out, p.gemm.schedule.groups.batch,
        static_cast<SquareTile<typename Config::Result>*>(staging));
    epilogue.start(total, tile);
    while (!epilogue.is_finished()) epilogue.step();
  });
  if (kTakesTurns && consumer == 0) take_turn(0);
}

template <class Config>
constexpr Block kFp8GemmBlock = kGroupedGemmBlock<Config>;

template <class Config>
JAXKERN_KERNEL fp8_gemm(const Fp8Gemm<typename Config::Result>& p) {
  run_pipeline<Config, 40>(p.gemm, [&](const GemmMemory<Config>& shared, int consumer) {
    consume_fp8<Config>(p, shared, consumer);
  });
}

}  // namespace jaxkern::experts
