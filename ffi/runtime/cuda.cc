// Launches users' kernels on a GPU, and calls their host functions.

#include "runtime/kernel_table.h"
#include "runtime/launch.h"
#include "runtime/library.h"
#include "xla/handler.h"

namespace jaxkern {
namespace {

void enqueue(const RawCall& call, Stream stream) {
  Launch launch(call);
  const StreamContext current(stream);
  int is_capturing = 0;
  driver().is_capturing(stream, &is_capturing);
  const auto kernel = KernelTable::of(current.context).find(launch.digest, is_capturing);
  const Handle function = kernel->prepare(
      {launch.symbol, launch.digest, launch.image, call.attribute<std::string_view>("ptx")},
      launch.shared_bytes);

  std::vector<void*> pointers = launch.pointers(), parameters;
  for (void*& pointer : pointers) parameters.push_back(&pointer);
  parameters.push_back(launch.numbers.data());
  const DriverLaunch config = {launch.grid, launch.block, launch.shared_bytes, stream};
  driver().launch(&config, function, parameters.data(), nullptr);
  if (!is_capturing) kernel->record_launch(stream);
}

void call_host_function(const RawCall& call, Stream stream) {
  const Launch launch(call);
  const std::vector<void*> pointers = launch.pointers();
  const StreamContext current(stream);
  load_library(launch.digest, launch.image, current.context)
      .call({pointers.data(), launch.numbers.data(), 0, launch.items, stream, nullptr, false, {}});
}

const Registration<enqueue> kLaunch("jaxkern_launch");
// It may allocate or wait, so a graph cannot record it.
const Registration<call_host_function> kFunction("jaxkern_function_fwd", no_workspace,
                                                 Capture::kRefused);

}  // namespace
}  // namespace jaxkern
