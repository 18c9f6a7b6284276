// An expert layer. Slot t * top + j is token t's j-th choice. Slots are sorted by expert, and those
// whose id is out of range come last. With grouped GEMMs over the sorted rows:
//
//   value     hidden = x[token] w_in,   y[t] = sum_j gate act(hidden) w_out
//   gradient  u = d_y[token] w_out^T,   d_gate = u . act(hidden),   d_hidden = gate u act'(hidden),
//             d_w_out = (gate act(hidden))^T d_y[token],   d_w_in = x[token]^T d_hidden,
//             d_x[t] = sum_j d_hidden w_in^T
//
// So the gradient needs only `hidden`. It is stored by slot, as are the terms of both sums over j.
#pragma once

namespace jaxkern {

constexpr int kMaxExperts = 8191;  // The sort has a counter for each in shared memory.

}  // namespace jaxkern
