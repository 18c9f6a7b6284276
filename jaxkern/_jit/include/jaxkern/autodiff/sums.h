// The ways in which a load's derivative goes to memory. accumulation.py says which is for what.
#pragma once

#include <jaxkern/autodiff/values.h>

namespace jaxkern::autodiff {

struct PlainSum {
  template <class D, class Real>
  __forceinline__ void operator()(D& total, Real term) const {
    add_atomically(total, term);
  }
};

#ifdef JAXKERN_OPAQUE_FUNCTIONS
// A correction for rounding has no derivative.
using CorrectedSum = PlainSum;
using SampledSum = PlainSum;
#else
// Adds back what rounding loses. Less than a float's spacing is added with that probability, so the
// error stays near 2^-12 of the total, however many terms there are.
class CorrectedSum : public PlainSum {
 public:
  using PlainSum::operator();

  __forceinline__ void operator()(float& total, float term) { add_weighted(&total, term, 1); }

  // The term's loss stands for that of `weight` terms. The correction may be rounded too, if other
  // threads have raised the total meanwhile. A loop here would leave a warp's lanes apart.
  __forceinline__ void add_weighted(float* total, float term, float weight) {
    if (const float first = add_and_measure(total, term, weight); first != 0) {
      add_atomically(*total, add_and_measure(total, first, 1));
    }
  }

  // PCG's 32-bit generator.
  __forceinline__ u32 random() {
    state_ = state_ * 747796405u + 2891336453u;
    const u32 word = (state_ >> ((state_ >> 28) + 4) ^ state_) * 277803737u;
    return word >> 22 ^ word;
  }

 private:
  // Returns the correction.
  __forceinline__ float add_and_measure(float* total, float term, float weight) {
    if (term == 0) return 0;
    const float before = atomicAdd(total, term), size = fabsf(before);
    if (!(size > 1024 * fabsf(term) && size > 0x1p-100f && size < 0x1p127f)) return 0;
    const float lost = add(term, -add(add(before, term), -before));
    const float spacing = from_bits<float>(to_bits(before) & 0x7f800000) * 0x1p-23f;
    return spacing * floorf(__fdividef(weight * lost, spacing) + (random() >> 8) * 0x1p-24f);
  }

  u32 state_ = block_rank() * threads() + thread();
};

// Corrects for each batch of a thread's terms by one of them, chosen at random. That one is added
// after the others, so a warp waits for an old total once in a batch. The error is near 2^-11.
class SampledSum : public PlainSum {
 public:
  using PlainSum::operator();

  __forceinline__ void operator()(float& total, float term) {
    if (count_ == chosen_) {
      total_ = &total, term_ = term;
    } else {
      add_atomically(total, term);
    }
    if (++count_ == kBatch) end_batch();
  }

  __forceinline__ ~SampledSum() { end_batch(); }

 private:
  static constexpr u32 kBatch = 8;

  __forceinline__ void end_batch() {
    corrected_.add_weighted(total_, term_, kBatch);
    term_ = 0, count_ = 0, chosen_ = corrected_.random() % kBatch;
  }

  CorrectedSum corrected_;
  u32 count_ = 0, chosen_ = corrected_.random() % kBatch;
  float *total_ = nullptr, term_ = 0;
};
#endif

}  // namespace jaxkern::autodiff
