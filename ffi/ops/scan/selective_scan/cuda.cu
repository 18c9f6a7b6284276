#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/scan/selective_scan/backward.cuh"
#include "ops/scan/selective_scan/forward.cuh"
#include "ops/scan/selective_scan/read.h"
#include "xla/handler.h"

namespace jaxkern {
namespace {

constexpr int kCommonStatesPerThread = 4;  // One is enough for up to 4 states per channel.
// Splitting time stops at this many blocks, which bounds the workspace on any card.
constexpr int64_t kMaxSplitBlocks = 1024;
// Shorter chunks do not repay the launch that summarises them.
constexpr int64_t kMinChunkTiles = 8;

struct Shape {
  int64_t items, steps, channels, states;

  int64_t channel_blocks() const { return ceil_div(channels, kBlockChannels); }
  int64_t state_blocks() const {
    return ceil_div(states, kThreadsPerChannel * kCommonStatesPerThread);
  }
  int64_t blocks() const { return items * channel_blocks() * state_blocks(); }

  int64_t chunks_for(int64_t wanted_blocks) const {
    const int64_t chunks = std::min(wanted_blocks, kMaxSplitBlocks) / blocks();
    return std::max<int64_t>(std::min(chunks, steps / (kMinChunkTiles * kTileSteps)), 1);
  }
};

int64_t workspace(const Sizes& sizes) {
  const Shape e = {sizes.at("groups") * sizes.at("items"), sizes.at("t"), sizes.at("d"),
                   sizes.at("n")};
  const auto wanted = [&](auto... names) { return int64_t((sizes.count(names) + ...)); };
  const int64_t chunks = e.chunks_for(kMaxSplitBlocks);
  const int64_t per_chunk = (chunks > 1 ? 2 : 0) + wanted("d_A");
  const int64_t per_slab = e.state_blocks() > 1 ? wanted("y", "d_y", "d_x", "d_dt") : 0;
  return e.items * (per_chunk * chunks * e.channels * e.states +
                    per_slab * e.state_blocks() * e.steps * e.channels +
                    wanted("d_B", "d_C") * e.channel_blocks() * e.steps * e.states);
}

// Splitting time costs a summary pass, about 60% more for the value and 15% for the gradient. It
// pays only when whole sequences leave much of the card idle.
template <class T>
WorkSplit<T> split_work(SelectiveScan<T>& p, const Call& call, Pass pass) {
  const Shape e = {p.batch.size(), p.steps, p.channels, p.states};
  const bool is_gradient = pass == Pass::kGradient;
  const int64_t multiprocessors = multiprocessor_count();
  const bool splits = is_gradient || e.blocks() <= multiprocessors;
  const int resident = pass == Pass::kValue ? kValueBlocks : kDerivativeBlocks;
  const int64_t wanted = splits ? e.chunks_for(multiprocessors * resident) : 1;

  WorkSplit<T> split = {static_cast<unsigned>(e.channel_blocks()),
                        static_cast<unsigned>(e.state_blocks())};
  split.chunk_tiles = ceil_div(p.tiles, wanted);
  split.chunks = ceil_div(p.tiles, split.chunk_tiles);
  const auto over_states = [&](const Items<T>& total) {
    return PartialSums<T>{nullptr, total.data, e.items, e.state_blocks(), e.steps * e.channels};
  };
  split.first = over_states(is_gradient ? p.gradient.x : p.y);
  split.second = over_states(p.gradient.dt);
  p.gradient.A.count = p.batch.items * split.chunks;
  p.gradient.B.count = p.gradient.C.count = e.channel_blocks();

  WorkspaceAllocator<float> scratch(call);
  if (split.chunks > 1) {
    split.summaries =
        reinterpret_cast<float2*>(scratch.take(2 * e.items * split.chunks * e.channels * e.states));
  }
  if (e.state_blocks() > 1) scratch.allocate_parts(split.first, split.second);
  scratch.allocate_parts(p.gradient.A, p.gradient.B, p.gradient.C);
  return split;
}

template <Pass kPass, int kStatesPerThread, class T>
void launch_scan(const SelectiveScan<T>& p, const WorkSplit<T>& split, cudaStream_t stream) {
  const auto run = [&]<bool kSummary>() {
    const int64_t blocks =
        p.batch.size() * split.channel_blocks * split.state_blocks * (split.chunks - kSummary);
    if constexpr (kPass == Pass::kGradient) {
      launch(selective_scan_backward_kernel<T, kStatesPerThread, kSummary>, {blocks, kBlockThreads},
             stream, p, split);
    } else {
      launch(selective_scan_forward_kernel<T, kStatesPerThread, kPass == Pass::kTangent, kSummary>,
             {blocks, kBlockThreads}, stream, p, split);
    }
  };
  if (split.chunks > 1) run.template operator()<true>();
  run.template operator()<false>();
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_selective_scan(call, kPass, [&](auto p) {
    const auto split = split_work(p, call, kPass);
    if (p.states <= kThreadsPerChannel) {
      launch_scan<kPass, 1>(p, split, stream);
    } else {
      launch_scan<kPass, kCommonStatesPerThread>(p, split, stream);
    }
    if (split.state_blocks > 1) reduce_partials(stream, split.first, split.second);
    reduce_partials(stream, p.gradient.B, p.gradient.C);
    reduce_partials(stream, p.gradient.A);
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_selective_scan_fwd", workspace);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_selective_scan_jvp", workspace);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_selective_scan_vjp", workspace);

}  // namespace
}  // namespace jaxkern
