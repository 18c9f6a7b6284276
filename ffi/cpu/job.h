// The CPU parallel loop. How work is cut into tasks never depends on the number of threads, so
// results do not either.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

namespace jaxkern {

// Independent tasks, numbered from 0.
struct Stage {
  int64_t tasks;
  std::function<void(int64_t)> run;
};

// Stages that run one after another. They outlive the handler, so they capture by value.
using Job = std::vector<Stage>;

class JobRun {
 public:
  // `finish` is called once, after the last task, with the first error or null.
  JobRun(Job job, std::function<void(const std::exception*)> finish);

  int64_t useful_workers() const;

  // Takes tasks until none is left. Any number of threads may call it, and one is enough.
  void work();

 private:
  const Job job_;
  const std::function<void(const std::exception*)> finish_;
  int64_t total_ = 0;
  std::atomic<int64_t> taken_ = 0, done_ = 0;
  std::mutex error_mutex_;
  std::optional<std::runtime_error> error_;
};

}  // namespace jaxkern
