// The persistent block of every pass: its tiling, its tasks and its shared memory.
//
// A task is one tile of one head's rows, 64 for each consumer. The producer draws tasks from a
// counter. For each it copies the rows' operands, which stay resident, and then streams the
// columns' operands through a ring, one matrix to a stage:
//
//   pass                       resident   streamed
//   value                      Q          K, V
//   tangent                    Q, dQ      dK, K, dV, V
//   gradient of Q, or of bias  Q, dO      V, K
//   of K, with or without V    K, V       dO, Q
//   of V alone                 K          Q, dO
//
// Shared memory: BlockControl, the stages, and the resident tiles.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/attention/flash/schedule.h"
#include "ops/attention/pairs.cuh"

namespace jaxkern::attention {

constexpr int kMaxResidentStages = 2;
// A consumer may still be in the task before those whose tiles are resident.
constexpr int kTaskSlots = kMaxResidentStages + 2;

// What follows from the Config of _ops/attention/plan.py. Keys and values are up to 64 times
// kKeyTiles and kValueTiles wide.
template <class Config>
struct PassTiling : Config {
  using Config::kPass, Config::kKeyTiles, Config::kValueTiles;
  using enum Pass;
  static constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  static constexpr int kColumnTiles = Config::kColumns / kTileSize;
  static constexpr bool kIsModified = kHasScoreFunction<Config>;

  static constexpr bool kHasOneResident = kPass == kValue || kPass == kValueGradient;
  static constexpr int kSecondResidentTiles = kHasOneResident     ? 0
                                              : kPass == kTangent ? kKeyTiles
                                                                  : kValueTiles;
  static constexpr int kResidentTiles = kKeyTiles + kSecondResidentTiles;  // For each consumer.
  static constexpr int kStreams = kPass == kTangent ? 4 : 2;
  static constexpr int kScoreStream = kHasOneResident ? 0 : 1;  // The other factor of S.
  static constexpr int kStageTiles = kKeyTiles * kColumnTiles;
  static_assert(kValueTiles <= kKeyTiles);

  static constexpr int width_tiles(int stream) {
    return stream == kScoreStream || (kPass == kTangent && stream == 0) ? kKeyTiles : kValueTiles;
  }
};

struct Task : TileRange {
  int item, head;  // A negative item means that no task is left.
  int group, item_in_group;
  int steps, key_head;
  // A task of the bias's gradient has at most one step. The last task of a ticket gives its number.
  Visit visit;
  int finished_ticket;

  // A task counts its columns from `begin` to `end`. This is the step at such a position.
  template <class Tiling>
  __device__ Visit visit_at(int position) const {
    if constexpr (Tiling::kPass == Pass::kBiasGradient) return visit;
    return {__ldg(&visits[position / Tiling::kColumns].word)};
  }

  template <class Tiling>
  __device__ int column_at(int position) const {
    constexpr bool kIsListed = Tiling::kHasMask || Tiling::kPass == Pass::kBiasGradient;
    return kIsListed ? visit_at<Tiling>(position).column() : position;
  }

  __device__ bool is_interior(int column) const {
    return interior_begin <= column && column < interior_end;
  }
};

template <class T, int kCount>
struct alignas(16) Array {
  T at[kCount];
};

// NVRTC 13.0 gives the members after a [[no_unique_address]] one offsets that sizeof does not count.
struct Absent {};
template <bool kIsPresent, class T>
using PresentIf = std::conditional_t<kIsPresent, T, Absent>;

// What comes with each stage of the score stream.
template <class Tiling>
struct ColumnData {
  template <class T, int kCount = Tiling::kColumns>
  using ByStage = Array<T, kCount>[Tiling::kMaxStages];

  PresentIf<Tiling::kRowsAreKeys, ByStage<QueryStats, Tiling::kColumnTiles>> stats;
  PresentIf<Tiling::kRowsAreKeys && Tiling::kIsModified, ByStage<float>> low_shifts;
  PresentIf<Tiling::kHasDropout, ByStage<uint32_t>> dropout_words;
  PresentIf<Tiling::kHasIds, ByStage<int32_t>> ids;
};

template <class Tiling>
struct alignas(alignof(SquareTile<BFloat16>)) BlockControl {
  ColumnData<Tiling> columns;
  PipelineBarriers<Tiling::kMaxStages> ring;
  PipelineBarriers<kMaxResidentStages> residents;
  Task tasks[kTaskSlots];
  int ticket;
};

template <class Tiling>
struct BlockLayout {
  static constexpr size_t bytes(int stages, int resident_stages) {
    const int tiles = stages * Tiling::kStageTiles +
                      resident_stages * Tiling::kConsumers * Tiling::kResidentTiles;
    return sizeof(BlockControl<Tiling>) + tiles * kTileBytes;
  }

  // With fewer stages than this, they are worth more than a second set of resident tiles.
  static constexpr int kWantedStages = Tiling::kPass == Pass::kBiasGradient ? 2 : 4;
  static constexpr int kResidentStages =
      bytes(kWantedStages, kMaxResidentStages) <= Tiling::kSharedBytes ? kMaxResidentStages : 1;
  static constexpr int kStages =
      stages_for([](int stages) { return bytes(stages, kResidentStages); }, Tiling::kSharedBytes,
                 Tiling::kMaxStages);
  // Otherwise a consumer would wait for a stage that it still holds.
  static_assert(kStages > 1 || !(kAreGemmsAsynchronous || Tiling::kPass == Pass::kValue ||
                                 Tiling::kPass == Pass::kKeyValueGradient));
};

template <class Tiling>
struct BlockMemory : BlockLayout<Tiling> {
  using Tile = SquareTile<typename Tiling::T>;
  BlockControl<Tiling>& control;

  __device__ BlockMemory() : control(*dynamic_shared_memory<BlockControl<Tiling>>()) {}

  // [width tiles][column tiles]
  __device__ Tile* stage(int index) const {
    return reinterpret_cast<Tile*>(&control + 1) + index * Tiling::kStageTiles;
  }
  __device__ Tile* resident(int index, int consumer) const {
    return stage(this->kStages) + (index * Tiling::kConsumers + consumer) * Tiling::kResidentTiles;
  }
};

template <class Config, class Layout = BlockLayout<PassTiling<Config>>>
constexpr Block kPassBlock = {pipeline_threads(Config::kConsumers),
                              Layout::bytes(Layout::kStages, Layout::kResidentStages), 1};

}  // namespace jaxkern::attention
