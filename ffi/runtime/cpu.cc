// Runs a launch in the emulator, with its blocks spread over XLA's threads. A host function's
// items are spread likewise.

#include <cfenv>
#include <cstring>
#include <optional>

#include "runtime/guarded_buffer.h"
#include "runtime/launch.h"
#include "runtime/library.h"
#include "xla/handler.h"

namespace jaxkern {
namespace {

constexpr int64_t kMaxTasks = 256;

// XLA's threads flush subnormal floats to 0, and a GPU does not.
class KeepingSubnormals {
 public:
  KeepingSubnormals() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeepingSubnormals() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

struct Emulation {
  Launch launch;
  Library library;
  bool is_reversed;

  int64_t blocks() const {
    return int64_t{launch.items} * launch.grid[0] * launch.grid[1] * launch.grid[2];
  }

  void run(const std::vector<void*>& arrays, int64_t first, int64_t last) const {
    std::optional<KeepingSubnormals> environment;
    if (library.keeps_subnormals) environment.emplace();
    if (library.host_entry) {
      return library.call(
          {arrays.data(), launch.numbers.data(), first, last, nullptr, run_block, is_reversed, {}});
    }
    abi::Block block{};
    block.arrays = arrays.data();
    block.numbers = launch.numbers.data();
    std::ranges::copy(launch.grid, block.grid);
    std::ranges::copy(launch.block, block.shape);
    block.threads = launch.block[0] * launch.block[1] * launch.block[2];
    block.is_reversed = is_reversed;
    for (int64_t i = first; i < last; ++i) {
      int64_t rest = is_reversed ? blocks() - 1 - i : i;
      for (int axis = 0; axis < 3; ++axis) {
        block.index[axis] = rest % launch.grid[axis];
        rest /= launch.grid[axis];
      }
      block.item = rest;
      run_block(library.entry, block, launch.shared_bytes);
    }
  }
};

// On one thread, so that even atomics repeat.
void run_guarded(const Emulation& emulation, size_t operands) {
  const std::vector<Buffer>& arrays = emulation.launch.arrays;
  std::vector<GuardedBuffer> copies;
  std::vector<void*> pointers;
  for (size_t i = 0; i < arrays.size(); ++i) {
    // A result that starts with values is an operand too.
    const auto is_same = [&](const Buffer& operand) { return operand.data == arrays[i].data; };
    copies.emplace_back(arrays[i], std::any_of(&arrays[0], &arrays[operands], is_same));
    pointers.push_back(copies.back().data());
  }
  emulation.run(pointers, 0, emulation.blocks());
  for (size_t i = 0; i < copies.size(); ++i) copies[i].finish(i >= operands);
}

Job emulate(const RawCall& call) {
  const Launch launch(call);
  const double threads = 1.0 * launch.block[0] * launch.block[1] * launch.block[2];
  if (threads > kMaxBlockThreads || launch.shared_bytes > kMaxSharedBytes) {
    throw std::invalid_argument("the block has too many threads, or too much shared memory");
  }
  const auto check = call.attribute<std::string_view>("check");
  const auto emulation = std::make_shared<const Emulation>(
      Emulation{launch, load_library(launch.digest, launch.image), check == "reversed"});
  if (!check.empty()) {
    return {
        {1, [=, operands = call.operands.size()](int64_t) { run_guarded(*emulation, operands); }}};
  }
  const int64_t blocks = emulation->blocks(), tasks = std::min(blocks, kMaxTasks);
  return {{tasks, [=, arrays = launch.pointers()](int64_t task) {
             emulation->run(arrays, blocks * task / tasks, blocks * (task + 1) / tasks);
           }}};
}

const Registration<emulate> kLaunch("jaxkern_launch");
const Registration<emulate, 1> kFunction("jaxkern_function_fwd");

}  // namespace
}  // namespace jaxkern
