// The extension module: the table of handlers, and the constants that Python needs.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "build_info.h"
#include "ops/attention/limits.h"
#include "ops/cluster/nearest_centroid/wide.h"
#include "ops/experts/grouped_gemm/problem.h"
#include "ops/experts/moe/problem.h"
#include "ops/linear/few_rows/problem.h"
#include "ops/loss/cross_entropy/problem.h"
#include "ops/norm/norm/problem.h"
#include "ops/sampling/sample/problem.h"
#include "ops/sampling/top_k/problem.h"
#include "ops/scan/causal_conv1d/problem.h"
#include "ops/scan/linear_attention/recurrent.h"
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
      {"attention_max_captured", attention::kMaxCaptured},
      {"attention_max_head_size", attention::kMaxHeadSize},
      {"attention_max_slice_width", attention::kMaxSliceWidth},
      {"attention_max_length", attention::kMaxSequenceLength},
      {"attention_max_logsumexp", attention::kMaxLogsumexp},
      {"attention_tile_rows", attention::kMaxTileRows},
      {"attention_unbounded_window", attention::kUnboundedWindow},
      {"centroid_chunk_bytes", cluster::kChunkBytes},
      {"centroid_max_narrow_width", cluster::kMaxNarrowWidth},
      {"centroid_run", cluster::kCentroidRun},
      {"centroid_stages", cluster::kStages},
      {"centroid_tile", cluster::kCentroidTile},
      {"conv_max_taps", scan::kMaxTaps},
      {"fixed_point_max_unroll", solve::kMaxUnroll},
      {"fixed_point_window_steps", solve::kWindowSteps},
      {"fixed_point_progress_words", sizeof(solve::Progress) / sizeof(int32_t)},
      {"fused_norm_max_row_bytes", norm::kFusedNormMaxRowBytes},
      {"gemm_block_columns", experts::kBlockColumns},
      {"gemm_float32_step", kTileColumns<float>},
      {"ignored_label", loss::kIgnoredLabel},
      {"linear_attention_chunk_steps", scan::kChunkSteps},
      {"linear_attention_gate_words", sizeof(scan::ChunkGates) / sizeof(float)},
      {"linear_attention_lane_elements", scan::kLaneElements},
      {"linear_attention_max_chunked_key_width", scan::kMaxChunkedKeyWidth},
      {"linear_attention_narrow_key_width", scan::kNarrowKeyWidth},
      {"linear_attention_max_width", scan::kMaxRecurrentWidth},
      {"linear_attention_min_log_decay", scan::kMinLogDecay},
      {"linear_max_parts", linear::kMaxParts},
      {"moe_max_experts", experts::kMaxExperts},
      {"sample_token_groups", sampling::kTokenGroups},
      {"scatter_table_bytes", sparse::kTableBytes},
      {"selective_scan_tile_steps", scan::kTileSteps},
      {"top_k_max_block_sort", sampling::kMaxBlockSort},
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
  module.attr("headers_digest") = JAXKERN_HEADERS_DIGEST;
  module.attr("constants") = jaxkern::constants();
  module.def("handlers", jaxkern::handlers);
}
