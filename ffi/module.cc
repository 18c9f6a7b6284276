// The extension module: the table of handlers, and the constants that Python needs.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "build_info.h"
#include "ops/attention/decode/problem.h"
#include "ops/attention/limits.h"
#include "ops/cluster/nearest_centroid/problem.h"
#include "ops/experts/moe/problem.h"
#include "ops/loss/cross_entropy/problem.h"
#include "ops/norm/norm/problem.h"
#include "ops/sampling/sample/problem.h"
#include "ops/sampling/top_k/problem.h"
#include "ops/scan/causal_conv1d/problem.h"
#include "ops/scan/linear_attention/problem.h"
#include "ops/scan/selective_scan/problem.h"
#include "ops/solve/fixed_point/problem.h"
#include "ops/sparse/scatter/problem.h"
#include "runtime/scheduler.h"
#include "xla/handler.h"

namespace nb = nanobind;

namespace jaxkern {
namespace {

std::map<std::string, int64_t> constants() {
  return {
      {"max_axis_length", kMaxAxisLength},
      {"max_block_threads", kMaxBlockThreads},
      {"emulator_shared_bytes", kMaxSharedBytes},
      {"attention_max_decode_group", kMaxDecodeGroup},
      {"attention_max_decode_head_size", kMaxDecodeHeadSize},
      {"attention_max_head_size", kMaxHeadSize},
      {"attention_max_length", kMaxSequenceLength},
      {"attention_max_logsumexp", kMaxLogsumexp},
      {"attention_tile_rows", kMaxTileRows},
      {"attention_unbounded_window", kUnboundedWindow},
      {"centroid_chunk_bytes", kChunkBytes},
      {"centroid_max_narrow_width", kMaxNarrowWidth},
      {"centroid_run", kCentroidRun},
      {"centroid_tile", kCentroidTile},
      {"conv_max_taps", kMaxTaps},
      {"fixed_point_max_unroll", kMaxUnroll},
      {"fixed_point_window_steps", kWindowSteps},
      {"fixed_point_progress_words", sizeof(Progress) / sizeof(int32_t)},
      {"fused_norm_max_row_bytes", kFusedNormMaxRowBytes},
      {"ignored_label", kIgnoredLabel},
      {"linear_attention_chunk_steps", kChunkSteps},
      {"linear_attention_gate_words", sizeof(ChunkGates) / sizeof(float)},
      {"linear_attention_max_chunked_key_width", kMaxChunkedKeyWidth},
      {"linear_attention_max_width", kMaxRecurrentWidth},
      {"linear_attention_min_log_decay", kMinLogDecay},
      {"moe_max_experts", kMaxExperts},
      {"sample_token_groups", kTokenGroups},
      {"scatter_table_bytes", kTableBytes},
      {"selective_scan_tile_steps", kTileSteps},
      {"top_k_max_block_sort", kMaxBlockSort},
  };
}

nb::list handlers() {
  nb::list table;
  for (const Target& target : targets()) {
    table.append(nb::make_tuple(target.platform, target.name,
                                nb::capsule(reinterpret_cast<void*>(target.entry)),
                                nb::cpp_function(target.workspace)));
  }
  return table;
}

}  // namespace
}  // namespace jaxkern

NB_MODULE(_ffi, module) {
  module.attr("jaxlib_version") = JAXKERN_JAXLIB;
  module.attr("cuda_architectures") = JAXKERN_ARCHITECTURES;
  module.attr("cuda_version") = JAXKERN_CUDA_VERSION;
  module.attr("no_cuda_reason") = JAXKERN_NO_CUDA_REASON;
  module.attr("constants") = jaxkern::constants();
  module.def("handlers", jaxkern::handlers);
}
