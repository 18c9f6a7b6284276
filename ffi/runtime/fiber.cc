#include "runtime/fiber.h"

#include <sys/mman.h>

#include <stdexcept>

// ucontext makes a system call for each switch, and is some 30 times slower.
#if defined(__x86_64__) && defined(__ELF__) && !defined(__SANITIZE_ADDRESS__)
#define JAXKERN_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace jaxkern {
namespace {

// A GPU thread has 512 KiB at most. The odd page keeps stacks out of each other's cache sets.
constexpr size_t kStackBytes = (640 + 4) << 10;

}  // namespace

#ifdef JAXKERN_OWN_SWITCH

struct Fiber::Context {
  void* top;
};

// Saves the registers that a call must preserve on one stack, and takes them from another.
extern "C" void jaxkern_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl jaxkern_switch_stack
  .hidden jaxkern_switch_stack
  .type jaxkern_switch_stack, @function
jaxkern_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void Fiber::switch_to(Fiber& next) { jaxkern_switch_stack(&context_->top, next.context_->top); }

#else

struct Fiber::Context : ucontext_t {};

void Fiber::switch_to(Fiber& next) { swapcontext(context_.get(), next.context_.get()); }

#endif

Fiber::Fiber() : context_(std::make_unique<Context>()) {}

Fiber::~Fiber() {
  if (stack_) munmap(stack_, kStackBytes);
}

void Fiber::prepare(void (*start)()) {
  if (!stack_) {  // Only the pages that get used take memory.
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* mapped = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
    if (mapped == MAP_FAILED) throw std::runtime_error("there is no memory for a thread's stack");
    stack_ = static_cast<char*>(mapped);
#ifdef MADV_NOHUGEPAGE
    madvise(stack_, kStackBytes, MADV_NOHUGEPAGE);
#endif
  }
#ifdef JAXKERN_OWN_SWITCH
  // Six registers, `start` to return into, and a null return address that aligns its frame.
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes) - 8;
  top[6] = reinterpret_cast<void*>(start);
  top[7] = nullptr;
  context_->top = top;
#else
  getcontext(context_.get());
  context_->uc_stack.ss_sp = stack_;
  context_->uc_stack.ss_size = kStackBytes;
  makecontext(context_.get(), start, 0);
#endif
}

}  // namespace jaxkern
