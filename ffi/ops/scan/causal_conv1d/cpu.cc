// A task takes a chunk of one sequence, and works on whole rows of channels.

#include "cpu/simd.h"
#include "ops/scan/causal_conv1d/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

// The last few rows of a sequence, each widened once.
template <class T>
class RecentRows {
  using A = Accum<T>;

 public:
  RecentRows(const Convolution<T>& p, Position at, Items<const T> rows, Items<const T> initial)
      : p_(p), at_(at), rows_(rows), initial_(initial) {
    for (int i = 0; i < p.taps; ++i) readers_.emplace_back(p.channels);
  }

  const A* operator[](int t) {
    return readers_[(t + p_.taps) % p_.taps].read(p_.row(rows_, initial_, at_, t));
  }

 private:
  const Convolution<T>& p_;
  Position at_;
  Items<const T> rows_, initial_;
  std::vector<RowReader<A>> readers_;
};

// A chunk's inputs and its sums over taps.
template <class T>
class Chunk {
  using A = Accum<T>;

 public:
  Chunk(const Convolution<T>& p, int chunks, int64_t part)
      : at(p.batch.locate(part / chunks)),
        begin(std::min<int64_t>(p.steps, part % chunks * ceil_div(p.steps, chunks))),
        end(std::min<int64_t>(p.steps, begin + ceil_div(p.steps, chunks))),
        x(p, at, p.x, p.initial),
        p_(p),
        weights_(p.taps * p.channels),
        biases_(p.channels),
        z_(p.channels) {
    weight = weights_.read(p.weight, at.group);
    bias_ = biases_.read(p.bias, at.group);
  }

  int64_t tap(int lag) const { return int64_t{p_.taps - 1 - lag} * p_.channels; }

  void accumulate(A* sum, const A* weights, RecentRows<T>& rows, int t) const {
    for (int lag = 0; lag <= p_.max_lag_at(at, t); ++lag) {
      const A *w = weights + tap(lag), *row = rows[t - lag];
      for_each_lane(p_.channels, [=](int i) { sum[i] += w[i] * row[i]; });
    }
  }

  // Step t before its activation. Valid until the next call.
  const A* z(int t) {
    std::copy_n(bias_, p_.channels, z_.data());
    accumulate(z_.data(), weight, x, t);
    return z_.data();
  }

  void apply_activation_derivative(A* tangent_in, int t) {
    if (!p_.silu) return;
    const A* before = z(t);
    for_each_lane(p_.channels, [=](int i) { tangent_in[i] *= silu_derivative(before[i]); });
  }

  const Position at;
  const int begin, end;
  RecentRows<T> x;
  const A* weight;

 private:
  const Convolution<T>& p_;
  RowReader<A> weights_, biases_;
  const A* bias_;
  std::vector<A> z_;
};

template <class T>
void value_chunk(const Convolution<T>& p, Chunk<T>& chunk) {
  for (int t = chunk.begin; t < chunk.end; ++t) {
    const Accum<T>* z = chunk.z(t);
    T* const y = p.row(p.out, {}, chunk.at, t);
    if (p.silu) {
      for_each_lane(p.channels, [=](int i) { y[i] = narrow<T>(silu(z[i])); });
    } else {
      write_row(y, z, p.channels);
    }
  }
}

template <class T>
void tangent_chunk(const Convolution<T>& p, Chunk<T>& chunk) {
  using A = Accum<T>;
  RecentRows<T> d_x(p, chunk.at, p.tangent_in, p.tangent.initial);
  RowReader<A> d_weights(p.taps * p.channels), d_biases(p.channels);
  const A* d_weight = d_weights.read(p.tangent.weight, chunk.at.group);
  const A* d_bias = d_biases.read(p.tangent.bias, chunk.at.group);
  std::vector<A> d_y(p.channels);
  for (int t = chunk.begin; t < chunk.end; ++t) {
    std::copy_n(d_bias, p.channels, d_y.data());
    chunk.accumulate(d_y.data(), chunk.weight, d_x, t);
    if (p.tangent.weight) chunk.accumulate(d_y.data(), d_weight, chunk.x, t);
    chunk.apply_activation_derivative(d_y.data(), t);
    write_row(p.row(p.out, {}, chunk.at, t), d_y.data(), p.channels);
  }
}

// d_x[t] is complete taps - 1 steps after t, so a task walks that far into the next chunk.
template <class T>
void gradient_chunk(const Convolution<T>& p, Chunk<T>& chunk, int64_t part) {
  using A = Accum<T>;
  const int n = p.channels, delay = p.taps - 1;
  A* const d_weight = p.gradient.weight ? p.gradient.weight.part(part) : nullptr;
  A* const d_bias = p.gradient.bias ? p.gradient.bias.part(part) : nullptr;
  if (d_weight) std::fill_n(d_weight, p.gradient.weight.width, 0);
  if (d_bias) std::fill_n(d_bias, n, 0);
  std::vector<A> rows(int64_t{p.taps + 1} * n);
  const auto pending = [&](int t) { return rows.data() + int64_t{(t + p.taps) % p.taps} * n; };
  A* const d_z = rows.data() + int64_t{p.taps} * n;

  for (int t = chunk.begin; t < chunk.end + delay; ++t) {
    if (const T* d_y = p.row(p.tangent_in, {}, chunk.at, t)) {
      for_each_lane(n, [=](int i) { d_z[i] = widen(d_y[i]); });
      chunk.apply_activation_derivative(d_z, t);
      for (int lag = 0; lag <= p.max_lag_at(chunk.at, t); ++lag) {
        const A *w = chunk.weight + chunk.tap(lag), *x = chunk.x[t - lag];
        A* const d_x = pending(t - lag);
        for_each_lane(n, [=](int i) { d_x[i] += w[i] * d_z[i]; });
        if (!d_weight || t >= chunk.end) continue;
        A* const d_w = d_weight + chunk.tap(lag);
        for_each_lane(n, [=](int i) { d_w[i] += x[i] * d_z[i]; });
      }
      if (d_bias && t < chunk.end) for_each_lane(n, [=](int i) { d_bias[i] += d_z[i]; });
    }
    T* const complete = p.row(p.out, p.gradient.initial, chunk.at, t - delay);
    if (complete && (t - delay >= chunk.begin || chunk.begin == 0)) {
      write_row(complete, pending(t - delay), n);
    }
    std::fill_n(pending(t - delay), n, 0);
  }
}

template <Pass kPass>
Job handle(const Call& call) {
  return dispatch_float(call.dtype("x"), [&]<class T>() -> Job {
    constexpr int kChunkSteps = 64;
    Convolution<T> p = read_convolution<T>(call, kPass);
    if (int64_t{p.taps} * p.channels > INT32_MAX) {
      throw std::invalid_argument("weight has over 2^31 elements");
    }
    const int chunks =
        kPass == Pass::kGradient ? split_for_gradient(p, call) : ceil_div(p.steps, kChunkSteps);
    const auto run = [=](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        Chunk<T> chunk(p, chunks, part);
        if constexpr (kPass == Pass::kValue) value_chunk(p, chunk);
        if constexpr (kPass == Pass::kTangent) tangent_chunk(p, chunk);
        if constexpr (kPass == Pass::kGradient) gradient_chunk(p, chunk, part);
      }
    };
    return {range_stage(p.batch.size() * chunks, ceil_div(p.steps, chunks) * p.channels, run),
            reduce_partials_stage(p.gradient.weight), reduce_partials_stage(p.gradient.bias)};
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_causal_conv1d_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_causal_conv1d_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_causal_conv1d_vjp",
                                                      convolution_gradient_workspace);

}  // namespace
}  // namespace jaxkern::scan
