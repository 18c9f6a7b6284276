#include "norm/kernels.cuh"
#include "norm/read.h"
#include "support/handler.h"
#include "support/launch.cuh"
#include "support/partial_sums.cuh"

namespace jaxkern {
namespace {

// What a thread holds of a row: as much as leaves the gradient's column sums room in registers.
constexpr int kHeldPacks = 4;
// The smallest team whose loads still fill the sectors that they touch.
constexpr int64_t kNarrowTeam = 4;

template <class T>
bool is_packable(const Norm<T>& p) {
  return p.width % kPackSize<T> == 0 &&
         are_pack_aligned(p.x.data, p.direction.data, p.out.data, p.weight.data, p.bias.data,
                          p.d_weight.data, p.d_bias.data, p.weight_sums.parts);
}

// Calls `body.operator()<Share>(block)` with the fastest way to share the rows among threads.
template <Pass kPass, class T, class Body>
void dispatch_share(const Norm<T>& p, Body body) {
  constexpr int kPack = kPackSize<T>;
  constexpr int kMostThreads = kPass == Pass::kValue ? kNormValueThreads : kNormDerivativeThreads;
  // Larger blocks of small teams leave the gradient fewer column sums to write.
  constexpr int kSmallBlock = kPass == Pass::kGradient ? 256 : 128;
  // Half the threads reach a float32 row of 16,384 only by holding twice as much.
  constexpr int kMostHeld = kPass == Pass::kValue ? kHeldPacks : kHeldPacks * sizeof(T) / 2;

  const int64_t packs = ceil_div(p.width, kPack), threads = ceil_div(packs, kHeldPacks);
  // Hints to the caches help the derivatives, and cost the value a few percent.
  const auto use = [&]<int kHeld, int kSpread, bool kHinted = kPass != Pass::kValue>(int64_t team) {
    const dim3 block = team_block(std::max<int64_t>(team, kSpread), kMostThreads, kSmallBlock);
    body.template operator()<Share<kPack, kHeld, kSpread, kHinted>>(block);
  };
  if constexpr (!std::is_same_v<T, double>) {  // Rare enough to get only the general kernel.
    const bool is_packed = is_packable(p);
    if (is_packed && threads <= kNarrowTeam) {
      return use.template operator()<kHeldPacks, 1, false>(std::min(packs, kNarrowTeam));
    }
    if (is_packed && threads <= kMostThreads)
      return use.template operator()<kHeldPacks, 1>(threads);
    if (threads <= 2 * kNarrowTeam)
      return use.template operator()<kHeldPacks, kNarrowTeam>(threads);
    if (threads <= kMostThreads) return use.template operator()<kHeldPacks, kWarp>(threads);
    if (is_packed && packs <= kMostHeld * kMostThreads) {
      return use.template operator()<kMostHeld, 1>(ceil_div(packs, kMostHeld));
    }
  }
  use.template operator()<0, kWarp>(std::max<int64_t>(packs, 2 * kWarp));
}

template <bool kCentered>
void value(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kValue);
    dispatch_share<Pass::kValue>(p, [&]<class Share>(dim3 block) {
      launch(norm_value_kernel<T, kCentered, Share>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void tangent(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kTangent);
    dispatch_share<Pass::kTangent>(p, [&]<class Share>(dim3 block) {
      launch(norm_tangent_kernel<T, kCentered, Share>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void gradient(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    Norm<T> p = read_norm<T>(call, Pass::kGradient);
    split_rows(p, call, 1);  // Finds the workspace, whose alignment decides the layout too.
    dispatch_share<Pass::kGradient>(p, [&]<class Share>(dim3 block) {
      const auto kernel = norm_gradient_kernel<T, kCentered, Share>;
      const size_t shared_bytes = block.x * Weights<T, Share>::kBytesPerThread;
      const int64_t resident = resident_blocks(kernel, block, shared_bytes);
      const int64_t one_wave = std::max<int64_t>(resident / p.batch.groups, 1);
      const int parts = split_rows(p, call, std::min(one_wave, ceil_div(p.batch.items, block.y)));
      launch(kernel, {p.batch.groups * parts, block, shared_bytes}, stream, p, parts);
    });
    add_parts(stream, p.weight_sums, p.bias_sums);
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
}  // namespace jaxkern
