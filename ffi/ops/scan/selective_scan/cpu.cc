// A task runs a strip of channels through all the steps, with the channels as vector lanes.
// forward.cuh and backward.cuh give the derivatives' formulas.

#include "cpu/simd.h"
#include "ops/scan/selective_scan/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

// Wide enough that sums over channels are mostly vertical, and narrow enough to stay in L1.
constexpr int kBlockChannels = 32;

struct alignas(64) Lanes {
  float at[kBlockChannels];

  float& operator[](int i) { return at[i]; }
  const float& operator[](int i) const { return at[i]; }
};
using States = std::vector<Lanes>;

template <class Visit>
void for_lanes(Visit visit) {
  for_each_lane(kBlockChannels, visit);
}

// Moves one strip's data. Lanes past the last channel, and absent arrays, read as 0.
template <class T>
struct Strip {
  const SelectiveScan<T>& p;
  Position at;
  int first, count;

  template <class U>
  Lanes row(const Items<const U>& from, int64_t index) const {
    Lanes lanes = {};
    const U* values = from[at] + index * p.channels + first;
    for_each_lane(from ? count : 0, [&](int i) { lanes[i] = widen(values[i]); });
    return lanes;
  }

  template <class U>
  void set_row(const Items<U>& to, int64_t index, const Lanes& lanes) const {
    if (to) write_row(to[at] + index * p.channels + first, lanes.at, count);
  }

  float coefficient(const Items<const T>& from, int t, int n) const {
    return from ? widen(from[at][int64_t{t} * p.states + n]) : 0;
  }

  // From a [channels, states] array whose elements `element(index)` gives.
  template <class Element>
  States gather(Element element) const {
    States states(p.states);
    for (int i = 0; i < count; ++i) {
      for (int n = 0; n < p.states; ++n) states[n][i] = element(int64_t{first + i} * p.states + n);
    }
    return states;
  }

  States read(const Items<const float>& from) const {
    return gather([&](int64_t index) { return from ? from[at][index] : 0; });
  }

  States rates() const {
    return gather([&](int64_t index) { return p.rate(at.group, index); });
  }

  void write(float* to, const States& states) const {
    for (int i = 0; to && i < count; ++i) {
      for (int n = 0; n < p.states; ++n) to[int64_t{first + i} * p.states + n] = states[n][i];
    }
  }
};

template <class T>
void scan_value(const SelectiveScan<T>& p, const Strip<T>& strip) {
  const States A = strip.rates();
  States h = strip.read(p.in.initial);
  for (int t = 0; t < p.steps; ++t) {
    for (int n = 0; t % kTileSteps == 0 && n < p.states; ++n) {
      strip.set_row(p.save, int64_t{t / kTileSteps} * p.states + n, h[n]);
    }
    if (p.starts_segment(strip.at, t)) std::ranges::fill(h, Lanes{});
    const Lanes x = strip.row(p.in.x, t), dt = strip.row(p.in.dt, t);
    Lanes y = {};
    for (int n = 0; n < p.states; ++n) {
      const float B = strip.coefficient(p.in.B, t, n), C = strip.coefficient(p.in.C, t, n);
      const Lanes& rate = A[n];
      Lanes& state = h[n];
      for_lanes([&](int i) {
        state[i] = fast_exp(dt[i] * rate[i]) * state[i] + dt[i] * x[i] * B;
        y[i] += state[i] * C;
      });
    }
    strip.set_row(p.y, t, y);
  }
  strip.write(p.state[strip.at], h);
}

template <class T>
void scan_tangent(const SelectiveScan<T>& p, const Strip<T>& strip) {
  const States A = strip.rates();
  const States d_A =
      strip.gather([&](int64_t index) { return p.tangent.A.at(strip.at.group, index); });
  States h = strip.read(p.in.initial), d_h = strip.read(p.tangent.initial);
  for (int t = 0; t < p.steps; ++t) {
    if (p.starts_segment(strip.at, t)) h = d_h = States(p.states);
    const Lanes x = strip.row(p.in.x, t), dt = strip.row(p.in.dt, t);
    const Lanes d_x = strip.row(p.tangent.x, t), d_dt = strip.row(p.tangent.dt, t);
    Lanes d_y = {};
    for (int n = 0; n < p.states; ++n) {
      const float B = strip.coefficient(p.in.B, t, n), d_B = strip.coefficient(p.tangent.B, t, n);
      const float C = strip.coefficient(p.in.C, t, n), d_C = strip.coefficient(p.tangent.C, t, n);
      const Lanes &rate = A[n], &d_rate = d_A[n];
      Lanes &state = h[n], &d_state = d_h[n];
      for_lanes([&](int i) {
        const float decay = fast_exp(dt[i] * rate[i]), decayed = decay * state[i];
        const float u = dt[i] * x[i], d_u = d_dt[i] * x[i] + dt[i] * d_x[i];
        const float d_exponent = d_dt[i] * rate[i] + dt[i] * d_rate[i];
        d_state[i] = decay * d_state[i] + (decayed * d_exponent + d_u * B + u * d_B);
        state[i] = decayed + u * B;
        d_y[i] += d_state[i] * C + state[i] * d_C;
      });
    }
    strip.set_row(p.y, t, d_y);
  }
  strip.write(p.state[strip.at], d_h);
}

// Takes a tile one state at a time, so that what it rebuilds stays in L1.
template <class T>
void scan_gradient(const SelectiveScan<T>& p, const Strip<T>& strip, int64_t item) {
  const auto part_of = [&](const PartialSums<float>& sums) {
    return sums ? sums.part(item * sums.count + strip.first / kBlockChannels) : nullptr;
  };
  float *const d_B = part_of(p.gradient.B), *const d_C = part_of(p.gradient.C);
  const States A = strip.rates();
  States gs = strip.read(p.cotangent.state), d_A(p.states);

  for (int tile = p.tiles - 1; tile >= 0; --tile) {
    const int t0 = tile * kTileSteps, steps = std::min(kTileSteps, p.steps - t0);
    Lanes x[kTileSteps], dt[kTileSteps], d_y[kTileSteps];
    Lanes d_u[kTileSteps] = {}, d_dt[kTileSteps] = {};
    bool starts[kTileSteps];
    for (int t = 0; t < steps; ++t) {
      x[t] = strip.row(p.in.x, t0 + t);
      dt[t] = strip.row(p.in.dt, t0 + t);
      d_y[t] = strip.row(p.cotangent.y, t0 + t);
      starts[t] = p.starts_segment(strip.at, t0 + t);
    }
    for (int n = 0; n < p.states; ++n) {
      const Lanes rate = A[n];
      Lanes h = strip.row(p.saved, int64_t{tile} * p.states + n), g = gs[n], d_rate = {};
      Lanes decay[kTileSteps], decayed[kTileSteps], terms;
      for (int t = 0; t < steps; ++t) {
        const float B = strip.coefficient(p.in.B, t0 + t, n);
        if (starts[t]) h = {};
        for_lanes([&](int i) {
          decay[t][i] = fast_exp(dt[t][i] * rate[i]);
          decayed[t][i] = decay[t][i] * h[i];
          h[i] = decayed[t][i] + dt[t][i] * x[t][i] * B;
          terms[i] = h[i] * d_y[t][i];
        });
        if (d_C) d_C[int64_t{t0 + t} * p.states + n] = sum_lanes<kBlockChannels>(terms.at);
      }
      for (int t = steps - 1; t >= 0; --t) {
        const float B = strip.coefficient(p.in.B, t0 + t, n);
        const float C = strip.coefficient(p.in.C, t0 + t, n);
        for_lanes([&](int i) {
          g[i] += d_y[t][i] * C;
          d_u[t][i] += g[i] * B;
          terms[i] = g[i] * dt[t][i] * x[t][i];
          d_dt[t][i] += g[i] * decayed[t][i] * rate[i];
          d_rate[i] += g[i] * decayed[t][i] * dt[t][i];
          g[i] *= decay[t][i];
        });
        if (starts[t]) g = {};
        if (d_B) d_B[int64_t{t0 + t} * p.states + n] = sum_lanes<kBlockChannels>(terms.at);
      }
      gs[n] = g;
      Lanes& total = d_A[n];
      for_lanes([&](int i) { total[i] += d_rate[i]; });
    }
    for (int t = 0; t < steps; ++t) {
      for_lanes([&](int i) {
        d_dt[t][i] += d_u[t][i] * x[t][i];
        d_u[t][i] *= dt[t][i];
      });
      strip.set_row(p.gradient.x, t0 + t, d_u[t]);
      strip.set_row(p.gradient.dt, t0 + t, d_dt[t]);
    }
  }
  if (p.gradient.A) strip.write(p.gradient.A.part(item), d_A);
  strip.write(p.gradient.initial[strip.at], gs);
}

int64_t gradient_workspace(const Sizes& sizes) {
  const int64_t d = sizes.at("d"), channel_blocks = ceil_div(d, kBlockChannels);
  const int64_t rows = sizes.count("d_A") * d +
                       (sizes.count("d_B") + sizes.count("d_C")) * channel_blocks * sizes.at("t");
  return sizes.at("groups") * sizes.at("items") * rows * sizes.at("n");
}

template <Pass kPass>
Job handle(const Call& call) {
  return dispatch_selective_scan(call, kPass, [&]<class T>(SelectiveScan<T> p) -> Job {
    const int64_t channel_blocks = ceil_div(p.channels, kBlockChannels);
    p.gradient.A.count = p.batch.items;
    p.gradient.B.count = p.gradient.C.count = channel_blocks;
    WorkspaceAllocator<float>(call).allocate_parts(p.gradient.A, p.gradient.B, p.gradient.C);
    const auto run = [=](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int first = task % channel_blocks * kBlockChannels;
        const Strip<T> strip = {p, p.batch.locate(task / channel_blocks), first,
                                std::min(kBlockChannels, p.channels - first)};
        if constexpr (kPass == Pass::kValue) scan_value(p, strip);
        if constexpr (kPass == Pass::kTangent) scan_tangent(p, strip);
        if constexpr (kPass == Pass::kGradient) scan_gradient(p, strip, task / channel_blocks);
      }
    };
    return {range_stage(p.batch.size() * channel_blocks,
                        int64_t{p.steps} * p.states * kBlockChannels, run),
            reduce_partials_stage(p.gradient.A), reduce_partials_stage(p.gradient.B),
            reduce_partials_stage(p.gradient.C)};
  });
}

const Registration<handle<Pass::kValue>> kValue("jaxkern_selective_scan_fwd");
const Registration<handle<Pass::kTangent>> kTangent("jaxkern_selective_scan_jvp");
const Registration<handle<Pass::kGradient>> kGradient("jaxkern_selective_scan_vjp",
                                                      gradient_workspace);

}  // namespace
}  // namespace jaxkern::scan
