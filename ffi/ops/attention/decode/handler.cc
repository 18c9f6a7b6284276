#include <algorithm>
#include <bit>

#include "ops/attention/decode/problem.h"
#include "ops/attention/repair/launch.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

// Many short blocks even out caches of unequal length, but each one writes a partial result.
constexpr int64_t kWantedBlocks = 2048;
constexpr int64_t kMinSplitKeys = 256;

struct DecodeMemory {
  int split_keys, splits;
  float *split_outs, *split_stats;
  RepairMemory repair;

  DecodeMemory(Scratch& scratch, Extent n, int64_t key_heads, int64_t value_width)
      : repair(scratch, n, false) {
    const int64_t blocks =
        n.items * key_heads * ceil_div(n.queries * n.heads / key_heads, kDecodeRows);
    const int64_t wanted = ceil_div(n.keys, ceil_div(kWantedBlocks, blocks));
    split_keys = std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted, kMinSplitKeys, kMaxSplitKeys));
    splits = ceil_div(n.keys, split_keys);
    const int64_t partials = splits == 1 ? 0 : n.items * n.queries * n.heads * splits;
    split_outs = scratch.take<float>(partials * value_width);
    split_stats = scratch.take<float>(partials * 2);
  }
};

int64_t workspace(const Sizes& sizes) {
  Scratch scratch;
  DecodeMemory(scratch, Extent::of(sizes), sizes.at("k"), sizes.at("v"));
  return scratch.words();
}

void decode(const Call& call, Stream stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T, T> problem = read_attention<T, T>(call);
    read_value_results(call, problem);
    Scratch scratch(call);
    const DecodeMemory memory(scratch, Extent::of(problem), problem.key_heads, problem.value_width);
    memory.repair.give_to(problem);
    const AttentionDecode<T> p = {problem, memory.split_keys, memory.splits, memory.split_outs,
                                  memory.split_stats};

    const Instances instances(call, stream);
    // XLA may pass a slice of a cache, at any alignment.
    const bool is_aligned = are_pack_aligned(p.query.data, p.key.data, p.value.data);
    instances[is_aligned ? "aligned" : "unaligned"].launch(
        {p.batch.size() * p.splits * p.key_heads * p.row_blocks()}, p);
    if (p.splits > 1) {
      const int64_t warps = std::min<int64_t>(ceil_div(p.splits, 4), kWarpSize);
      instances["merge_splits"].launch({.blocks = p.batch.size() * p.queries() * p.heads,
                                        .threads = warps * kWarpSize,
                                        .is_dependent = instances.can_launch_early},
                                       p);
    }
    if (instances.has("repair_rows")) repair(instances, problem, Pass::kValue);
  });
}

const Registration<decode> kDecode("jaxkern_decode_attention_fwd", workspace);

}  // namespace
}  // namespace jaxkern::attention
