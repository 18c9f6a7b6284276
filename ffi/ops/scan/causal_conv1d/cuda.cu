#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/scan/causal_conv1d/kernels.cuh"
#include "ops/scan/causal_conv1d/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

constexpr int kCommonTaps = 4;
// More channels a thread would leave the gradient too few registers.
constexpr int kThreadChannels = 4;

// Long enough that the rows read twice are a small part of the work, unless the card would idle.
template <class T>
int chunk_steps(const Convolution<T>& p) {
  constexpr int64_t kTargetChannels = 1 << 20;
  return std::clamp<int64_t>(p.batch.size() * p.steps * p.channels / kTargetChannels / 8 * 8, 8,
                             40);
}

template <class T>
bool is_packable(const Convolution<T>& p) {
  return p.channels % kThreadChannels == 0 &&
         are_pack_aligned(p.x.data, p.initial.data, p.weight.data, p.bias.data, p.tangent_in.data,
                          p.out.data, p.tangent.initial.data, p.tangent.weight.data,
                          p.tangent.bias.data, p.gradient.initial.data, p.gradient.weight.parts);
}

template <Pass kPass, class W, class T>
void launch_window(const Convolution<T>& p, int chunks, cudaStream_t stream) {
  const int64_t threads = p.batch.size() * chunks * W::threads_for(p.channels);
  const LaunchConfig grid = {ceil_div(threads, kConvolutionThreads), kConvolutionThreads};
  if constexpr (kPass == Pass::kValue) {
    launch(convolution_value_kernel<T, W>, grid, stream, p, chunks);
  }
  if constexpr (kPass == Pass::kTangent) {
    launch(convolution_tangent_kernel<T, W>, grid, stream, p, chunks);
  }
  if constexpr (kPass == Pass::kGradient) {
    launch(convolution_gradient_kernel<T, W>, grid, stream, p, chunks);
  }
}

template <Pass kPass>
void handle(const Call& call, cudaStream_t stream) {
  dispatch_float(call.dtype("x"), [&]<class T>() {
    Convolution<T> p = read_convolution<T>(call, kPass);
    if (p.taps > kMaxTaps) throw std::invalid_argument("weight has too many taps");
    const int chunks =
        kPass == Pass::kGradient ? split_for_gradient(p, call) : ceil_div(p.steps, chunk_steps(p));
    if (std::is_same_v<T, double> || p.taps > kCommonTaps) {
      launch_window<kPass, Window<kMaxTaps, 1, true>>(p, chunks, stream);
    } else if constexpr (!std::is_same_v<T, double>) {
      const auto use = [&]<int kStride>() {
        if (p.max_lag || p.taps < kCommonTaps) {
          launch_window<kPass, Window<kCommonTaps, kThreadChannels, true, kStride>>(p, chunks,
                                                                                    stream);
        } else {
          launch_window<kPass, Window<kCommonTaps, kThreadChannels, false, kStride>>(p, chunks,
                                                                                     stream);
        }
      };
      if (is_packable(p)) {
        use.template operator()<1>();
      } else if (p.channels > 2 * kWarpSize) {
        use.template operator()<kWarpSize>();
      } else {
        launch_window<kPass, Window<kCommonTaps, 1, true>>(p, chunks, stream);
      }
    }
    reduce_partials(stream, p.gradient.weight, p.gradient.bias);
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_causal_conv1d_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_causal_conv1d_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_causal_conv1d_vjp",
                                                      convolution_gradient_workspace);

}  // namespace
}  // namespace jaxkern::scan
