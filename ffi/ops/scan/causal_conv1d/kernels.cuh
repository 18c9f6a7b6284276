// The value, tangent and gradient of the convolution that problem.h defines. With z = y before the
// activation, and d_z = d_y * activation'(z), the gradient is
//
//   d_x[t] = sum over lag of weight[lag] * d_z[t + lag],   d_weight[lag] = sum x[t - lag] * d_z[t]
//
// A thread takes one to four channels through a chunk of time, and keeps the last few steps in a
// sliding window of registers. Its channels are adjacent if rows are aligned, and else a warp
// apart. Threads do not communicate, and use no shared memory.
#pragma once

#include <algorithm>

#include "cuda/pack.cuh"
#include "ops/scan/causal_conv1d/problem.h"

namespace jaxkern::scan {

constexpr int kConvolutionThreads = 128;

// Unless it is masked, a window fits the weights exactly and no segment ends.
template <int kTapCount, int kChannelCount, bool kIsMasked, int kChannelStride = 1>
struct Window {
  static constexpr int kTaps = kTapCount, kChannels = kChannelCount, kStride = kChannelStride;
  static constexpr bool kMasked = kIsMasked;

  JAXKERN_INLINE static int64_t threads_for(int channels) {
    return ceil_div(channels, kChannels * kStride) * kStride;
  }
};

template <class T, int N>
struct StridedElements {
  RawElement<T> elements[N];

  __device__ Values<Accum<T>, N> values() const {
    Values<Accum<T>, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = widen(elements[i]);
    return result;
  }
};

// One thread's channels and steps.
template <class T, class W>
class SlidingWindow {
  using A = Accum<T>;
  static constexpr int V = W::kChannels;

 public:
  using Lanes = Values<A, V>;
  using Taps = Values<Lanes, W::kTaps>;  // By lag.

  __device__ SlidingWindow(const Convolution<T>& p, int chunks) : p_(p) {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const Position in_part = Batch{0, W::threads_for(p.channels)}.locate(thread);
    const Position in_item = Batch{p.batch.size(), chunks}.locate(in_part.group);
    const int length = (p.steps + chunks - 1) / chunks;
    part = in_part.group;
    channel = in_part.item / W::kStride * W::kStride * V + in_part.item % W::kStride;
    at = p.batch.locate(in_item.group);
    begin = min(int64_t{p.steps}, in_item.item * length);
    end = min(p.steps, begin + length);
    is_valid = part < p.batch.size() * chunks && channel < p.channels;
  }

  // This thread's channels of a row, from the first on.
  template <class U>
  __device__ auto read(const U* from) const {
    if constexpr (W::kStride == 1) {
      return load<V>(from);
    } else {
      StridedElements<U, V> loaded = {};
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (has(i)) loaded.elements[i] = RawElement<U>::load(from + i * W::kStride);
      }
      return loaded;
    }
  }

  template <class U>
  __device__ void write(U* to, const Lanes& values) const {
    if constexpr (W::kStride == 1) {
      store(to, values);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (has(i)) to[i * W::kStride] = narrow<U>(values[i]);
      }
    }
  }

  __device__ Lanes lanes(const Parameter<T>& parameter, int row = 0) const {
    if (!parameter) return {};
    const int64_t index = int64_t{row} * p_.channels + channel;
    if (parameter.is_accum_type) {
      return read(parameter.template of_group<A>(at.group) + index).values();
    }
    return read(parameter.template of_group<T>(at.group) + index).values();
  }

  __device__ Taps taps(const Parameter<T>& weight) const {
    Taps taps = {};
#pragma unroll
    for (int lag = 0; lag < W::kTaps; ++lag) {
      if (lag < p_.taps) taps[lag] = lanes(weight, p_.taps - 1 - lag);
    }
    return taps;
  }

  // The window as it is after the step before `begin`.
  __device__ Taps history(const Items<const T>& rows, const Items<const T>& initial) const {
    Taps window = {};
#pragma unroll
    for (int lag = 0; lag < W::kTaps - 1; ++lag) {
      if (const T* row = p_.row(rows, initial, at, begin - 1 - lag)) {
        window[lag] = read(row + channel).values();
      }
    }
    return window;
  }

  __device__ static void slide(Taps& window, const Lanes& newest) {
#pragma unroll
    for (int lag = W::kTaps - 1; lag > 0; --lag) window[lag] = window[lag - 1];
    window[0] = newest;
  }

  // Calls visit(lag, i) for each channel of each tap up to max_lag.
  template <class Visit>
  __device__ static void for_taps(int max_lag, Visit visit) {
#pragma unroll
    for (int lag = 0; lag < W::kTaps; ++lag) {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (!W::kMasked || lag <= max_lag) visit(lag, i);
      }
    }
  }

  __device__ static Lanes convolve(const Taps& weight, const Taps& window, int max_lag, Lanes sum) {
    for_taps(max_lag, [&](int lag, int i) { sum[i] += weight[lag][i] * window[lag][i]; });
    return sum;
  }

  // Calls step(t, max_lag, x[t], other[t]) from `begin` to `stop`, loading kPrefetch steps at a
  // time.
  template <int kPrefetch, class Step>
  __device__ void for_steps(int stop, const Items<const T>& other, Step step) const {
    const T *x = keep_in_register(address(p_.x, begin)),
            *second = keep_in_register(address(other, begin));
    const auto advance = [&]<int kCount>(int t) {
      decltype(read(x)) xs[kCount], seconds[kCount] = {};
      int max_lag[kCount] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i, x += p_.channels, second += p_.channels) {
        xs[i] = read(x);
        if (other) seconds[i] = read(second);
        if constexpr (W::kMasked) max_lag[i] = p_.max_lag_at(at, t + i);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) step(t + i, max_lag[i], xs[i].values(), seconds[i].values());
    };
    int t = begin;
#pragma unroll 1
    for (; t + kPrefetch <= stop; t += kPrefetch) advance.template operator()<kPrefetch>(t);
#pragma unroll 1
    for (; t < stop; ++t) advance.template operator()<1>(t);
  }

  template <class U>
  __device__ U* address(const Items<U>& rows, int t) const {
    return rows[at] + int64_t{t} * p_.channels + channel;
  }

  Position at;
  int64_t part;
  int channel, begin, end;
  bool is_valid;

 private:
  __device__ bool has(int i) const { return i == 0 || channel + i * W::kStride < p_.channels; }

  const Convolution<T>& p_;
};

// Steps in flight: 64 bytes of each array a thread. The gradient has registers for 4 at most.
template <class T, class W>
constexpr int kPrefetchSteps = W::kTaps > 4                   ? 2
                               : sizeof(T) * W::kChannels > 8 ? 4
                                                              : 8;

template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads)
    convolution_value_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  const SlidingWindow<T, W> slider(p, chunks);
  if (!slider.is_valid) return;
  auto window = slider.history(p.x, p.initial);
  const auto weight = slider.taps(p.weight);
  const auto bias = slider.lanes(p.bias);
  T* out = keep_in_register(slider.address(p.out, slider.begin));
  slider.template for_steps<kPrefetchSteps<T, W>>(
      slider.end, {}, [&](int, int max_lag, auto x, auto) {
        slider.slide(window, x);
        auto y = slider.convolve(weight, window, max_lag, bias);
        if (p.silu) {
          for (auto& value : y.at) value = silu(value);
        }
        slider.write(out, y);
        out += p.channels;
      });
}

template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads)
    convolution_tangent_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  const SlidingWindow<T, W> slider(p, chunks);
  if (!slider.is_valid) return;
  auto window = slider.history(p.x, p.initial);
  auto d_window = slider.history(p.tangent_in, p.tangent.initial);
  const auto weight = slider.taps(p.weight), d_weight = slider.taps(p.tangent.weight);
  const auto bias = slider.lanes(p.bias), d_bias = slider.lanes(p.tangent.bias);
  T* out = keep_in_register(slider.address(p.out, slider.begin));
  slider.template for_steps<kPrefetchSteps<T, W>>(
      slider.end, p.tangent_in, [&](int, int max_lag, auto x, auto d_x) {
        slider.slide(window, x);
        slider.slide(d_window, d_x);
        auto d_y = slider.convolve(weight, d_window, max_lag, d_bias);
        if (p.tangent.weight) d_y = slider.convolve(d_weight, window, max_lag, d_y);
        if (p.silu) {
          const auto z = slider.convolve(weight, window, max_lag, bias);
#pragma unroll
          for (int i = 0; i < W::kChannels; ++i) d_y[i] *= silu_derivative(z[i]);
        }
        slider.write(out, d_y);
        out += p.channels;
      });
}

// d_x[t] is complete kTaps - 1 steps after t, so a thread walks that far into the next chunk.
template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads, W::kTaps > 4 ? 1 : 4)
    convolution_gradient_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  using Lanes = typename SlidingWindow<T, W>::Lanes;
  constexpr int kDelay = W::kTaps - 1;
  const SlidingWindow<T, W> slider(p, chunks);
  if (!slider.is_valid) return;
  auto window = slider.history(p.x, p.initial);
  const auto weight = slider.taps(p.weight);
  const auto bias = slider.lanes(p.bias);
  typename SlidingWindow<T, W>::Taps d_weight = {}, pending = {};
  Lanes d_bias = {};

  T* d_x = keep_in_register(slider.address(p.out, slider.begin - kDelay));
  const auto emit = [&](int t) {
    if (t >= slider.begin) {
      if (p.out) slider.write(d_x, pending[kDelay]);
    } else if (slider.begin == 0 && p.gradient.initial && t > -p.taps) {
      slider.write(slider.address(p.gradient.initial, p.taps - 1 + t), pending[kDelay]);
    }
    d_x += p.channels;
    slider.slide(pending, {});
  };
  const int stop = min(slider.end + kDelay, p.steps);
  slider.template for_steps<std::min(kPrefetchSteps<T, W>, 4)>(
      stop, p.tangent_in, [&](int t, int max_lag, Lanes x, Lanes d_z) {
        slider.slide(window, x);
        if (p.silu) {
          const Lanes z = slider.convolve(weight, window, max_lag, bias);
#pragma unroll
          for (int i = 0; i < W::kChannels; ++i) d_z[i] *= silu_derivative(z[i]);
        }
        slider.for_taps(max_lag,
                        [&](int lag, int i) { pending[lag][i] += weight[lag][i] * d_z[i]; });
        emit(t - kDelay);
        if (t >= slider.end) return;
        slider.for_taps(max_lag,
                        [&](int lag, int i) { d_weight[lag][i] += window[lag][i] * d_z[i]; });
#pragma unroll
        for (int i = 0; i < W::kChannels; ++i) d_bias[i] += d_z[i];
      });
#pragma unroll 1
  for (int t = stop - kDelay; t < slider.end; ++t) emit(t);

  if (p.gradient.bias) slider.write(p.gradient.bias.part(slider.part) + slider.channel, d_bias);
#pragma unroll
  for (int lag = 0; lag < W::kTaps; ++lag) {
    if (!p.gradient.weight || lag >= p.taps) break;
    const int64_t index = int64_t{p.taps - 1 - lag} * p.channels + slider.channel;
    slider.write(p.gradient.weight.part(slider.part) + index, d_weight[lag]);
  }
}

}  // namespace jaxkern::scan
