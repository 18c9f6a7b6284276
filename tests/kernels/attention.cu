// The tangent kernel of attention behind plain arguments, for the emulator. It runs the kernel's
// sm_80 build, on bfloat16 that is passed as its bits.
#define volatile(...) ("")
#define __builtin_assume(condition)

#include "support/numeric.h"
#define power_of_two exp2f

#include "attention/kernels.cuh"

using namespace jaxkern;

template <int PANELS>
__global__ void tangent(const uint16_t* queries, const uint16_t* keys, const int* lengths,
                        uint16_t* d_out, int t, int n, int d, int s, int k, int left, int right) {
  const auto* const q = reinterpret_cast<const BFloat16*>(queries);
  const auto* const kv = reinterpret_cast<const BFloat16*>(keys);
  const int rows = t * n * d, columns = s * k * d;
  attention_tangent_kernel<BFloat16, PANELS, PANELS == 1>(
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
