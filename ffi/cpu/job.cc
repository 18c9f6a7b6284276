#include "cpu/job.h"

#include <algorithm>
#include <thread>

namespace jaxkern {

JobRun::JobRun(Job job, std::function<void(const std::exception*)> finish)
    : job_(std::move(job)), finish_(std::move(finish)) {
  for (const Stage& stage : job_) total_ += stage.tasks;
  if (total_ == 0) finish_(nullptr);
}

int64_t JobRun::useful_workers() const {
  int64_t maximum = 0;
  for (const Stage& stage : job_) maximum = std::max(maximum, stage.tasks);
  return maximum;
}

void JobRun::work() {
  auto stage = job_.begin();
  int64_t stage_start = 0;
  for (int64_t task = taken_++; task < total_; task = taken_++) {
    while (task >= stage_start + stage->tasks) stage_start += stage++->tasks;
    // Every earlier task has been taken by a running thread, so this wait ends.
    while (done_ < stage_start) std::this_thread::yield();
    try {
      stage->run(task - stage_start);
    } catch (const std::exception& error) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_.emplace(error.what());
    }
    if (++done_ == total_) finish_(error_ ? &*error_ : nullptr);
  }
}

}  // namespace jaxkern
