#include <algorithm>

#include "cuda/launch.cuh"
#include "ops/attention/repair/kernels.cuh"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

// The core shape of an operand that broadcasts to [heads, queries, keys]. Ones if it is absent.
struct ScoreShape {
  int heads = 1, queries = 1, keys = 1;

  ScoreShape(const Call& call, std::string_view name, int all_heads, int all_queries,
             int all_keys) {
    if (!call.has(name)) return;
    heads = call.size(name, -3) == 1 ? 1 : all_heads;
    queries = call.size(name, -2) == 1 ? 1 : all_queries;
    keys = call.size(name, -1) == 1 ? 1 : all_keys;
  }

  ScoreStrides strides() const {
    return {heads > 1 ? int64_t{queries} * keys : 0, queries > 1 ? keys : 0, keys > 1};
  }
};

template <class T>
AttentionRepair<T> read_repair(const Call& call) {
  const int t = call.size("query", -3), n = call.size("query", -2), d = call.size("query", -1);
  const int s = call.size("key", -3), k = call.size("key", -2);
  const Batch batch = call.batch();
  if (batch.items != 1 || n % k || d % kPackSize<T> || d > kMaxHeadSize ||
      std::max(t, s) > kMaxSequenceLength ||
      batch.groups * std::max(int64_t{t} * n, int64_t{s} * k) > INT32_MAX) {
    throw std::invalid_argument("there is no kernel for these heads or lengths");
  }
  const auto window = [&](const char* side) {
    const int64_t size = call.option<int64_t>(side);
    return int(std::clamp<int64_t>(size, -kMaxSequenceLength, kMaxSequenceLength));
  };
  const ScoreShape bias(call, "bias", n, t, s), mask(call, "mask", n, t, s);
  return {.sequences = batch.groups,
          .queries = t,
          .keys = s,
          .heads = n,
          .key_heads = k,
          .width = d,
          .left = window("left"),
          .right = window("right"),
          .scale = float(call.option<double>("scale")),
          .query = call.input<T>("query", {t, n, d}),
          .key = call.input<T>("key", {s, k, d}),
          .value = call.input<T>("value", {s, k, d}),
          .bias = call.parameter<T>("bias", {bias.heads, bias.queries, bias.keys}),
          .mask = call.input<bool>("mask", {mask.heads, mask.queries, mask.keys}, kOptional),
          .bias_strides = bias.strides(),
          .mask_strides = mask.strides(),
          .query_length = call.input<int32_t>("query_length", {}, kOptional),
          .key_length = call.input<int32_t>("key_length", {}, kOptional),
          .bias_heads = bias.heads};
}

template <class T>
void launch_for_rows(void (*kernel)(AttentionRepair<T>), const AttentionRepair<T>& p, int64_t rows,
                     cudaStream_t stream) {
  if (!are_pack_aligned(p.d_query ? p.d_query.data : p.out.data, p.d_key.data, p.d_value.data)) {
    throw std::invalid_argument("the results are not aligned to 16 bytes");
  }
  const int64_t blocks = ceil_div(p.sequences * rows, kRepairWarps * kRowsPerWarp);
  launch(kernel, {blocks, dim3(kWarpSize, kRepairWarps)}, stream, p);
}

// The gradient reads through the pointers that the value writes through.
template <class T>
Items<T> as_mutable(Items<const T> x) {
  return {const_cast<T*>(x.data), x.group_stride, x.item_stride};
}

// The results alias the operands that hold cuDNN's.
void repair_value(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    AttentionRepair<T> p = read_repair<T>(call);
    p.out = call.output<T>("out", {p.queries, p.heads, p.width});
    p.logsumexp = call.output<float>("logsumexp", {p.heads, p.queries}, kOptional);
    launch_for_rows(repair_output_kernel<T>, p, int64_t{p.queries} * p.heads, stream);
  });
}

int64_t flag_words(int64_t sequences, int64_t key_heads) {
  return (sequences * key_heads + 1) * sizeof(RepairFlags) / sizeof(float);
}

int64_t stats_words(int64_t sequences, int64_t heads, int64_t queries) {
  return sequences * heads * queries * sizeof(RowStats) / sizeof(float);
}

void repair_gradient(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    AttentionRepair<T> p = read_repair<T>(call);
    const int t = p.queries, n = p.heads, s = p.keys, k = p.key_heads, d = p.width;
    p.d_out = call.input<T>("d_out", {t, n, d});
    p.out = as_mutable(call.input<T>("out", {t, n, d}));
    p.logsumexp = as_mutable(call.input<float>("logsumexp", {n, t}));
    p.d_query = call.output<T>("d_query", {t, n, d});
    p.d_key = call.output<T>("d_key", {s, k, d});
    p.d_value = call.output<T>("d_value", {s, k, d});
    p.d_bias = call.summed_output<T>("d_bias", {p.bias_heads, t, s});
    WorkspaceAllocator<float> workspace(call);
    const int64_t words = flag_words(p.sequences, k);
    p.flags = reinterpret_cast<RepairFlags*>(workspace.take(words));
    p.stats = reinterpret_cast<RowStats*>(workspace.take(stats_words(p.sequences, n, t)));

    check_cuda(cudaMemsetAsync(p.flags, 0, words * sizeof(float), stream));
    launch_for_rows(repair_d_query_kernel<T>, p, int64_t{t} * n, stream);
    launch_for_rows(repair_d_key_value_kernel<T>, p, int64_t{s} * k, stream);
    if (p.d_bias) {
      const dim3 block(kWarpSize * kRepairWarps);
      const auto kernel = repair_d_bias_kernel<T>;
      launch(kernel, {resident_blocks(kernel, block), block}, stream, p);
    }
  });
}

int64_t gradient_workspace(const Sizes& sizes) {
  const int64_t sequences = sizes.at("groups");
  return flag_words(sequences, sizes.at("k")) +
         stats_words(sequences, sizes.at("n"), sizes.at("t"));
}

const Registration<repair_value> kValue("jaxkern_cudnn_repair_fwd");
const Registration<repair_gradient> kGradient("jaxkern_cudnn_repair_vjp", gradient_workspace);

}  // namespace
}  // namespace jaxkern::attention
