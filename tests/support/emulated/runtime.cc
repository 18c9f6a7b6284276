// What every library of emulated handlers has besides them: the emulated device, and its exports.

// clang-format off
#include "cpu/job.cc"
#include "runtime/fiber.cc"
#include "runtime/instances.cc"
#include "runtime/library.cc"
#include "runtime/scheduler.cc"
#include "xla/call.cc"
#include "xla/handler.cc"

#include "handlers.h"
#include "runtime/guarded_buffer.h"
// clang-format on

namespace jaxkern {

void run_grid(EmulatedEntry entry, abi::Block block, int64_t blocks, size_t shared_bytes) {
  if (shared_bytes > emulated_card.shared_bytes) throw std::runtime_error("too much shared memory");
  block.threads = block.shape[0] * block.shape[1] * block.shape[2];
  block.is_reversed = emulated_card.reverses_threads;
  block.grid[0] = blocks;
  block.grid[1] = block.grid[2] = 1;
  // Blocks start in order, as on a GPU. A scan's look-back counts on that.
  for (; block.index[0] < blocks; ++block.index[0]) run_block(entry, block, shared_bytes);
}

Job run_guarded(const CudaHandler& handler, RawCall call) {
  std::list<GuardedBuffer> results, operands;
  std::map<void*, void*> copies;  // An operand that is also a result has one copy.
  for (Buffer& result : call.results) {
    const bool has_values = std::ranges::count(call.operands, result.data, &Buffer::data);
    result.data = copies[result.data] = results.emplace_back(result, has_values).data();
  }
  for (Buffer& operand : call.operands) {
    const auto copy = copies.find(operand.data);
    operand.data =
        copy != copies.end() ? copy->second : operands.emplace_back(operand, true).data();
  }
  handler(call, nullptr);
  for (GuardedBuffer& operand : operands) operand.finish(false);
  for (GuardedBuffer& result : results) result.finish(true);
  return {{1, [](int64_t) {}}};
}

Device::Device(Stream)
    : capability(0),
      multiprocessors(emulated_card.multiprocessors),
      max_shared_bytes(emulated_card.shared_bytes) {}

// An instance is a library that emulation.py built.
void Device::launch(const Binary& binary, LaunchShape shape, const void* parameters,
                    size_t bytes) const {
  const Library library = load_library(binary.digest, binary.image);
  void* const arrays[] = {const_cast<void*>(parameters)};
  const long long numbers[] = {static_cast<long long>(bytes)};
  run_grid(library.entry, {.arrays = arrays, .numbers = numbers, .shape = {shape.threads, 1, 1}},
           shape.blocks, shape.shared_bytes);
}

// Only cards with TMA ask for these.
int Device::resident_clusters(const Binary&, LaunchShape) const { throw std::logic_error("TMA"); }
void Device::encode_tensor_map(void*, const TensorLayout&) const { throw std::logic_error("TMA"); }

#pragma GCC visibility push(default)
extern "C" {
int target_count() { return targets().size(); }
const char* target_name(int i) { return targets()[i].name; }
auto target_entry(int i) { return targets()[i].entry; }
int64_t target_workspace(int i, int count, const char** names, const int64_t* values) {
  Sizes sizes;
  for (int j = 0; j < count; ++j) sizes[names[j]] = values[j];
  return targets()[i].workspace(sizes);
}
void set_card(int multiprocessors, int shared_bytes, int reverses_threads) {
  emulated_card = {multiprocessors, shared_bytes, reverses_threads};
}
}
#pragma GCC visibility pop

}  // namespace jaxkern
