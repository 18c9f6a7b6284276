// The grouped GEMM's pipeline, with consumers that scale each step.
//
// Hopper's FP8 sums keep about 14 bits. So a consumer multiplies one step for half of its columns,
// and adds that to its float32 total, times the scales. Meanwhile it is the other consumer's turn
// on the tensor cores. No registers are left to hold a result, so it is written before the next
// task starts.
//
// In the last form every column has its own scale. Those pass through the consumer's staging tiles.
#pragma once

#include "ops/experts/fp8/problem.h"
#include "ops/experts/grouped_gemm/kernels.cuh"

namespace jaxkern::experts {

// A thread's scales, one step after another: of its two rows, and of a column in each half.
template <class Config>
class ScaleReader {
  static constexpr bool kSumsRows = Config::kForm == Form::kRhs;

 public:
  struct Scales {
    Values<float, 2> rows, columns;
  };

  __device__ ScaleReader(const Fp8Gemm<typename Config::Result>& p, ResultTile tile) : p_(p) {
    const GroupBounds& groups = p.gemm.schedule.groups;
    const int rows = p.gemm.out.rows, columns = p.gemm.out.columns;
    const int row = tile.row + Accumulator<kHalfColumns>::row_in_warpgroup(0);
    const int column = tile.column + kSumsRows * thread_in_warpgroup();
    bool is_empty = false;
    if constexpr (kSumsRows) {
      const Position at = {tile.matrix / groups.groups, 0};
      const RowSpan span = groups.of(at, tile.matrix % groups.groups);
      const int64_t step = span.start / kFp8Step;
      a_ = p.a_scales[at] + step * p.a_scale_stride + row;
      b_ = p.b_scales[at] + step * columns + column;
      is_empty = span.size == 0;
    } else {
      const Position at = groups.batch.locate(tile.matrix);
      a_ = p.a_scales[at] + row;
      b_ = p.b_scales[{at.group, tile.group}] + column;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      has_row_[i] = !is_empty && tile.first_row <= row + 8 * i && row + 8 * i < rows;
      has_column_[i] = !is_empty && column + i * half_stride_of<Config>(p.gemm.out) < columns;
    }
  }

  __device__ Scales next() {
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales.rows[i] = has_row_[i] ? __ldg(a_ + 8 * i) : 0;
      scales.columns[i] = has_column_[i] ? __ldg(b_ + i * half_stride_of<Config>(p_.gemm.out)) : 0;
    }
    a_ += p_.a_scale_stride;
    b_ += p_.gemm.out.columns;
    return scales;
  }

 private:
  const Fp8Gemm<typename Config::Result>& p_;
  const float *a_, *b_;
  bool has_row_[2], has_column_[2];
};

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
      const auto [of_rows, of_columns] = next;
      if (step + 1 < tile.steps) next = reader.next();
      float* const by_column = static_cast<float*>(staging) + step % 2 * kBlockColumns;
#pragma unroll
      for (int half = 0; half < 2 * kSumsRows; ++half) {
        by_column[half * kHalfColumns + thread_in_warpgroup()] = of_columns[half];
      }
      pipeline.wait();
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
#pragma unroll
        for (int i = 0; i < Part::kCount; i += 2) {
          float2 pair = {of_columns[half], of_columns[half]};
          if constexpr (kSumsRows) {
            pair = *reinterpret_cast<const float2*>(by_column + half * kHalfColumns +
                                                    Part::first_column() + Part::offset(i));
          }
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            total.at(row, half * Part::kCount + i) += of_rows[row] * pair.x * part.at(row, i);
            total.at(row, half * Part::kCount + i + 1) +=
                of_rows[row] * pair.y * part.at(row, i + 1);
          }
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
