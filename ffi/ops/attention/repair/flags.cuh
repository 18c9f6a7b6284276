// Flags the rows of a result that the repair must compute again, and zeroes those whose window is
// empty. A warp takes the 16 rows of a flag, with eight lanes for each of four rows at a time.
#pragma once

#include "cuda/template.cuh"
#include "ops/attention/repair/problem.h"

namespace jaxkern::attention {

template <class Config>
constexpr Block kFlagRowsBlock = {.threads = 256};

template <class Config>
JAXKERN_KERNEL flag_rows(const RepairRows<typename Config::T, typename Config::T>& operands) {
  using T = typename Config::T;
  constexpr int kSize = kPackSize<T>, kRowsAtOnce = kWarpSize / kPacksPerTileRow;
  const auto& [p, visibility, pass, heads] = operands;
  const int rows = visibility.rows.count, lane = threadIdx.x % kWarpSize;
  // Neighbouring warps read neighbouring heads.
  const int64_t warp = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  const int head = warp % heads, head_flags = ceil_div(rows, kRowsPerFlag);
  const int flag = warp / heads % head_flags;
  const int64_t item = warp / heads / head_flags;
  if (item >= p.batch.size()) return;
  const Position at = p.batch.locate(item);
  const RowWindow window = visibility.window(at);
  const auto row_of = [&](int i) { return flag * kRowsPerFlag + i + lane / kPacksPerTileRow; };
  const auto is_empty = [&](int row) { return window.begin(row) >= window.end(row); };

  Values<float, kRowsPerFlag / kRowsAtOnce> checks = {};  // 0, or NaN.
  const auto check = [&](Items<T> array, int width) {
    for (int column = lane % kPacksPerTileRow * kSize; column < width; column += kTileSize) {
      const auto pack = [&](int row) {
        return reinterpret_cast<uint4*>(array[at] + (int64_t{row} * heads + head) * width + column);
      };
#pragma unroll
      for (int i = 0; i < kRowsPerFlag; i += kRowsAtOnce) {
        const uint4 words = is_empty(row_of(i)) ? uint4{} : *pack(row_of(i));
        for (const float x : bit_cast<Pack<T, kSize>>(words).values().at) {
          checks[i / kRowsAtOnce] = fmaf(x, 0, checks[i / kRowsAtOnce]);
        }
      }
      for (int i = 0; i < kRowsPerFlag; i += kRowsAtOnce) {
        if (row_of(i) < rows && is_empty(row_of(i))) *pack(row_of(i)) = {};
      }
    }
  };
  if (pass == Pass::kValue) {
    check(p.out, p.value_width);
  } else {
    check(rows_are_keys(pass) ? p.d_key : p.d_query, p.key_width);
    if (rows_are_keys(pass)) check(p.d_value, p.value_width);
  }

  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerFlag; i += kRowsAtOnce) {
    const int row = row_of(i);
    bool is_wrong = checks[i / kRowsAtOnce] != 0;
    if (!rows_are_keys(pass) && p.logsumexp && row < rows && lane % kPacksPerTileRow == 0) {
      float& logsumexp = p.logsumexp[at][p.query_index(head, row)];
      if (pass != Pass::kValue) is_wrong |= is_extreme(logsumexp);
      if (pass == Pass::kValue && is_empty(row) && !p.sinks) logsumexp = -INFINITY;
    }
    bits |= unsigned{is_wrong} << row % kRowsPerFlag;
  }
  bits = __reduce_or_sync(kFullMask, bits);
  if (lane == 0) p.flags[(item * heads + head) * operands.flags_per_head() + flag] = bits;
}

}  // namespace jaxkern::attention
