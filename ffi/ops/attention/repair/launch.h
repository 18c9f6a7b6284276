// Gives the repair its memory, and launches its kernels.
#pragma once

#include "ops/attention/read.h"
#include "ops/attention/repair/problem.h"
#include "runtime/instances.h"

namespace jaxkern::attention {

struct RepairMemory {
  int32_t* flags;
  Logsumexp* exact_logsumexp;

  RepairMemory(Scratch& scratch, Extent n, bool is_gradient) {
    const int64_t rows = padded_length(is_gradient ? std::max(n.queries, n.keys) : n.queries);
    flags = scratch.take<int32_t>(n.items * n.heads * rows / kRowsPerFlag);
    exact_logsumexp = scratch.take<Logsumexp>(is_gradient * n.items * n.heads * n.queries);
  }

  void give_to(auto& p) const { p.flags = flags, p.exact_logsumexp = exact_logsumexp; }
};

// If the call has the kernel flag_rows, that runs first.
template <class T, class R>
void repair(const Instances& instances, const Attention<T, R>& p, Pass pass) {
  const bool by_key = rows_are_keys(pass);
  const RepairRows<T, R> rows = {p, by_key ? p.visibility.transposed() : p.visibility, pass,
                                 by_key ? p.key_heads * p.parts : p.heads};
  const int64_t flags =
      p.batch.size() * rows.heads * ceil_div(rows.visibility.rows.count, kRowsPerFlag);
  if (instances.has("flag_rows")) {
    const Instance kernel = instances["flag_rows"];
    kernel.launch({ceil_div(flags * kWarpSize, kernel.setting("threads"))}, rows);
  }
  instances["repair_rows"].launch({std::min<int64_t>(flags, instances.device.multiprocessors)},
                                  rows);
}

}  // namespace jaxkern::attention
