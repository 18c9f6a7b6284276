#pragma once

namespace jaxkern {

// The three things that an op's kernels compute.
enum class Pass { kValue, kTangent, kGradient };

}  // namespace jaxkern
