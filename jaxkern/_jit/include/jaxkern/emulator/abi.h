// The interface between an emulated kernel and the scheduler in ffi/runtime, which includes this.
// Stored programs hold kernels built against it: to change it, add a version beside this one.
#pragma once

namespace jaxkern::abi {

constexpr const char* kEntry = "jaxkern_emulate_1";                   // void(Block*)
constexpr const char* kHostEntry = "jaxkern_call_1";                  // void(HostCall*)
constexpr const char* kKeepsSubnormals = "jaxkern_keeps_subnormals";  // Present or absent.
constexpr int kPoison = 0xff;  // Memory that nothing has written reads as NaN, or -1.

struct Site {
  const char* file;
  int line;
};

// The lanes that took part in a warp operation, and the value that each passed.
struct Lanes {
  unsigned present;
  const unsigned long long* values;
};

struct Block {
  void* const* arrays;
  const long long* numbers;
  void* dynamic_shared;  // The same for all blocks on a thread of the host.
  unsigned grid[3], shape[3], index[3], item;
  // The entry starts threads until none is left. While one waits, it is called again.
  int threads, started;
  bool is_reversed;

  int (*sync_block)(Site, int thread, bool vote);  // Returns the number of votes.
  // A mask of 0 joins whichever lanes reach the same site.
  Lanes (*sync_warp)(Site, int thread, unsigned mask, unsigned long long value);
  void (*fail)(Site, const char* message);  // Does not return.
};

// Calls of a host function, for the items from `first` up to `last`.
struct HostCall {
  void* const* arrays;
  const long long* numbers;
  long long first, last;
  void* stream;  // On a GPU.
  // In the emulator. It throws if the kernel fails.
  void (*run_block)(void (*entry)(Block*), Block block, unsigned shared_bytes);
  bool is_reversed;
  char error[1024];  // Stays empty if all is well.
};

}  // namespace jaxkern::abi
