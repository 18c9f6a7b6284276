// A thread slides a window of registers down a chunk of time, for a few adjacent channels.
#pragma once

#include <algorithm>

#include "causal_conv1d/problem.h"
#include "support/pack.cuh"

namespace jaxkern {

constexpr int kConvolutionThreads = 128;

// Unless it is masked, a window fits the weights exactly and no segment ends.
template <int kTapCount, int kChannelCount, bool kIsMasked>
struct Window {
  static constexpr int kTaps = kTapCount, kChannels = kChannelCount;
  static constexpr bool kMasked = kIsMasked;
};

// One thread's channels and steps.
template <class T, class W>
class Column {
  using A = Wide<T>;
  static constexpr int V = W::kChannels;

 public:
  using Lanes = Values<A, V>;
  using Taps = Values<Lanes, W::kTaps>;  // By lag.

  __device__ Column(const Convolution<T>& p, int chunks) : p_(p) {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    const Position in_part = Batch{0, p.channels / V}.locate(thread);
    const Position in_item = Batch{p.batch.size(), chunks}.locate(in_part.group);
    const int length = (p.steps + chunks - 1) / chunks;
    part = in_part.group;
    channel = in_part.item * V;
    at = p.batch.locate(in_item.group);
    begin = min(int64_t{p.steps}, in_item.item * length);
    end = min(p.steps, begin + length);
    is_live = part < p.batch.size() * chunks;
  }

  __device__ Lanes lanes(const Parameter<T>& parameter, int row = 0) const {
    if (!parameter) return {};
    const int64_t index = int64_t{row} * p_.channels + channel;
    if (parameter.is_wide)
      return load<V>(parameter.template of_group<A>(at.group) + index).values();
    return load<V>(parameter.template of_group<T>(at.group) + index).values();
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
      if (const T* row = p_.row(rows, initial, at, begin - 1 - lag))
        window[lag] = load<V>(row + channel).values();
    }
    return window;
  }

  __device__ static void slide(Taps& window, const Lanes& newest) {
#pragma unroll
    for (int lag = W::kTaps - 1; lag > 0; --lag) window[lag] = window[lag - 1];
    window[0] = newest;
  }

  // Calls visit(lag, i) for each channel of each tap in reach.
  template <class Visit>
  __device__ static void for_taps(int reach, Visit visit) {
#pragma unroll
    for (int lag = 0; lag < W::kTaps; ++lag) {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        if (!W::kMasked || lag <= reach) visit(lag, i);
      }
    }
  }

  __device__ static Lanes convolve(const Taps& weight, const Taps& window, int reach, Lanes sum) {
    for_taps(reach, [&](int lag, int i) { sum[i] += weight[lag][i] * window[lag][i]; });
    return sum;
  }

  // Calls step(t, reach, x[t], other[t]) from `begin` to `stop`, loading kAhead steps at a time.
  template <int kAhead, class Step>
  __device__ void walk(int stop, const Items<const T>& other, Step step) const {
    const T *x = pinned(place(p_.x, begin)), *second = pinned(place(other, begin));
    const auto advance = [&]<int kCount>(int t) {
      Pack<T, V> xs[kCount], seconds[kCount] = {};
      int reach[kCount] = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i, x += p_.channels, second += p_.channels) {
        xs[i] = load<V>(x);
        if (other) seconds[i] = load<V>(second);
        if constexpr (W::kMasked) reach[i] = p_.reach_at(at, t + i);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) step(t + i, reach[i], xs[i].values(), seconds[i].values());
    };
    int t = begin;
#pragma unroll 1
    for (; t + kAhead <= stop; t += kAhead) advance.template operator()<kAhead>(t);
#pragma unroll 1
    for (; t < stop; ++t) advance.template operator()<1>(t);
  }

  template <class U>
  __device__ U* place(const Items<U>& rows, int t) const {
    return rows[at] + int64_t{t} * p_.channels + channel;
  }

  Position at;
  int64_t part;
  int channel, begin, end;
  bool is_live;

 private:
  const Convolution<T>& p_;
};

// Steps in flight: 64 bytes of each array a thread. The gradient has registers for 4 at most.
template <class T, class W>
constexpr int kStepsAhead = W::kTaps > 4                   ? 2
                            : sizeof(T) * W::kChannels > 8 ? 4
                                                           : 8;

template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads)
    convolution_value_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  const Column<T, W> column(p, chunks);
  if (!column.is_live) return;
  auto window = column.history(p.x, p.initial);
  const auto weight = column.taps(p.weight);
  const auto bias = column.lanes(p.bias);
  T* out = pinned(column.place(p.out, column.begin));
  column.template walk<kStepsAhead<T, W>>(column.end, {}, [&](int, int reach, auto x, auto) {
    column.slide(window, x);
    auto y = column.convolve(weight, window, reach, bias);
    if (p.silu) {
      for (auto& value : y.at) value = silu(value);
    }
    store(out, y);
    out += p.channels;
  });
}

template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads)
    convolution_tangent_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  const Column<T, W> column(p, chunks);
  if (!column.is_live) return;
  auto window = column.history(p.x, p.initial);
  auto d_window = column.history(p.direction, p.tangent.initial);
  const auto weight = column.taps(p.weight), d_weight = column.taps(p.tangent.weight);
  const auto bias = column.lanes(p.bias), d_bias = column.lanes(p.tangent.bias);
  T* out = pinned(column.place(p.out, column.begin));
  column.template walk<kStepsAhead<T, W>>(
      column.end, p.direction, [&](int, int reach, auto x, auto d_x) {
        column.slide(window, x);
        column.slide(d_window, d_x);
        auto d_y = column.convolve(weight, d_window, reach, d_bias);
        if (p.tangent.weight) d_y = column.convolve(d_weight, window, reach, d_y);
        if (p.silu) {
          const auto z = column.convolve(weight, window, reach, bias);
#pragma unroll
          for (int i = 0; i < W::kChannels; ++i) d_y[i] *= silu_slope(z[i]);
        }
        store(out, d_y);
        out += p.channels;
      });
}

// d_x[t] is complete kTaps - 1 steps after t, so a thread walks that far into the next chunk.
template <class T, class W>
__global__ void __launch_bounds__(kConvolutionThreads, W::kTaps > 4 ? 1 : 4)
    convolution_gradient_kernel(const __grid_constant__ Convolution<T> p, int chunks) {
  using Lanes = typename Column<T, W>::Lanes;
  constexpr int kDelay = W::kTaps - 1;
  const Column<T, W> column(p, chunks);
  if (!column.is_live) return;
  auto window = column.history(p.x, p.initial);
  const auto weight = column.taps(p.weight);
  const auto bias = column.lanes(p.bias);
  typename Column<T, W>::Taps d_weight = {}, pending = {};
  Lanes d_bias = {};

  T* d_x = pinned(column.place(p.out, column.begin - kDelay));
  const auto emit = [&](int t) {
    if (t >= column.begin) {
      if (p.out) store(d_x, pending[kDelay]);
    } else if (column.begin == 0 && p.gradient.initial && t > -p.taps) {
      store(column.place(p.gradient.initial, p.taps - 1 + t), pending[kDelay]);
    }
    d_x += p.channels;
    column.slide(pending, {});
  };
  const int stop = min(column.end + kDelay, p.steps);
  column.template walk<std::min(kStepsAhead<T, W>, 4)>(
      stop, p.direction, [&](int t, int reach, Lanes x, Lanes d_z) {
        column.slide(window, x);
        if (p.silu) {
          const Lanes z = column.convolve(weight, window, reach, bias);
#pragma unroll
          for (int i = 0; i < W::kChannels; ++i) d_z[i] *= silu_slope(z[i]);
        }
        column.for_taps(reach, [&](int lag, int i) { pending[lag][i] += weight[lag][i] * d_z[i]; });
        emit(t - kDelay);
        if (t >= column.end) return;
        column.for_taps(reach,
                        [&](int lag, int i) { d_weight[lag][i] += window[lag][i] * d_z[i]; });
#pragma unroll
        for (int i = 0; i < W::kChannels; ++i) d_bias[i] += d_z[i];
      });
#pragma unroll 1
  for (int t = stop - kDelay; t < column.end; ++t) emit(t);

  if (p.gradient.bias) store(p.gradient.bias.part(column.part) + column.channel, d_bias);
#pragma unroll
  for (int lag = 0; lag < W::kTaps; ++lag) {
    if (!p.gradient.weight || lag >= p.taps) break;
    const int64_t index = int64_t{p.taps - 1 - lag} * p.channels + column.channel;
    store(p.gradient.weight.part(column.part) + index, d_weight[lag]);
  }
}

}  // namespace jaxkern
