// Each thread runs until it ends or waits. Only one that waits keeps a fiber, so a kernel with no
// barrier is a plain loop. When none can run, those whose wait is over are released together.

#include "runtime/scheduler.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/fiber.h"

namespace jaxkern {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kSharedGuardBytes = 512;

std::string describe(abi::Site site) {
  return std::string(site.file) + ":" + std::to_string(site.line);
}

bool same(abi::Site a, abi::Site b) {
  return a.line == b.line && (a.file == b.file || std::strcmp(a.file, b.file) == 0);
}

class Scheduler {
 public:
  static Scheduler& of_this_thread() {
    thread_local const auto scheduler = std::make_unique<Scheduler>();
    return *scheduler;
  }

  void run(EmulatedEntry entry, const abi::Block& block, unsigned shared_bytes) {
    entry_ = entry;
    block_ = block;
    waiting_ = 0;
    block_.dynamic_shared = shared_;
    block_.sync_block = sync_block;
    block_.sync_warp = sync_warp;
    block_.fail = fail;
    std::memset(shared_, abi::kPoison, shared_bytes + kSharedGuardBytes);

    for (size_t used = 0; block_.started < block_.threads; ++used) {
      if (used == fibers_.size()) fibers_.emplace_back();
      fibers_[used].prepare(start);
      resume(fibers_[used]);
    }
    while (waiting_) {
      if (!release_warps()) release_block();
      resume_released();
    }

    const unsigned char* guard = shared_ + shared_bytes;
    if (guard[0] != abi::kPoison || std::memcmp(guard, guard + 1, kSharedGuardBytes - 1)) {
      abort_block("a thread wrote past the " + std::to_string(shared_bytes) +
                  " bytes of dynamic shared memory; raise shared_bytes=");
    }
  }

 private:
  enum class State { kRunningOrEnded, kAtBarrier, kInWarp, kReleased };

  struct Thread {
    State state = State::kRunningOrEnded;
    Fiber* fiber;
    abi::Site site;
    unsigned mask, participants;
    unsigned long long value;
  };

  static void start() {
    Scheduler& self = of_this_thread();
    self.entry_(&self.block_);
    self.current_->switch_to(self.host_);
  }

  static int sync_block(abi::Site site, int thread, bool vote) {
    Scheduler& self = of_this_thread();
    self.wait(thread, {State::kAtBarrier, self.current_, site, 0, 0, vote});
    return self.votes_;
  }

  static abi::Lanes sync_warp(abi::Site site, int thread, unsigned mask, unsigned long long value) {
    if (mask && !(mask >> thread % kLanes & 1)) {
      fail(site, "a lane is not in the mask that it gave");
    }
    Scheduler& self = of_this_thread();
    self.wait(thread, {State::kInWarp, self.current_, site, mask, 0, value});
    return {self.threads_[thread].participants, &self.exchanged_[thread / kLanes * kLanes]};
  }

  static void fail(abi::Site site, const char* message) {
    Scheduler& self = of_this_thread();
    self.failure_ = *site.file ? describe(site) + ": " + message : message;
    self.current_->switch_to(self.host_);
  }

  void wait(int thread, const Thread& waiting) {
    threads_[thread] = waiting;
    ++waiting_;
    current_->switch_to(host_);
  }

  void resume(Fiber& fiber) {
    current_ = &fiber;
    host_.switch_to(fiber);
    if (!failure_.empty()) abort_block(failure_);
  }

  void resume_released() {
    for (int i = 0; i < block_.threads; ++i) {
      Thread& thread = threads_[block_.is_reversed ? block_.threads - 1 - i : i];
      if (thread.state != State::kReleased) continue;
      thread.state = State::kRunningOrEnded;
      --waiting_;
      resume(*thread.fiber);
    }
  }

  // As on a GPU, lanes that have ended are not waited for.
  bool release_warps() {
    bool any = false;
    for (int first = 0; first < block_.threads; first += kLanes) {
      Thread* const lanes = &threads_[first];
      const auto lanes_where = [&](auto&& predicate) {
        unsigned found = 0;
        for (int lane = 0; lane < kLanes; ++lane) found |= unsigned{predicate(lanes[lane])} << lane;
        return found;
      };
      for (const Thread* thread = lanes; thread < lanes + kLanes; ++thread) {
        if (thread->state != State::kInWarp) continue;
        const unsigned alive =
            lanes_where([](Thread& t) { return t.state != State::kRunningOrEnded; });
        const unsigned participants = lanes_where([&](Thread& t) {
          return t.state == State::kInWarp && t.mask == thread->mask &&
                 (t.mask || same(t.site, thread->site));
        });
        if (thread->mask & alive & ~participants) continue;
        any = true;
        for (int lane = 0; lane < kLanes; ++lane) {
          if (!(participants >> lane & 1)) continue;
          lanes[lane].state = State::kReleased;
          lanes[lane].participants = participants;
          exchanged_[first + lane] = lanes[lane].value;
        }
      }
    }
    return any;
  }

  void release_block() {
    const auto begin = threads_.begin(), end = begin + block_.threads;
    if (const auto stuck = std::ranges::find(begin, end, State::kInWarp, &Thread::state);
        stuck != end) {
      abort_block(describe(stuck->site) + ": only some of the lanes in the mask reach this line");
    }
    const abi::Site site = std::ranges::find(begin, end, State::kAtBarrier, &Thread::state)->site;
    const auto arrived = std::count_if(begin, end, [&](const Thread& thread) {
      return thread.state == State::kAtBarrier && same(thread.site, site);
    });
    if (arrived < block_.threads) {
      abort_block(
          describe(site) + ": only " + std::to_string(arrived) + " of " +
          std::to_string(block_.threads) +
          " threads reach this barrier; move it out of the branch, and do not return before it");
    }
    votes_ = 0;
    for (auto thread = begin; thread != end; ++thread) {
      thread->state = State::kReleased;
      votes_ += thread->value;
    }
  }

  // Kernels own nothing, so their fibers need no unwinding.
  [[noreturn]] void abort_block(std::string message) {
    threads_.fill({});
    failure_.clear();
    const auto [x, y, z] = block_.index;
    throw std::invalid_argument(message + " (in block " + std::to_string(x) + ", " +
                                std::to_string(y) + ", " + std::to_string(z) + ")");
  }

  EmulatedEntry entry_;
  abi::Block block_;
  Fiber host_, *current_;
  std::deque<Fiber> fibers_;
  std::array<Thread, kMaxBlockThreads> threads_;
  std::array<unsigned long long, kMaxBlockThreads> exchanged_;
  int waiting_, votes_;
  std::string failure_;
  alignas(128) unsigned char shared_[kMaxSharedBytes + kSharedGuardBytes];
};

}  // namespace

void run_block(EmulatedEntry entry, abi::Block block, unsigned shared_bytes) {
  Scheduler::of_this_thread().run(entry, block, shared_bytes);
}

}  // namespace jaxkern
