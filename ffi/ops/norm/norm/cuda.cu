#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/norm/norm/kernels.cuh"
#include "ops/norm/norm/read.h"
#include "xla/handler.h"

namespace jaxkern::norm {
namespace {

// Packs of a row in each thread. With more, the gradient's column sums would not fit in registers.
constexpr int kHeldPacks = 4;
// With fewer threads, a row's loads would not fill the sectors that they touch.
constexpr int64_t kMinThreadsPerRow = 4;

template <class T>
bool is_packable(const Norm<T>& p) {
  return p.width % kPackSize<T> == 0 &&
         are_pack_aligned(p.x.data, p.tangent.data, p.out.data, p.weight.data, p.bias.data,
                          p.d_weight.data, p.d_bias.data, p.weight_sums.parts);
}

// Calls `body.operator()<Layout>(block)` with the fastest way to divide a row among threads.
template <Pass kPass, class T, class Body>
void dispatch_layout(const Norm<T>& p, Body body) {
  constexpr int kPack = kPackSize<T>;
  constexpr int kMaxThreads = kPass == Pass::kValue ? kNormValueThreads : kNormDerivativeThreads;
  // Larger blocks of short rows leave the gradient fewer column sums to write.
  constexpr int kSmallBlock = kPass == Pass::kGradient ? 256 : 128;
  // The derivatives have half the threads, so a float32 row of 16,384 needs twice the packs.
  constexpr int kMaxHeld = kPass == Pass::kValue ? kHeldPacks : kHeldPacks * sizeof(T) / 2;

  const int64_t packs = ceil_div(p.width, kPack), threads = ceil_div(packs, kHeldPacks);
  // Cache hints help the derivatives, and cost the value a few percent.
  const auto use = [&]<int kHeld, int kStride, bool kCacheHints = kPass != Pass::kValue>(
                       int64_t threads_per_row) {
    const dim3 block =
        row_block(std::max<int64_t>(threads_per_row, kStride), kMaxThreads, kSmallBlock);
    body.template operator()<RowLayout<kPack, kHeld, kStride, kCacheHints>>(block);
  };
  if constexpr (!std::is_same_v<T, double>) {  // Rare enough to get only the general kernel.
    const bool is_packed = is_packable(p);
    if (is_packed && threads <= kMinThreadsPerRow) {
      return use.template operator()<kHeldPacks, 1, false>(std::min(packs, kMinThreadsPerRow));
    }
    if (is_packed && threads <= kMaxThreads) return use.template operator()<kHeldPacks, 1>(threads);
    if (threads <= 2 * kMinThreadsPerRow) {
      return use.template operator()<kHeldPacks, kMinThreadsPerRow>(threads);
    }
    if (threads <= kMaxThreads) return use.template operator()<kHeldPacks, kWarpSize>(threads);
    if (is_packed && packs <= kMaxHeld * kMaxThreads) {
      return use.template operator()<kMaxHeld, 1>(ceil_div(packs, kMaxHeld));
    }
  }
  use.template operator()<0, kWarpSize>(std::max<int64_t>(packs, 2 * kWarpSize));
}

template <bool kCentered>
void value(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kValue);
    dispatch_layout<Pass::kValue>(p, [&]<class Layout>(dim3 block) {
      launch(norm_value_kernel<T, kCentered, Layout>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void tangent(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kTangent);
    dispatch_layout<Pass::kTangent>(p, [&]<class Layout>(dim3 block) {
      launch(norm_tangent_kernel<T, kCentered, Layout>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void gradient(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    Norm<T> p = read_norm<T>(call, Pass::kGradient);
    split_rows(p, call, 1);  // Finds the workspace, whose alignment decides the layout too.
    dispatch_layout<Pass::kGradient>(p, [&]<class Layout>(dim3 block) {
      const auto kernel = norm_gradient_kernel<T, kCentered, Layout>;
      const size_t shared_bytes = block.x * Weights<T, Layout>::kBytesPerThread;
      const int64_t resident = resident_blocks(kernel, block, shared_bytes);
      const int64_t one_wave = std::max<int64_t>(resident / p.batch.groups, 1);
      const int parts = split_rows(p, call, std::min(one_wave, ceil_div(p.batch.items, block.y)));
      launch(kernel, {p.batch.groups * parts, block, shared_bytes}, stream, p, parts);
    });
    reduce_partials(stream, p.weight_sums, p.bias_sums);
  });
}

const Registration<value<false>> kRmsValue("jaxkern_rms_norm_fwd");
const Registration<tangent<false>> kRmsTangent("jaxkern_rms_norm_jvp");
const Registration<gradient<false>> kRmsGradient("jaxkern_rms_norm_vjp", norm_gradient_workspace);
const Registration<value<true>> kLayerValue("jaxkern_layer_norm_fwd");
const Registration<tangent<true>> kLayerTangent("jaxkern_layer_norm_jvp");
const Registration<gradient<true>> kLayerGradient("jaxkern_layer_norm_vjp",
                                                  norm_gradient_workspace);

}  // namespace
}  // namespace jaxkern::norm
