#include "norm/kernels.cuh"
#include "norm/read.h"
#include "support/handler.h"
#include "support/knob.h"
#include "support/launch.cuh"
#include "support/partial_sums.cuh"

namespace jaxkern {
namespace {

// What a thread holds of a row: as much as leaves the gradient's column sums room in registers.
constexpr int kHeldPacks = 4;
constexpr int kHeldElements = 16;

template <class T>
bool is_packable(const Norm<T>& p) {
  return p.width % kPackSize<T> == 0 &&
         are_pack_aligned(p.x.data, p.direction.data, p.out.data, p.weight.data, p.bias.data,
                          p.d_weight.data, p.d_bias.data, p.weight_sums.parts);
}

// Calls `body.operator()<Layout>(block)` with the fastest layout for the rows.
template <class T, class Body>
void dispatch_layout(const Norm<T>& p, int most_threads, Body body) {
  const auto hold_or_stream = [&]<int kPack, int kHeld>() {
    const int packs = p.width / kPack;
    if constexpr (kHeld > 0) {
      if (packs <= kHeld * most_threads) {
        int64_t threads = ceil_div(packs, std::min(kHeld, knob("K_HELD", 16)));
        threads = std::max<int64_t>(threads, std::min(packs, knob("K_MINTEAM", 4)));
        return body.template operator()<RowLayout<kPack, kHeld>>(team_block(threads, most_threads, knob("K_BLOCK", 128)));
      }
    }
    body.template operator()<RowLayout<kPack, 0>>(
        team_block(std::max(packs, 2 * kWarp), most_threads));
  };
  if constexpr (std::is_same_v<T, double>) {
    hold_or_stream.template operator()<1, 0>();  // Rare enough to get one general kernel.
  } else if (is_packable(p)) {
    hold_or_stream.template operator()<kPackSize<T>, kHeldPacks>();
  } else {
    hold_or_stream.template operator()<1, kHeldElements>();
  }
}

template <bool kCentered>
void value(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kValue);
    dispatch_layout(p, kNormValueThreads, [&]<class Layout>(dim3 block) {
      launch(norm_value_kernel<T, kCentered, Layout>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void tangent(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    const Norm<T> p = read_norm<T>(call, Pass::kTangent);
    dispatch_layout(p, kNormDerivativeThreads, [&]<class Layout>(dim3 block) {
      launch(norm_tangent_kernel<T, kCentered, Layout>, {ceil_div(p.batch.size(), block.y), block},
             stream, p);
    });
  });
}

template <bool kCentered>
void gradient(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    Norm<T> p = read_norm<T>(call, Pass::kGradient);
    p.prefetch = knob("K_PREFETCH", 1);
    split_rows(p, call, 1);  // Finds the workspace, whose alignment decides the layout too.
    dispatch_layout(p, kNormDerivativeThreads, [&]<class Layout>(dim3 block) {
      const auto kernel = norm_gradient_kernel<T, kCentered, Layout>;
      const int64_t one_wave = std::max<int64_t>(resident_blocks(kernel, block) / p.batch.groups, 1);
      const int parts = split_rows(p, call, std::min(one_wave, ceil_div(p.batch.items, block.y)));
      launch(kernel, {p.batch.groups * parts, block}, stream, p, parts);
    });
    add_parts(stream, p.weight_sums, p.bias_sums);
  });
}

const Registration<value<false>> kRmsValue("jaxkern_rms_norm_fwd");
const Registration<tangent<false>> kRmsTangent("jaxkern_rms_norm_jvp");
const Registration<gradient<false>> kRmsGradient("jaxkern_rms_norm_vjp");
const Registration<value<true>> kLayerValue("jaxkern_layer_norm_fwd");
const Registration<tangent<true>> kLayerTangent("jaxkern_layer_norm_jvp");
const Registration<gradient<true>> kLayerGradient("jaxkern_layer_norm_vjp");

}  // namespace
}  // namespace jaxkern
