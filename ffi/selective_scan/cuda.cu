#include "selective_scan/backward.cuh"
#include "selective_scan/forward.cuh"
#include "selective_scan/read.h"
#include "support/handler.h"
#include "support/launch.cuh"
#include "support/partial_sums.cuh"

namespace jaxkern {
namespace {

constexpr int kUsualOwn = 4;  // States a thread. One is enough for up to 4 states a channel.
// Splitting time stops at this many blocks, which bounds the workspace on any card.
constexpr int64_t kMostSplitBlocks = 1024;
// Shorter chunks do not repay the launch that summarises them.
constexpr int64_t kLeastChunkTiles = 8;

struct Extent {
  int64_t items, steps, channels, states;

  int64_t strips() const { return ceil_div(channels, kStrip); }
  int64_t slabs() const { return ceil_div(states, kQuad * kUsualOwn); }
  int64_t blocks() const { return items * strips() * slabs(); }

  int64_t chunks_for(int64_t wanted_blocks) const {
    const int64_t chunks = std::min(wanted_blocks, kMostSplitBlocks) / blocks();
    return std::max<int64_t>(std::min(chunks, steps / (kLeastChunkTiles * kTileSteps)), 1);
  }
};

int64_t workspace(const Sizes& sizes) {
  const Extent e = {sizes.at("groups") * sizes.at("items"), sizes.at("t"), sizes.at("d"),
                    sizes.at("n")};
  const auto wanted = [&](auto... names) { return int64_t((sizes.count(names) + ...)); };
  const int64_t chunks = e.chunks_for(kMostSplitBlocks);
  const int64_t per_chunk = (chunks > 1 ? 2 : 0) + wanted("d_A");
  const int64_t per_slab = e.slabs() > 1 ? wanted("y", "d_y", "d_x", "d_dt") : 0;
  return e.items *
         (per_chunk * chunks * e.channels * e.states + per_slab * e.slabs() * e.steps * e.channels +
          wanted("d_B", "d_C") * e.strips() * e.steps * e.states);
}

// Splitting time costs a summary pass, about 60% more for the value and 15% for the gradient. It
// pays only when whole sequences leave much of the card idle.
template <class T>
Division<T> divide(SelectiveScan<T>& p, const Call& call, Pass pass) {
  const Extent e = {p.batch.size(), p.steps, p.channels, p.states};
  const bool is_gradient = pass == Pass::kGradient;
  const int64_t card = multiprocessors();
  const bool splits = is_gradient || e.blocks() <= card;
  const int resident = pass == Pass::kValue ? kValueBlocks : kDerivativeBlocks;
  const int64_t wanted = splits ? e.chunks_for(card * resident) : 1;

  Division<T> division = {static_cast<unsigned>(e.strips()), static_cast<unsigned>(e.slabs())};
  division.chunk_tiles = ceil_div(p.tiles, wanted);
  division.chunks = ceil_div(p.tiles, division.chunk_tiles);
  const auto over_states = [&](const Items<T>& total) {
    return PartialSums<T>{nullptr, total.data, e.items, e.slabs(), e.steps * e.channels};
  };
  division.first = over_states(is_gradient ? p.gradient.x : p.y);
  division.second = over_states(p.gradient.dt);
  p.gradient.A.count = p.batch.items * division.chunks;
  p.gradient.B.count = p.gradient.C.count = e.strips();

  Scratch<float> scratch(call);
  if (division.chunks > 1) {
    division.summaries = reinterpret_cast<float2*>(
        scratch.take(2 * e.items * division.chunks * e.channels * e.states));
  }
  if (e.slabs() > 1) scratch.place(division.first, division.second);
  scratch.place(p.gradient.A, p.gradient.B, p.gradient.C);
  return division;
}

template <Pass kPass, int kOwn, class T>
void launch_scan(const SelectiveScan<T>& p, const Division<T>& division, cudaStream_t stream) {
  const auto run = [&]<bool kSummary>() {
    const int64_t blocks =
        p.batch.size() * division.strips * division.slabs * (division.chunks - kSummary);
    if constexpr (kPass == Pass::kGradient) {
      launch(selective_scan_backward_kernel<T, kOwn, kSummary>, {blocks, kStripThreads}, stream, p,
             division);
    } else {
      launch(selective_scan_forward_kernel<T, kOwn, kPass == Pass::kTangent, kSummary>,
             {blocks, kStripThreads}, stream, p, division);
    }
  };
  if (division.chunks > 1) run.template operator()<true>();
  run.template operator()<false>();
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_selective_scan(call, kPass, [&](auto p) {
    const auto division = divide(p, call, kPass);
    p.states <= kQuad ? launch_scan<kPass, 1>(p, division, stream)
                      : launch_scan<kPass, kUsualOwn>(p, division, stream);
    if (division.slabs > 1) add_parts(stream, division.first, division.second);
    add_parts(stream, p.gradient.B, p.gradient.C);
    add_parts(stream, p.gradient.A);
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_selective_scan_fwd", workspace);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_selective_scan_jvp", workspace);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_selective_scan_vjp", workspace);

}  // namespace
}  // namespace jaxkern
