#include "ops/scan/linear_attention/recurrent.h"
#include "cuda/sizes.h"
#include "ops/scan/linear_attention/read.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

template <bool kTangent>
void scan(const Call& call, Stream stream) {
  const std::string prefix = kTangent ? "d_" : "";
  const LinearAttentionSizes n = read_sizes(call, "value", kMaxRecurrentWidth);
  const int t = n.steps, h = n.heads, d = n.key_width, v = n.value_width;
  dispatch<Float16, BFloat16, float>(call.dtype("key"), [&]<class T>() {
    RecurrentScan<T> p = {
        .sizes = n,
        .scale = float(call.option<double>("scale")),
        .in = read_inputs<T>(call, n),
        .tangent = read_inputs<T>(call, n, "d_"),
        .needs_repair = read_needs_repair(call, n),
        .out = call.output<T>(prefix + "out", {t, h, v}, kOptional),
        .checkpoints = call.output<T>("checkpoints", {h, n.chunks(), v, d}, kOptional),
        .state = call.output<float>(prefix + "state", {h, d, v}, kOptional)};
    p.has_aligned_state = v % kThreadLines == 0 &&
                          are_pack_aligned(p.in.initial.data, p.tangent.initial.data, p.state.data);
    const Instances instances(call, stream);
    const Instance kernel = instances["recurrent_scan"];
    const int columns = kernel.setting("threads") / kernel.setting("lanes") * kThreadLines;
    kernel.launch({n.batch.size() * h * ceil_div(v, columns)}, p);
  });
}

void gradient(const Call& call, Stream stream) {
  const LinearAttentionSizes n = read_sizes(call, "d_out", kMaxRecurrentWidth);
  const int t = n.steps, h = n.heads, d = n.key_width, v = n.value_width;
  const int parts = read_parts(call, n);
  const Presence for_delta = Presence(call.has("beta"));
  dispatch<Float16, BFloat16, float>(call.dtype("key"), [&]<class T>() {
    RecurrentGradient<T> p = {
        .sizes = n,
        .scale = float(call.option<double>("scale")),
        .parts = parts,
        .in = read_inputs<T>(call, n),
        .needs_repair = read_needs_repair(call, n),
        .d_out = call.input<T>("d_out", {t, h, v}),
        .errors = call.input<T>("errors", {t, h, v}),
        .d_updates = call.input<T>("d_updates", {t, h, v}, for_delta),
        .checkpoints = call.input<T>("checkpoints", {h, n.chunks(), v, d}),
        .d_checkpoints = call.input<T>("d_checkpoints", {h, n.chunks(), v, d}),
        .d_query = call.output<T>("d_query", {t, n.key_heads * parts, d}),
        .d_key = call.output<T>("d_key", {t, n.key_heads * parts, d}),
        .d_value = call.output<T>("d_value", {t, h, v}, for_delta),
        .d_log_decay = call.output<float>("d_log_decay", {t, h, n.d_decay_width()}),
        .d_beta = call.output<float>("d_beta", {t, h}, for_delta)};
    p.in.query = call.input<T>("query", {t, n.key_heads, d});
    Instances(call, stream)["recurrent_gradient"].launch(
        {n.batch.size() * n.chunks() * n.key_heads * parts}, p);
  });
}

const Registration<scan<false>> kScan("jaxkern_recurrent_attention_fwd");
const Registration<scan<false>, 1> kReverseScan("jaxkern_recurrent_attention_reverse");
const Registration<scan<true>> kTangent("jaxkern_recurrent_attention_jvp");
const Registration<gradient> kGradient("jaxkern_recurrent_attention_vjp");

}  // namespace
}  // namespace jaxkern::scan
