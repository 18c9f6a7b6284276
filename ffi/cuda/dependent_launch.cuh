// A dependent launch starts while the kernel before it is finishing. It needs sm_90.
//
// Until it has waited, a kernel may prefetch to L2, but may not otherwise touch global memory. It
// may not use `load` or __ldg at all, since the compiler can move those ahead of the wait.
#pragma once

namespace jaxkern {

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only for a kernel whose own handler launches the next one. XLA's kernels are dependent launches
// too, but may load their operands ahead of their wait.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace jaxkern
