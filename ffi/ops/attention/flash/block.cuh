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
// A head that is too wide for one consumer's registers is cut into slices. Then a task has 64 rows,
// and a matrix takes a stage for each slice. Both consumers compute all of the scores, and each
// sums one slice of the result. A third slice takes a second launch.
//
// Shared memory: BlockControl, the stages, the resident tiles, a ring for the bias, and the tiles
// of query_sums.cuh.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/attention/flash/schedule.h"
#include "ops/attention/pairs.cuh"

namespace jaxkern::attention {

using SumTile = SumGroup[kTileSize / 8];

constexpr int kMaxResidentStages = 2, kBiasStages = 2;
// A consumer may still be in the task before those whose tiles are resident.
constexpr int kTaskSlots = kMaxResidentStages + 2;

// What follows from the Config of _ops/attention/plan.py. A slice's keys and values are up to 64
// times kKeyTiles and kValueTiles wide.
template <class Config>
struct PassTiling : Config {
  using Config::kPass, Config::kKeyTiles, Config::kValueTiles;
  using enum Pass;
  static constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  static constexpr int kColumnTiles = Config::kColumns / kTileSize;
  static constexpr bool kIsModified = kHasScoreFunction<Config>;

  static constexpr bool kIsSliced = Config::kSlices > 1;
  static constexpr int kRows = kIsSliced ? kTileSize : Config::kConsumers * kTileSize;
  // The residents are in parts, one for each slice or else for each consumer.
  static constexpr int kParts = kIsSliced ? Config::kSlices : Config::kConsumers;
  // Otherwise the ring may hold only one matrix.
  static constexpr bool kOverlapsGemms = kAreGemmsAsynchronous && !kIsSliced;
  // One for each SumTile of a step.
  static constexpr int kAdders = Config::kSumsQueries ? kKeyTiles * kColumnTiles : 0;
  static_assert(kAdders <= kMaxAdders);

  // The two results take so many registers that the producer gives up all that it can.
  static constexpr bool kHasFewRegisters = kPass == kKeyValueGradient && kKeyTiles > 2;

  static constexpr bool kHasOneResident = kPass == kValue || kPass == kValueGradient;
  static constexpr int kSecondResidentTiles = kHasOneResident     ? 0
                                              : kPass == kTangent ? kKeyTiles
                                                                  : kValueTiles;
  static constexpr int kResidentTiles = kKeyTiles + kSecondResidentTiles;  // In each part.
  static constexpr int kBiasTiles = Config::kStagesBias ? kRows / kTileSize * kColumnTiles : 0;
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

// Goes through a task's steps. With keys as the rows it starts from the last queries, and takes
// all of a tile's query heads in turn. So under a causal mask all tasks start at the same place.
template <class Tiling>
struct Walk {
  int heads, head_in_task = 0, position;

  __device__ Walk(const AttentionOf<Tiling>& p, const Task& task)
      : heads(heads_of_task(p)),
        position(Tiling::kRowsAreKeys ? task.end - Tiling::kColumns : task.begin) {}

  // The query heads that one task meets.
  __device__ static int heads_of_task(const AttentionOf<Tiling>& p) {
    return Tiling::kRowsAreKeys ? p.group_size() / p.parts : 1;
  }

  __device__ int query_head(const Task& task) const { return task.head * heads + head_in_task; }

  __device__ void advance() {
    if constexpr (!Tiling::kRowsAreKeys) {
      position += Tiling::kColumns;
    } else if (++head_in_task == heads) {
      head_in_task = 0;
      position -= Tiling::kColumns;
    }
  }
};

template <class T, int kCount>
struct alignas(16) Array {
  T at[kCount];
};

// NVRTC 13.0 gives the members after a [[no_unique_address]] one offsets that sizeof does not
// count.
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
  PipelineBarriers<kBiasStages> bias;
  PipelineBarriers<1> weights, sums[kMaxAdders];  // For query_sums.cuh.
  Task tasks[kTaskSlots];
  int ticket;
};

template <class Tiling>
struct BlockLayout {
  static constexpr size_t bytes(int stages, int resident_stages) {
    const int tiles = stages * Tiling::kStageTiles +
                      resident_stages * Tiling::kParts * Tiling::kResidentTiles +
                      kBiasStages * Tiling::kBiasTiles + kWeightTiles;
    return sizeof(BlockControl<Tiling>) + tiles * kTileBytes + Tiling::kAdders * sizeof(SumTile);
  }

  static constexpr int kWeightTiles =
      Tiling::kSumsQueries ? Tiling::kConsumers * Tiling::kColumnTiles : 0;

  // With fewer stages than this, they are worth more than a second set of resident tiles.
  static constexpr int kWantedStages = Tiling::kPass == Pass::kBiasGradient ? 2 : 4;
  static constexpr int kResidentStages =
      bytes(kWantedStages, kMaxResidentStages) <= Tiling::kSharedBytes ? kMaxResidentStages : 1;
  static constexpr int kStages =
      stages_for([](int stages) { return bytes(stages, kResidentStages); }, Tiling::kSharedBytes,
                 Tiling::kMaxStages);
  // Otherwise a consumer would wait for a stage that it still holds.
  static constexpr bool kHoldsTwoMatrices = Tiling::kOverlapsGemms ||
                                            Tiling::kPass == Pass::kValue ||
                                            Tiling::kPass == Pass::kKeyValueGradient;
  static_assert(kStages >= (1 + kHoldsTwoMatrices) * Tiling::kSlices);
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
  __device__ Tile* resident(int index, int part) const {
    return stage(this->kStages) + (index * Tiling::kParts + part) * Tiling::kResidentTiles;
  }
  // [row tiles][column tiles], each with the queries as its rows.
  __device__ Tile* bias(int index) const {
    return resident(this->kResidentStages, 0) + index * Tiling::kBiasTiles;
  }
  __device__ Tile* weights(int consumer) const {
    return bias(kBiasStages) + consumer * Tiling::kColumnTiles;
  }
  __device__ SumTile& sums(int adder) const {
    return reinterpret_cast<SumTile*>(weights(Tiling::kConsumers))[adder];
  }
};

// A reader's place in the sequence of the block's tasks.
template <class Tiling>
class TaskQueue {
 public:
  __device__ explicit TaskQueue(const BlockMemory<Tiling>& shared)
      : tasks_(shared.control.tasks),
        residents_(shared.control.residents, shared.kResidentStages) {}

  // Waits for the next task and its residents, and returns whether there is one.
  __device__ bool next() {
    residents_.wait();
    slot_ = (slot_ + 1) % kTaskSlots;
    return task().item >= 0;
  }

  __device__ const Task& task() const { return tasks_[slot_]; }
  __device__ int resident_stage() const { return residents_.stage(); }
  __device__ void release_residents() { residents_.release(); }

 private:
  const Task* const tasks_;
  Pipeline residents_;
  unsigned slot_ = ~0u;
};

template <class Config, class Layout = BlockLayout<PassTiling<Config>>>
constexpr Block kPassBlock = {
    pipeline_threads(Config::kConsumers) + Config::kSumsQueries * kSpareThreads,
    Layout::bytes(Layout::kStages, Layout::kResidentStages), 1};

}  // namespace jaxkern::attention
