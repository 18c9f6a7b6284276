// A dependent launch starts while the kernel before it is still running. It needs sm_90.
//
// It joins the kernels of one handler, and never those of two calls. XLA's own kernels may load
// their operands before they wait, so a kernel that let one of them start early could be read
// stale.
#pragma once

namespace jaxkern {

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// What that kernel writes must be read after this, and not by `load` or __ldg, which the compiler
// can move ahead of it.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace jaxkern
