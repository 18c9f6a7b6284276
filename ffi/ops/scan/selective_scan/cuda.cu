#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/scan/selective_scan/backward.cuh"
#include "ops/scan/selective_scan/backward_summary.cuh"
#include "ops/scan/selective_scan/forward.cuh"
#include "ops/scan/selective_scan/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

// For a value with many states, whose partial sums would cost half as much as the scan.
constexpr int kMostStatesPerThread = 16;
// Splitting time stops at this many blocks, which bounds the workspace on any card.
constexpr int64_t kMaxSplitBlocks = 1024;
// With this many, a gradient's time is not worth splitting on a large card.
constexpr int64_t kEnoughBlocks = 256;
// Shorter chunks do not repay the launch that summarises them.
constexpr int64_t kMinChunkTiles = 8;
// The gradient runs in windows if its partial sums have over twice this many elements.
constexpr int64_t kWindowElements = 20 << 20;

struct Shape {
  int64_t items, steps, channels, states;
  Pass pass;

  int states_per_thread() const {
    constexpr int kMostStates = kThreadsPerChannel * kMostStatesPerThread;
    // At least three quarters of the states that such blocks have room for must exist.
    const bool fills_blocks = 4 * states >= 3 * ceil_div(states, kMostStates) * kMostStates;
    if (pass == Pass::kValue && fills_blocks) return kMostStatesPerThread;
    return states <= kThreadsPerChannel ? 1 : kCommonStatesPerThread;
  }
  int64_t channel_blocks() const { return ceil_div(channels, kBlockChannels); }
  int64_t all_slices() const { return ceil_div(states, kThreadsPerChannel * states_per_thread()); }
  int64_t max_chunks() const { return std::max<int64_t>(steps / (kMinChunkTiles * kTileSteps), 1); }
  // A block of the gradient takes several slices, as far as that leaves enough blocks.
  int slices() const {
    if (pass != Pass::kGradient) return 1;
    const int64_t spare = items * channel_blocks() * all_slices() * max_chunks() / kEnoughBlocks;
    return ceil_div(all_slices(),
                    ceil_div(all_slices(), std::clamp<int64_t>(spare, 1, kMaxSlices)));
  }
  int64_t state_blocks() const { return ceil_div(all_slices(), slices()); }
  int64_t blocks() const { return items * channel_blocks() * state_blocks(); }

  int64_t chunks_for(int64_t wanted_blocks) const {
    const int64_t chunks = std::min(wanted_blocks, kMaxSplitBlocks) / blocks();
    return std::clamp<int64_t>(chunks, 1, max_chunks());
  }

  // The partial sums of one step, for this many results that sum over states and over channels.
  int64_t parts_per_step(int over_states, int over_channels) const {
    return items * ((state_blocks() > 1 ? over_states * state_blocks() * channels : 0) +
                    over_channels * channel_blocks() * states);
  }

  // Of the gradient. Only sequences that fill a card as they are run in windows.
  int64_t window_steps() const {
    const int64_t per_step = parts_per_step(2, 2);
    if (blocks() < kEnoughBlocks || steps * per_step <= 2 * kWindowElements) return steps;
    const int64_t tiles = std::max(kWindowElements / (per_step * kTileSteps), kMinChunkTiles);
    return std::min(tiles * kTileSteps, steps);
  }
};

template <Pass kPass>
int64_t workspace(const Sizes& sizes) {
  const Shape e = {sizes.at("groups") * sizes.at("items"), sizes.at("t"), sizes.at("d"),
                   sizes.at("n"), kPass};
  const auto wanted = [&](auto... names) { return int64_t((sizes.count(names) + ...)); };
  const int64_t steps = kPass == Pass::kGradient ? e.window_steps() : e.steps;
  const int64_t chunks = steps < e.steps ? 1 : e.chunks_for(kMaxSplitBlocks);
  const int64_t per_chunk = (chunks > 1 ? 2 : 0) + wanted("d_A") + (steps < e.steps);
  return e.items * per_chunk * chunks * e.channels * e.states +
         steps * e.parts_per_step(wanted("y", "d_y", "d_x", "d_dt"), wanted("d_B", "d_C"));
}

// Splitting time costs a summary pass, about 60% more for the value and 15% for the gradient. It
// pays only when whole sequences leave much of the card idle.
template <class T>
WorkSplit<T> split_work(SelectiveScan<T>& p, Shape e, WorkspaceAllocator<float>& scratch) {
  const bool is_gradient = e.pass == Pass::kGradient;
  const int64_t steps = is_gradient ? e.window_steps() : e.steps;
  const int64_t multiprocessors = multiprocessor_count();
  const bool splits = is_gradient ? steps == e.steps : e.blocks() <= multiprocessors;
  const int resident = is_gradient
                           ? kResidentGradientBlocks
                           : resident_scan_blocks(e.pass == Pass::kValue, e.states_per_thread());
  const int64_t wanted = splits ? e.chunks_for(multiprocessors * resident) : 1;

  WorkSplit<T> split = {static_cast<unsigned>(e.channel_blocks()),
                        static_cast<unsigned>(e.state_blocks())};
  split.chunk_tiles = ceil_div(p.tiles, wanted);
  split.chunks = ceil_div(p.tiles, split.chunk_tiles);
  split.slices = e.slices();
  split.are_channels_aligned =
      p.channels % kPackSize<T> == 0 &&
      are_pack_aligned(p.in.x.data, p.in.dt.data, p.cotangent.y.data, p.saved.data);
  split.are_states_aligned =
      p.states % kPackSize<T> == 0 && are_pack_aligned(p.in.B.data, p.in.C.data);
  const auto over_states = [&](const Items<T>& total) {
    return PartialSums<T>{nullptr, total.data, e.items, e.state_blocks(), steps * e.channels};
  };
  split.first = over_states(is_gradient ? p.gradient.x : p.y);
  split.second = over_states(p.gradient.dt);
  p.gradient.A.count = p.batch.items * split.chunks;
  p.gradient.B.count = p.gradient.C.count = e.channel_blocks();
  p.gradient.B.width = p.gradient.C.width = steps * e.states;

  if (split.chunks > 1) {
    split.summaries =
        reinterpret_cast<float2*>(scratch.take(2 * e.items * split.chunks * e.channels * e.states));
  }
  if (e.state_blocks() > 1) scratch.allocate_parts(split.first, split.second);
  scratch.allocate_parts(p.gradient.A, p.gradient.B, p.gradient.C);
  return split;
}

// The blocks for `chunks` of each sequence.
template <class T>
LaunchConfig blocks_for(const SelectiveScan<T>& p, const WorkSplit<T>& split, int chunks,
                        size_t shared_bytes = 0) {
  return {p.batch.size() * split.channel_blocks * split.state_blocks * chunks, kBlockThreads,
          shared_bytes};
}

template <bool kTangent, int kStatesPerThread, class T>
void launch_forward(const SelectiveScan<T>& p, const WorkSplit<T>& split, cudaStream_t stream) {
  if (split.chunks > 1) {
    launch(selective_scan_forward_kernel<T, kStatesPerThread, kTangent, true>,
           blocks_for(p, split, split.chunks - 1), stream, p, split);
  }
  launch(selective_scan_forward_kernel<T, kStatesPerThread, kTangent, false>,
         blocks_for(p, split, split.chunks), stream, p, split);
}

template <class T>
void launch_backward(const SelectiveScan<T>& p, const WorkSplit<T>& split, Shape e,
                     cudaStream_t stream) {
  if (split.chunks > 1) {
    WorkSplit<T> by_slice = split;
    by_slice.slices = 1;
    by_slice.state_blocks = e.all_slices();
    launch(selective_scan_backward_summary_kernel<T>, blocks_for(p, by_slice, split.chunks - 1),
           stream, p, by_slice);
  }
  launch(e.states_per_thread() == 1 ? selective_scan_backward_kernel<T, OneState>
                                    : selective_scan_backward_kernel<T, TwoByTwo>,
         blocks_for(p, split, split.chunks, gradient_shared_bytes<T>(split.slices)), stream, p,
         split);
}

template <Pass kPass, class T>
void run(const SelectiveScan<T>& p, const WorkSplit<T>& split, Shape e, cudaStream_t stream) {
  constexpr bool kTangent = kPass == Pass::kTangent;
  if constexpr (kPass == Pass::kGradient) {
    launch_backward(p, split, e, stream);
  } else if (e.states_per_thread() == 1) {
    launch_forward<kTangent, 1>(p, split, stream);
  } else if (e.states_per_thread() == kCommonStatesPerThread) {
    launch_forward<kTangent, kCommonStatesPerThread>(p, split, stream);
  } else if constexpr (!kTangent) {
    launch_forward<false, kMostStatesPerThread>(p, split, stream);
  }
  if (split.state_blocks > 1) reduce_partials(stream, split.first, split.second);
  reduce_partials(stream, p.gradient.B, p.gradient.C);
}

// Last to first. Each leaves the gradient of the state before it in `carry`, for the next.
template <class T>
void run_gradient_in_windows(const SelectiveScan<T>& whole, const WorkSplit<T>& split, Shape e,
                             float* carry, cudaStream_t stream) {
  const int64_t length = e.window_steps(), state_size = e.channels * e.states;
  const Items<float> carried = {carry, whole.batch.items * state_size, state_size};
  for (int64_t first = (e.steps - 1) / length * length; first >= 0; first -= length) {
    const int64_t steps = std::min(length, e.steps - first);
    const auto narrow_to_window = [&](auto& sums, int64_t columns) {
      if (sums) sums.total += first * columns;
      sums.width = steps * columns;
      sums.gap = (e.steps - steps) * columns;
    };
    SelectiveScan<T> p = whole;
    WorkSplit<T> window = split;
    window.first_tile = first / kTileSteps;
    window.chunk_tiles = length / kTileSteps;
    narrow_to_window(window.first, e.channels);
    narrow_to_window(window.second, e.channels);
    narrow_to_window(p.gradient.B, e.states);
    narrow_to_window(p.gradient.C, e.states);
    if (first + steps < e.steps) p.cotangent.state = {carry, carried.group_stride, state_size};
    if (first > 0) p.gradient.initial = carried;
    run<Pass::kGradient>(p, window, e, stream);
  }
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_selective_scan(call, kPass, [&](auto p) {
    const Shape e = {p.batch.size(), p.steps, p.channels, p.states, kPass};
    WorkspaceAllocator<float> scratch(call);
    const auto split = split_work(p, e, scratch);
    if (kPass == Pass::kGradient && e.window_steps() < e.steps) {
      run_gradient_in_windows(p, split, e, scratch.take(e.items * e.channels * e.states), stream);
    } else {
      run<kPass>(p, split, e, stream);
    }
    reduce_partials(stream, p.gradient.A);
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_selective_scan_fwd",
                                                workspace<Pass::kValue>);
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_selective_scan_jvp",
                                                    workspace<Pass::kTangent>);
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_selective_scan_vjp",
                                                      workspace<Pass::kGradient>);

}  // namespace
}  // namespace jaxkern::scan
