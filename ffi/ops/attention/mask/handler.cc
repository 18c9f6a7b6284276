// This is a call of its own so that XLA runs it once, for all passes and layers with one mask.

#include "xla/handler.h"
#include "ops/attention/mask/problem.h"
#include "ops/attention/read.h"
#include "runtime/instances.h"

namespace jaxkern::attention {
namespace {

void classify_mask(const Call& call, Stream stream) {
  const int slices = call.size("states", -4), heads = call.size("states", -3);
  const int rows = call.size("states", -2), columns = call.size("states", -1);
  const int queries = call.option<int64_t>("queries"), keys = call.option<int64_t>("keys");
  const int64_t words = sizeof(TileBits) / sizeof(int32_t);
  int32_t* const bits =
      call.whole<int32_t>("bits", {slices, heads, rows, columns, words}, kOptional);
  const ClassifyTiles p = {.mask = read_mask(call, slices, heads, queries, keys),
                           .slices = slices,
                           .heads = heads,
                           .queries = queries,
                           .keys = keys,
                           .query_tiles = rows,
                           .key_tiles = columns,
                           .states = call.whole<int32_t>("states", {slices, heads, rows, columns}),
                           .bits = reinterpret_cast<TileBits*>(bits)};
  const Instances instances(call, stream);
  const Instance kernel = instances["classify_tiles"];
  const int64_t tiles = int64_t{slices} * heads * rows * columns;
  kernel.launch({ceil_div(tiles * kWarpSize, kernel.setting("threads"))}, p);
}

const Registration<classify_mask> kClassify("jaxkern_attention_mask_tiles");

}  // namespace
}  // namespace jaxkern::attention
