// Stacks that one thread of the host switches between.
#pragma once

#include <memory>

namespace jaxkern {

class Fiber {
 public:
  Fiber();  // Stands for the thread's own stack until `prepare` gives it another.
  ~Fiber();

  // The next switch to this fiber calls `start`, which must not return.
  void prepare(void (*start)());
  void switch_to(Fiber& next);

 private:
  struct Context;
  std::unique_ptr<Context> context_;
  char* stack_ = nullptr;
};

}  // namespace jaxkern
