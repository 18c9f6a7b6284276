// Runs the threads of a CUDA block on one thread of the host.
#pragma once

#include "jaxkern/emulator/abi.h"

namespace jaxkern {

using EmulatedEntry = void (*)(abi::Block*);

constexpr int kMaxBlockThreads = 1024;
constexpr unsigned kMaxSharedBytes = 227 << 10;

// Throws if threads wait for others that never come, or if the kernel fails.
void run_block(EmulatedEntry entry, abi::Block block, unsigned shared_bytes);

}  // namespace jaxkern
