#include "ops/experts/moe/problem.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::experts {
namespace {

int read_experts(const Call& call) {
  const int64_t experts = call.option<int64_t>("experts");
  if (experts < 1 || experts > kMaxExperts)
    throw std::invalid_argument("there is no kernel for this many experts");
  return experts;
}

int read_slots(const Call& call) {
  const int64_t slots = int64_t{call.size("ids", -2)} * call.size("ids", -1);
  if (slots > kMaxAxisLength) throw std::invalid_argument("there are too many ids");
  return slots;
}

template <class T, class... Pointers>
void check_packs(int width, const Pointers*... arrays) {
  if (width % kPackSize<T> || !are_pack_aligned(arrays...)) {
    throw std::invalid_argument("an array's rows are not aligned to 16 bytes");
  }
}

void launch_threads(const Instance& kernel, int64_t threads, const auto& p) {
  kernel.launch({ceil_div(threads, kernel.setting("threads"))}, p);
}

int64_t count_words(int64_t items, int64_t slots, int64_t experts) {
  const int blocks = SortSlots::blocks_for(slots);
  return blocks > 1 ? items * blocks * (experts + 1) : 0;
}

int64_t sort_workspace_size(const Sizes& sizes) {
  return count_words(sizes.at("groups") * sizes.at("items"), sizes.at("m"), sizes.at("g"));
}

void sort_slots(const Call& call, Stream stream) {
  const int top = call.size("ids", -1), slots = read_slots(call), experts = read_experts(call);
  const SortSlots p = {
      .batch = call.batch(),
      .slots = slots,
      .top = top,
      .experts = experts,
      .blocks = SortSlots::blocks_for(slots),
      .ids = call.input<int32_t>("ids", {slots / top, top}),
      .counts = call.workspace<int32_t>(count_words(call.batch().size(), slots, experts)).data(),
      .order = call.output<int32_t>("order", {slots}),
      .tokens = call.output<int32_t>("tokens", {slots}),
      .bounds = call.output<int32_t>("bounds", {experts, 2})};
  const Instances instances(call, stream);
  const Grid grid = {.blocks = p.batch.size() * p.blocks,
                     .shared_bytes = int64_t(p.shared_bytes())};
  if (p.blocks > 1) instances["count_slots"].launch(grid, p);
  instances["place_slots"].launch(grid, p);
}

void combine(const Call& call, Stream stream) {
  const int top = call.size("ids", -1), slots = read_slots(call), tokens = slots / top;
  const int width = call.size("terms", -1);
  dispatch<Float16, BFloat16, float>(call.dtype("terms"), [&]<class T>() {
    const Combine<T> p = {.tokens = call.batch().size() * tokens,
                          .top = top,
                          .experts = read_experts(call),
                          .row_packs = width / kPackSize<T>,
                          .applies_gates = call.option<bool>("apply_gates"),
                          .terms = call.contiguous_input<T>("terms", {slots, width}),
                          .ids = call.contiguous_input<int32_t>("ids", {tokens, top}),
                          .gates = call.contiguous_input<float>("gates", {tokens, top}),
                          .out = call.output<T>("result", {tokens, width}).data};
    check_packs<T>(width, p.terms, p.out);
    launch_threads(Instances(call, stream)["combine_terms"], p.tokens * p.row_packs, p);
  });
}

void activation_gradient(const Call& call, Stream stream) {
  const int top = call.size("ids", -1), slots = read_slots(call), tokens = slots / top;
  const int width = call.size("u", -1);
  const int64_t hidden_width = int64_t{width} * (call.option<bool>("is_gated") ? 2 : 1);
  dispatch<Float16, BFloat16, float>(call.dtype("u"), [&]<class T>() {
    const ActivationGradient<T> p = {
        .items = call.batch().size(),
        .slots = slots,
        .top = top,
        .experts = read_experts(call),
        .width = width,
        .order = call.contiguous_input<int32_t>("order", {slots}),
        .ids = call.contiguous_input<int32_t>("ids", {tokens, top}),
        .gates = call.contiguous_input<float>("gates", {tokens, top}),
        .hidden = call.contiguous_input<T>("hidden", {slots, hidden_width}),
        .u = call.contiguous_input<T>("u", {slots, width}),
        .d_hidden = call.output<T>("d_hidden", {slots, hidden_width}, kOptional).data,
        .weighted = call.output<T>("weighted", {slots, width}, kOptional).data,
        .d_gates = call.output<float>("d_gates", {tokens, top}).data,
        .tokens = call.output<int32_t>("tokens", {slots}).data};
    check_packs<T>(width, p.hidden, p.u, p.d_hidden, p.weighted);
    launch_threads(Instances(call, stream)["activation_gradient"], p.items * slots * kWarpSize, p);
  });
}

const Registration<sort_slots> kSort("jaxkern_moe_sort", sort_workspace_size);
const Registration<combine> kCombine("jaxkern_moe_combine");
const Registration<activation_gradient> kActivationGradient("jaxkern_moe_activation_gradient");

}  // namespace
}  // namespace jaxkern::experts
