// The repair computes flagged rows of a result again, from their visible pairs alone.
//
// The attention kernels flag their own rows. For the results of cuDNN and of the decoding kernel,
// flag_rows does. cuDNN also gives wrong numbers for a row that sees nothing, and overflows for
// some very negative scores.
#pragma once

#include "ops/attention/problem.h"

namespace jaxkern::attention {

template <class T, class R>
struct RepairRows {
  Attention<T, R> problem;
  Visibility visibility;  // With the pass's own rows.
  Pass pass;
  int heads;  // How many the pass's results have.

  JAXKERN_INLINE int flags_per_head() const {
    return padded_length(visibility.rows.count) / kRowsPerFlag;
  }
};

}  // namespace jaxkern::attention
