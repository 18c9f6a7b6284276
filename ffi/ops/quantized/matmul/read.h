// Finds a quantised weight among a call's operands.
#pragma once

#include "ops/quantized/matmul/problem.h"
#include "runtime/instances.h"

namespace jaxkern::quantized {

// The arrays' element types vary, so each is checked by the bytes that the kernel will read.
inline PackedWeights read_weights(const Call& call, const Instance& kernel,
                                  const std::string& suffix = "") {
  const std::string codes = "codes" + suffix;
  const int group_size = kernel.setting("group_size");
  PackedWeights weights = {.matrices = call.size(codes, -4),
                           .input_tiles = call.size(codes, -3),
                           .output_tiles = call.size(codes, -2),
                           .sets = call.buffer(codes)->shape[0]};
  if (weights.sets != 1 && weights.sets != call.batch().groups) {
    throw std::invalid_argument("the codes do not match the batch");
  }
  if (weights.output_tiles > UINT32_MAX / kernel.setting("tile_bytes")) {
    throw std::invalid_argument("the weight has too many outputs; split it");
  }
  weights.groups =
      group_size ? ceil_div(int64_t{weights.input_tiles} * kTileInputs, group_size) : 1;
  const auto array = [&](const char* name, int rows, int tile_bytes, int alignment) {
    const Buffer* const found = call.buffer(name + suffix);
    const size_t tiles = weights.sets * weights.matrices * rows * weights.output_tiles;
    if (!found || found->bytes != tiles * tile_bytes || uintptr_t(found->data) % alignment) {
      throw std::invalid_argument(std::string(name) + " has the wrong size, or is not aligned");
    }
    return found->data;
  };
  weights.codes = array("codes", weights.input_tiles, kernel.setting("tile_bytes"), kPackBytes);
  weights.scales = array("scales", weights.groups, kernel.setting("scale_bytes"), 4);
  if (kernel.setting("has_zero_points")) {
    weights.zero_points = array("zero_points", weights.groups, kTileOutputs, 4);
  }
  return weights;
}

}  // namespace jaxkern::quantized
