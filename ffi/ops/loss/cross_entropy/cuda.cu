#include "cuda/launch.cuh"
#include "ops/loss/cross_entropy/held.cuh"
#include "ops/loss/cross_entropy/kernels.cuh"
#include "ops/loss/cross_entropy/read.h"
#include "xla/handler.h"

namespace jaxkern::loss {
namespace {

// With many rows, few threads per row overlap one row's reduction with the loads of others.
constexpr int kThreadsPerBusyRow = 128;
constexpr int kMinHeldSlices = 3;  // Narrower rows are still in L2 for a second read.

template <class T>
dim3 block_for(const CrossEntropy<T>& p, int max_threads) {
  return row_block(ceil_div(p.width, kPackSize<T> * kPacksInFlight), max_threads);
}

template <class T>
LaunchConfig row_launch(const CrossEntropy<T>& p) {
  const bool fills_card =
      p.batch.size() * kThreadsPerBusyRow >= multiprocessor_count() * kLossThreads;
  const dim3 block = block_for(p, fills_card ? kThreadsPerBusyRow : kLossThreads);
  return {ceil_div(p.batch.size(), block.y), block};
}

// Whether each row of `other` starts as far into a pack as the same row of the logits does.
template <class T, class U>
bool has_same_alignment(const CrossEntropy<T>& p, const Items<U>& other) {
  const auto bytes =
      reinterpret_cast<intptr_t>(other.data) - reinterpret_cast<intptr_t>(p.logits.data);
  return bytes % kPackBytes == 0 &&
         (other.group_stride - p.logits.group_stride) % kPackSize<T> == 0;
}

void value(const Call& call, cudaStream_t stream) {
  dispatch_cross_entropy(call, Pass::kValue, [&]<bool kCapped, class T>(const CrossEntropy<T>& p) {
    launch(cross_entropy_value_kernel<T, kCapped>, row_launch(p), stream, p);
  });
}

template <bool kCapped, class T>
void launch_tangent(const CrossEntropy<T>& p, cudaStream_t stream) {
  launch(has_same_alignment(p, p.tangent) ? cross_entropy_tangent_kernel<T, kCapped, kPackSize<T>>
                                          : cross_entropy_tangent_kernel<T, kCapped, 1>,
         row_launch(p), stream, p);
}

void tangent(const Call& call, cudaStream_t stream) {
  dispatch_cross_entropy(call, Pass::kTangent,
                         [&]<bool kCapped>(const auto& p) { launch_tangent<kCapped>(p, stream); });
}

void gradient(const Call& call, cudaStream_t stream) {
  dispatch_cross_entropy(
      call, Pass::kGradient, [&]<bool kCapped, class T>(const CrossEntropy<T>& p) {
        const dim3 block = block_for(p, kThreadsPerBusyRow);
        const int piece_width = block.x * kPackSize<T> * kPacksInFlight;
        const int64_t pieces = ceil_div(p.width, piece_width);
        launch(has_same_alignment(p, p.gradient)
                   ? cross_entropy_gradient_kernel<T, kCapped, kPackSize<T>>
                   : cross_entropy_gradient_kernel<T, kCapped, 1>,
               {ceil_div(p.batch.size(), block.y) * pieces, block}, stream, p, pieces, piece_width);
      });
}

// False if the rows are narrow enough to be read twice, or too wide for a cluster.
template <bool kCapped, class T>
bool launch_held(const CrossEntropy<T>& value, const CrossEntropy<T>& p, cudaStream_t stream) {
  constexpr int kThreadWidth = HeldLayout<T>::kHeld * HeldLayout<T>::kPack;
  const auto kernel = cross_entropy_held_kernel<T, kCapped>;
  const int64_t fewest = ceil_div(p.width, kHeldThreads * kThreadWidth);
  if (fewest < kMinHeldSlices || fewest > kMaxClusterSize) return false;
  // Smaller blocks overlap their loads, reductions and stores better.
  const unsigned slices = kMaxClusterSize;
  const dim3 block = row_block(ceil_div(p.width, slices * kThreadWidth), kHeldThreads);
  if (!cluster_fits(kernel, block, slices)) return false;
  const int rows_ahead = resident_clusters(kernel, block, 0, slices) / 2;
  launch(kernel, {p.batch.size() * slices, block, 0, slices}, stream, value, p, slices, rows_ahead);
  return true;
}

template <Pass kPass>
void chunk(const Call& call, cudaStream_t stream) {
  dispatch_chunk(
      call, kPass,
      [&]<bool kCapped, class T>(const CrossEntropy<T>& value, const CrossEntropy<T>& p) {
        if constexpr (kPass == Pass::kGradient) {
          if (p.gradient.data != p.logits.data) {
            throw std::invalid_argument("d_logits must alias logits");
          }
          if constexpr (!std::is_same_v<T, double>) {
            if (launch_held<kCapped>(value, p, stream)) return;
          }
          // Many threads per row keep few rows in flight, so that they stay in L2.
          const dim3 block = block_for(p, kLossThreads / 2);
          launch(cross_entropy_in_place_kernel<T, kCapped>,
                 {ceil_div(p.batch.size(), block.y), block}, stream, value, p);
        } else {
          launch(cross_entropy_value_kernel<T, kCapped>, row_launch(value), stream, value);
          if constexpr (kPass == Pass::kTangent) launch_tangent<kCapped>(p, stream);
        }
      });
}

const Registration<value> kValue("jaxkern_cross_entropy_fwd");
const Registration<tangent> kTangent("jaxkern_cross_entropy_jvp");
const Registration<gradient> kGradient("jaxkern_cross_entropy_vjp");
const Registration<chunk<Pass::kValue>> kChunkValue("jaxkern_linear_cross_entropy_fwd");
const Registration<chunk<Pass::kTangent>> kChunkTangent("jaxkern_linear_cross_entropy_jvp");
const Registration<chunk<Pass::kGradient>> kChunkGradient("jaxkern_linear_cross_entropy_vjp");

}  // namespace
}  // namespace jaxkern::loss
