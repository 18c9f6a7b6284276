#include "cuda/launch.cuh"
#include "ops/sampling/top_k/kernels.cuh"
#include "ops/sampling/top_k/read.h"
#include "xla/handler.h"

namespace jaxkern::sampling {
namespace {

constexpr int kMaxShortRow = 1024,
              kMaxShortRowK = 16;       // Past these, a pass for each rank costs too much.
constexpr int64_t kTargetBlocks = 256;  // About what a card runs at once.
constexpr int64_t kMinPiece = 8192;     // One load for each thread of a block.
constexpr int64_t kMinReduction = 8;    // Each round shrinks a row at least this much.
constexpr int kElementwiseThreads = 256;

int64_t pieces_for(int64_t rows, int64_t width, int64_t k) {
  const int64_t pieces =
      std::min(kTargetBlocks / rows, width / std::max(kMinPiece, kMinReduction * k));
  return std::max<int64_t>(pieces, 1);
}

// Two arrays of keys, which rounds and merges read and write in turn.
int64_t keys_per_buffer(int64_t rows, int64_t width, int64_t k) {
  const int64_t pieces = pieces_for(rows, width, k);
  return pieces > 1 || k > kMaxBlockSort ? rows * pieces * k : 0;
}

constexpr int kWordsInKey = sizeof(Key) / sizeof(float);

int64_t workspace(const Sizes& sizes) {
  const int64_t rows = sizes.at("groups") * sizes.at("items");
  return 2 * kWordsInKey * keys_per_buffer(rows, sizes.at("n"), sizes.at("k"));
}

template <class T>
void multi_round_select(const TopK<T>& p, const Call& call, cudaStream_t stream) {
  const int64_t rows = p.batch.size(), size = keys_per_buffer(rows, p.width, p.k);
  Key* to = reinterpret_cast<Key*>(call.workspace<Accum<T>>(2 * kWordsInKey * size).data());
  Key* from = to + size;
  const bool needs_merges = p.k > kMaxBlockSort;

  // Returns the number of pieces.
  const auto run_round = [&]<class Input>(Items<const Input> inputs, int width) {
    const unsigned pieces = pieces_for(rows, width, p.k);
    const unsigned useful_threads =
        std::max<int64_t>(width / pieces / 16, std::min(2 * p.k, kTopKThreads));
    const dim3 block(
        std::clamp<unsigned>(std::bit_ceil(useful_threads), 2 * kWarpSize, kTopKThreads));
    launch(top_k_round_kernel<T, Input>, {rows * pieces, block}, stream, p,
           {inputs, width, pieces, pieces > 1 || needs_merges ? to : nullptr});
    std::swap(from, to);
    return pieces;
  };
  for (int pieces = run_round(p.x, p.width); pieces > 1;) {
    const int width = pieces * p.k;
    pieces = run_round(Items<const Key>{from, p.batch.items * width, width}, width);
  }
  for (int64_t run = 1; needs_merges && run < p.k; run *= 2) {
    launch(top_k_merge_kernel<T>,
           {ceil_div(rows * p.k, kElementwiseThreads), dim3(kElementwiseThreads)}, stream, p, from,
           to, run);
    std::swap(from, to);
  }
}

void value(const Call& call, cudaStream_t stream) {
  dispatch_top_k(call, [&]<class T>(const TopK<T>& p) {
    if (p.width > kMaxShortRow || p.k > kMaxShortRowK) return multi_round_select(p, call, stream);
    const int64_t threads_per_row = std::max<int64_t>(ceil_div(p.width, kShortRowKeys), p.k);
    const dim3 block = row_block(threads_per_row, kTopKThreads);
    launch(top_k_short_kernel<T>, {ceil_div(p.batch.size(), block.y), block}, stream, p);
  });
}

template <Pass kPass>
void derivative(const Call& call, cudaStream_t stream) {
  dispatch_top_k_derivative(call, kPass, [&]<class T>(const TopKDerivative<T>& p) {
    const int64_t rows = p.batch.size();
    if (!p.is_gather) check_cuda(cudaMemsetAsync(p.to.data, 0, rows * p.width * sizeof(T), stream));
    launch(top_k_derivative_kernel<T>,
           {ceil_div(rows * p.k, kElementwiseThreads), dim3(kElementwiseThreads)}, stream, p);
  });
}

const Registration<value> kValue("jaxkern_top_k_fwd", workspace);
const Registration<derivative<Pass::kTangent>> kTangent("jaxkern_top_k_jvp");
const Registration<derivative<Pass::kGradient>> kGradient("jaxkern_top_k_vjp");

}  // namespace
}  // namespace jaxkern::sampling
