// The kernels for sm_80 behind plain arguments. bfloat16 is passed as its bits.
#include "emulation.h"
#include "ops/attention/decode/kernels.cuh"
#include "ops/attention/repair/kernels.cuh"

using namespace jaxkern;

template <int TILES>
__global__ void decode(const uint16_t* query, const uint16_t* keys, const int* lengths,
                       const int* offsets, const float* sinks, uint16_t* out, float* scratch, int b,
                       int n, int d, int s, int k, int chunk, int merges) {
  const auto* const kv = reinterpret_cast<const BFloat16*>(keys);
  const int splits = ceil_div(s, chunk);
  const AttentionDecode<BFloat16> p = {
      .batch = {1, b},
      .keys = s,
      .heads = n,
      .key_heads = k,
      .width = d,
      .left = 70,
      .right = s,
      .scale = 1 / sqrtf(d),
      .softcap = 2,
      .query = {reinterpret_cast<const BFloat16*>(query), 0, n * d},
      .key = {kv, 0, s * k * d},
      .value = {kv + b * s * k * d, 0, s * k * d},
      .key_length = {lengths, 0, 1},
      .offset = {offsets, 0, 1},
      .sinks = {sinks},
      .out = {reinterpret_cast<BFloat16*>(out), 0, n * d},
      .split_keys = chunk,
      .splits = splits,
      .split_outs = scratch,
      .split_stats = reinterpret_cast<SplitStats*>(scratch + b * n * splits * d)};
  if (!merges) attention_decode_kernel<BFloat16, TILES, TILES == 1>(p);
  if (merges) attention_merge_kernel(p);
}

// The repair kernels in the order of their launches, by `phase`. All of them work in place.
__global__ void repair(const uint16_t* queries, const uint16_t* keys, const float* bias,
                       const bool* mask, uint16_t* by_query, uint16_t* by_key, uint16_t* d_bias,
                       float* scratch, int b, int t, int n, int d, int s, int k, int phase) {
  const auto* const q = reinterpret_cast<const BFloat16*>(queries);
  const auto* const kv = reinterpret_cast<const BFloat16*>(keys);
  auto* const out = reinterpret_cast<BFloat16*>(by_query);
  auto* const d_kv = reinterpret_cast<BFloat16*>(by_key);
  const int rows = t * n * d, columns = s * k * d;
  const AttentionRepair<BFloat16> p = {
      .sequences = b,
      .queries = t,
      .keys = s,
      .heads = n,
      .key_heads = k,
      .width = d,
      .left = 999,
      .right = 20,
      .scale = 1 / sqrtf(d),
      .query = {q, rows},
      .key = {kv, columns},
      .value = {kv + b * columns, columns},
      .d_out = {q + b * rows, rows},
      .bias = {bias, 0, true},
      .mask = {mask, t * s},
      .bias_strides = {0, s, 1},
      .mask_strides = {0, s, 1},
      .out = {out, rows},
      .logsumexp = {scratch, n * t},
      .d_query = {out + b * rows, rows},
      .d_key = {d_kv, columns},
      .d_value = {d_kv + b * columns, columns},
      .d_bias = {reinterpret_cast<BFloat16*>(d_bias)},
      .bias_heads = 1,
      .stats = reinterpret_cast<RowStats*>(scratch + b * n * t),
      .flags = reinterpret_cast<RepairFlags*>(scratch + 3 * b * n * t)};
  if (phase == 0) repair_output_kernel(p);
  if (phase == 1) repair_d_query_kernel(p);
  if (phase == 2) repair_d_key_value_kernel(p);
  if (phase == 3 && threadIdx.y == 0) repair_d_bias_kernel(p);
}
