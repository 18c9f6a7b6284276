#include "ops/attention/flash/launch.cuh"
#include "ops/attention/flash/repair.cuh"

namespace jaxkern {

template <class T>
void repair_rows(const Attention<T>& p, AttentionPass pass, cudaStream_t stream) {
  const Visibility visibility = rows_are_keys(pass) ? p.visibility.transposed() : p.visibility;
  const int heads = rows_are_keys(pass) ? p.key_heads * p.parts : p.heads;
  const int64_t flags = p.batch.size() * heads * ceil_div(visibility.rows.count, kRowsPerFlag);
  launch(repair_rows_kernel<T>, {std::min<int64_t>(flags, multiprocessor_count()), kRepairThreads},
         stream, p, visibility, pass, heads);
}

template void repair_rows(const Attention<Float16>&, AttentionPass, cudaStream_t);
template void repair_rows(const Attention<BFloat16>&, AttentionPass, cudaStream_t);

}  // namespace jaxkern
