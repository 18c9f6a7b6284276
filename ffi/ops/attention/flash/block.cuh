// What the kernels of all passes share: a persistent block's tasks, its copies and its masks.
//
// A task is one tile of one head's rows, 64 for each consumer. The producer draws tasks from a
// counter. For each it copies the rows' operands, which stay resident, and then streams the
// columns' operands through a ring, one matrix to a stage:
//
//   pass                     resident   streamed
//   value                    Q          K, V
//   tangent                  Q, dQ      dK, K, dV, V
//   gradient of Q            Q, dO      V, K
//   of K, with or without V  K, V       dO, Q
//   of V alone               K          Q, dO
//
// Shared memory: BlockControl, the stages, and the resident tiles.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/attention/flash/schedule.h"

namespace jaxkern::attention {

constexpr int kMaxResidentStages = 2;
// A consumer may still be in the task before those whose tiles are resident.
constexpr int kTaskSlots = kMaxResidentStages + 2;
// The columns of this many heads fit in L2. Among those heads, the costliest tasks start first.
constexpr int kHeadsPerWave = 8;

// What follows from the Config of _ops/attention/plan.py. Keys and values are up to 64 times
// kKeyTiles and kValueTiles wide.
template <class Config>
struct PassTiling : Config {
  using Config::kPass, Config::kKeyTiles, Config::kValueTiles;
  using enum Pass;
  static constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  static constexpr int kColumnTiles = Config::kColumns / kTileSize;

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
  int steps;
};

// What comes with a stage of the score stream.
template <class Tiling>
struct alignas(16) ColumnData {
  struct Ids {
    int32_t at[Tiling::kColumns];
  } ids;
};

template <class Tiling>
  requires(Tiling::kRowsAreKeys)
struct alignas(16) ColumnData<Tiling> {
  struct Ids {
    int32_t at[Tiling::kColumns];
  } ids;
  struct Stats {
    QueryStats at[Tiling::kColumnTiles];
  } stats;
};

template <class Tiling>
struct alignas(alignof(SquareTile<BFloat16>)) BlockControl {
  ColumnData<Tiling> columns[Tiling::kMaxStages];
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
  static constexpr int kWantedStages = 4;
  static constexpr int kResidentStages =
      bytes(kWantedStages, kMaxResidentStages) <= Tiling::kSharedBytes ? kMaxResidentStages : 1;
  static constexpr int kStages =
      stages_for([](int stages) { return bytes(stages, kResidentStages); }, Tiling::kSharedBytes,
                 Tiling::kMaxStages);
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

template <class T>
__device__ Task task_for(const PassOperands<T>& p, unsigned ticket) {
  const unsigned tiles = p.schedule.row_tiles(), all_heads = p.schedule.batch.size() * p.heads;
  if (ticket >= all_heads * tiles) return {.item = -1};
  const unsigned first_head = ticket / tiles / kHeadsPerWave * kHeadsPerWave;
  const unsigned wave_heads = min(all_heads - first_head, unsigned{kHeadsPerWave});
  const unsigned in_wave = ticket - first_head * tiles, head = first_head + in_wave % wave_heads;
  const unsigned item = head / p.heads, items = p.schedule.batch.items;
  return {p.schedule.tiles[item * tiles + in_wave / wave_heads], int(item), int(head % p.heads),
          int(item / items), int(item % items)};
}

template <class Tiling>
__device__ void produce_attention(const PassOperands<typename Tiling::T>& p,
                                  const BlockMemory<Tiling>& shared) {
  using Tile = typename BlockMemory<Tiling>::Tile;
  using Columns = ColumnData<Tiling>;
  const auto& problem = p.problem;
  const bool is_first = thread_in_warpgroup() == 0;
  const int column_heads = Tiling::kRowsAreKeys ? problem.group_size() / problem.parts : 1;
  const int padded_columns = padded_length(p.schedule.visibility.columns.count);
  Pipeline residents(shared.control.residents, shared.kResidentStages),
      ring(shared.control.ring, shared.kStages);

  for (int ticket = blockIdx.x, round = 0;; ++round) {
    Task task = task_for(p, ticket);
    task.steps = (task.end - task.begin) / Tiling::kColumns * column_heads;
    const Position at = {task.group, task.item_in_group};
    const int row_head = Tiling::kRowsAreKeys ? task.head / problem.parts : task.head;
    residents.produce([&](MBarrier& full) {
      if (task.steps) {
        expect_bytes(full, Tiling::kConsumers * Tiling::kResidentTiles * sizeof(Tile));
      }
#pragma unroll 1
      for (int c = 0; c < Tiling::kConsumers && task.steps; ++c) {
        Tile* const tiles = shared.resident(residents.stage(), c);
#pragma unroll
        for (int i = 0; i < Tiling::kResidentTiles; ++i) {
          const bool is_second = i >= Tiling::kKeyTiles;
          const int column = (is_second ? i - Tiling::kKeyTiles : i) * kTileSize;
          const auto& from = p.residents[is_second];
          copy_tile(tiles[i], from,
                    {at, row_head, from.rows ? task.first_row + c * kTileSize : -kTileSize, column},
                    full);
        }
      }
      if (!is_first) return;
      shared.control.tasks[round % kTaskSlots] = task;
      full.arrive();
    });
    if (task.item < 0) return;

    const int first_head =
        Tiling::kRowsAreKeys ? task.head * column_heads : task.head / problem.group_size();
    for (int head = first_head; head < first_head + column_heads; ++head) {
      for (int column = task.begin; column < task.end; column += Tiling::kColumns) {
#pragma unroll
        for (int stream = 0; stream < Tiling::kStreams; ++stream) {
          ring.produce([&](MBarrier& full) {
            const auto& from = p.streams[stream];
            const int count = Tiling::width_tiles(stream) * Tiling::kColumnTiles;
            const int first =
                Tiling::kPass != Pass::kTangent || from.rows ? column : -Tiling::kColumns;
            expect_bytes(full, count * sizeof(Tile));
#pragma unroll
            for (int i = 0; i < count; ++i) {
              const TileIndex index = {at, head, first + i % Tiling::kColumnTiles * kTileSize,
                                       i / Tiling::kColumnTiles * kTileSize};
              copy_tile(shared.stage(ring.stage())[i], from, index, full);
            }
            if (stream != Tiling::kScoreStream) return;
            Columns& data = shared.control.columns[ring.stage()];
            if (Tiling::kHasIds && (column < task.interior_begin || column >= task.interior_end)) {
              const int32_t* const ids =
                  p.schedule.column_ids.ids + int64_t{task.item} * padded_columns + column;
              load_struct(data.ids, *reinterpret_cast<const typename Columns::Ids*>(ids), full);
            }
            if constexpr (Tiling::kRowsAreKeys) {
              const int64_t query =
                  (int64_t{task.item} * problem.heads + head) * padded_columns + column;
              load_struct(data.stats,
                          *reinterpret_cast<const typename Columns::Stats*>(problem.stats +
                                                                            query / kTileSize),
                          full);
            }
          });
        }
      }
    }

    if (is_first) ticket = gridDim.x + atomicAdd(p.schedule.next_ticket, 1);
    if constexpr (kProducerThreads > 1) {
      if (is_first) shared.control.ticket = ticket;
      named_barrier_sync<3>(kProducerThreads);
      ticket = shared.control.ticket;
      named_barrier_sync<3>(kProducerThreads);
    }
  }
}

using RowValues = Values<float, 2>;  // For this thread's two rows of an accumulator.

// One consumer's view of the block.
template <class Tiling>
class Consumer {
 public:
  using T = typename Tiling::T;
  using Tile = SquareTile<T>;
  using Scores = Accumulator<Tiling::kColumns>;
  using Fragment = FragmentA<T, Tiling::kColumns>;

  __device__ Consumer(const PassOperands<T>& p, const BlockMemory<Tiling>& shared, int index)
      : p_(p),
        shared_(shared),
        index_(index),
        residents_(shared.control.residents, shared.kResidentStages),
        ring_(shared.control.ring, shared.kStages) {}

  // Waits for the next task, and returns whether there is one.
  __device__ bool start_task() {
    residents_.wait();
    slot_ = (slot_ + 1) % kTaskSlots;
    if (task().item < 0) return false;
    if (task().steps == 0) release_residents();
    if constexpr (Tiling::kHasIds) {
      const int32_t* const ids = p_.schedule.row_ids.ids + task().item * padded_length(rows());
      row_ids_ = {ids[row(0)], ids[row(1)]};
    }
    return true;
  }

  __device__ const Task& task() const { return shared_.control.tasks[slot_]; }
  __device__ Position item() const { return {task().group, task().item_in_group}; }
  __device__ int rows() const { return p_.schedule.visibility.rows.count; }
  __device__ int row(int half) const { return task().first_row + Scores::row(half); }
  // Counts through the batch and the results' heads.
  __device__ int64_t global_head() const { return int64_t{task().item} * p_.heads + task().head; }

  // Waits for the next stage, and returns it.
  __device__ int acquire() {
    ring_.wait();
    const int stage = ring_.stage();
    ring_.advance();
    return stage;
  }
  __device__ void release(int stage) { shared_.control.ring.stages[stage].empty.arrive(); }
  // After the task's last GEMM on them, so that the next task's can load.
  __device__ void release_residents() { residents_.release(); }
  __device__ const ColumnData<Tiling>& columns(int stage) const {
    return shared_.control.columns[stage];
  }

  // scores (+)= resident matrix `which`, times the stage's transposed.
  template <int kWhich>
  __device__ void multiply_resident(Scores& scores, int stage, bool accumulate = false) const {
    const Tile* const left =
        shared_.resident(residents_.stage(), index_) + kWhich * Tiling::kKeyTiles;
    constexpr int kInnerTiles = kWhich ? Tiling::kSecondResidentTiles : Tiling::kKeyTiles;
    gemm<Major::kK, Major::kK, kInnerTiles>(scores, left, shared_.stage(stage), accumulate);
  }

  // result += weights times the stage's matrix.
  template <int kWidth>
  __device__ void accumulate(Accumulator<kWidth>& result, const Fragment& weights,
                             int stage) const {
    using Matrix = SmemTile<T, Tiling::kColumns>[kWidth / kTileSize];
    gemm_nn(result, weights, *reinterpret_cast<const Matrix*>(shared_.stage(stage)));
  }

  __device__ static constexpr bool has_softcap() { return Tiling::kHasSoftcap; }

  // Z in base 2 is this times a product of Q and K, or times its apply_softcap.
  __device__ float scale_log2() const {
    return (has_softcap() ? p_.problem.softcap : p_.problem.scale) * kLog2E;
  }

  __device__ void apply_softcap(Scores& scores) const {
    const float factor = __fdividef(p_.problem.scale, p_.problem.softcap);
    for_each<Scores>(
        [&](int half, int i) { scores.at(half, i) = tanh_approx(factor * scores.at(half, i)); });
  }

  // Hidden pairs become -inf. `stage` is the score stream's.
  __device__ void mask(Scores& scores, int column, int stage) const {
    if (task().interior_begin <= column && column < task().interior_end) return;
    const RowWindow window = task().window;
    Values<int, 2> low, span;
    bool is_cut = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int begin = window.begin(row(half)), end = window.end(row(half));
      is_cut |= begin > column || end < column + Tiling::kColumns;
      low[half] = begin - column - Scores::first_column();
      span[half] = max(end - begin, 0);
    }
    if (__any_sync(kFullMask, is_cut)) {
      for_each<Scores>([&](int half, int i) {
        if (unsigned(Scores::offset(i) - low[half]) >= span[half]) scores.at(half, i) = -INFINITY;
      });
    }
    if (!Tiling::kHasIds) return;
    const int32_t* const ids = columns(stage).ids.at + Scores::first_column();
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 2) {
      const int2 pair = *reinterpret_cast<const int2*>(ids + Scores::offset(i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (pair.x != row_ids_[half]) scores.at(half, i) = -INFINITY;
        if (pair.y != row_ids_[half]) scores.at(half, i + 1) = -INFINITY;
      }
    }
  }

  // Stores element(half, i) in rows of `width`. Returns 0, or NaN if any is not finite.
  template <int kWidth, class Element>
  __device__ float store(Items<T> array, int width, Element element) const {
    float check = 0;
    T* const of_head =
        array[item()] + int64_t{task().head} * width + threadIdx.x % 4 * kPackSize<T>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* const to = of_head + int64_t{row(half)} * p_.heads * width;
      const int end = row(half) < rows() ? width - threadIdx.x % 4 * kPackSize<T> : 0;
#pragma unroll
      for (int first = 0; first < kWidth / 4; first += 8) {
        Values<uint32_t, 4> pairs;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Values<float, 2> both = {element(half, first + 2 * j),
                                         element(half, first + 2 * j + 1)};
          check = fmaf(both[0] + both[1], 0, check);
          pairs[j] = Pack<T, 2>::from_values(both).words[0];
        }
        const uint4 pack = bit_cast<uint4>(quad_transpose(pairs));
        if (Scores::offset(first) < end)
          *reinterpret_cast<uint4*>(to + Scores::offset(first)) = pack;
      }
    }
    return check;
  }

  // Takes the sum of what `store` returned.
  __device__ void flag_for_repair(float check) const {
    const bool is_flagged = __any_sync(kFullMask, check != 0);
    if (threadIdx.x % kWarpSize > 0) return;
    p_.problem.flags[(global_head() * padded_length(rows()) + row(0)) / kRowsPerFlag] = is_flagged;
  }

  template <class Registers, class Visit>
  __device__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * Registers::kCount; ++i) visit(i / 2 % 2, i / 4 * 2 + i % 2);
  }

 private:
  const PassOperands<T>& p_;
  const BlockMemory<Tiling>& shared_;
  const int index_;
  Pipeline residents_, ring_;
  unsigned slot_ = ~0u;
  Values<int, 2> row_ids_;
};

template <class Config, class Layout = BlockLayout<PassTiling<Config>>>
constexpr Block kPassBlock = {pipeline_threads(Config::kConsumers),
                              Layout::bytes(Layout::kStages, Layout::kResidentStages), 1};

// `Tasks::run(problem, consumer)` computes and stores one task.
template <class Config, class Tasks>
__device__ __forceinline__ void run_pass(const PassOperands<typename Config::T>& p) {
  using Tiling = PassTiling<Config>;
  const BlockMemory<Tiling> shared;
  if (threadIdx.x == 0) {
    shared.control.ring.init(Tiling::kConsumers);
    shared.control.residents.init(kProducerThreads + 1, Tiling::kConsumers * kWarpgroupSize);
  }
  __syncthreads();
  specialize_warps([&] { produce_attention(p, shared); },
                   [&](int index) {
                     Consumer<Tiling> consumer(p, shared, index);
                     while (consumer.start_task()) Tasks::run(p.problem, consumer);
                   });
}

}  // namespace jaxkern::attention
