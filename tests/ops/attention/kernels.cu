// The sm_80 build of the tangent kernel behind plain arguments. bfloat16 is passed as its bits.
#include "emulation.h"
#include "ops/attention/tangent/kernels.cuh"

using namespace jaxkern;

template <int TILES>
__global__ void tangent(const uint16_t* queries, const uint16_t* keys, const int* lengths,
                        uint16_t* d_out, int t, int n, int d, int s, int k, int left, int right) {
  const auto* const q = reinterpret_cast<const BFloat16*>(queries);
  const auto* const kv = reinterpret_cast<const BFloat16*>(keys);
  const int rows = t * n * d, columns = s * k * d;
  attention_tangent_kernel<BFloat16, TILES, TILES == 1>(
      {.batch = {1, 1},
       .queries = t,
       .keys = s,
       .heads = n,
       .key_heads = k,
       .width = d,
       .left = left,
       .right = right,
       .scale = 1 / sqrtf(d),
       .query = {q},
       .key = {kv},
       .value = {kv + columns},
       .out = {q + 2 * rows},
       .d_query = {q + rows},
       .d_key = {kv + 2 * columns},
       .d_value = {kv + 3 * columns},
       .query_length = {lengths},
       .key_length = {lengths + 1},
       .d_out = {reinterpret_cast<BFloat16*>(d_out)}});
}
