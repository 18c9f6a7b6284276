// The producer of block.cuh: it turns tickets into tasks, and copies their operands.
#pragma once

#include "ops/attention/flash/block.cuh"
#include "ops/attention/flash/ranges.cuh"

namespace jaxkern::attention {

// The columns of this many heads fit in L2. Among those heads, the costliest tasks start first.
constexpr int kHeadsPerWave = 8;

// The last of the axes counts fastest.
__device__ inline BiasGradient::Axes unravel(unsigned index, BiasGradient::Axes sizes) {
  const unsigned row = index / sizes.columns, head = row / sizes.rows;
  return {head / sizes.heads, head % sizes.heads, row % sizes.rows, index % sizes.columns};
}

template <class Tiling>
class Producer {
 public:
  __device__ Producer(const PassOperandsOf<Tiling>& p, const BlockMemory<Tiling>& shared)
      : p_(p),
        shared_(shared),
        residents_(shared.control.residents, shared.kResidentStages),
        ring_(shared.control.ring, shared.kStages) {}

  __device__ void run() {
    if constexpr (Tiling::kPass == Pass::kBiasGradient) {
      const int tickets = p_.d_bias.parts * p_.d_bias.kept.size();
      for (int ticket = blockIdx.x; ticket < tickets; ticket = next_ticket())
        copy_bias_tile(ticket);
      copy_residents({.item = -1});
    } else {
      for (int ticket = blockIdx.x;; ticket = next_ticket()) {
        const Task task = task_for(ticket);
        copy_residents(task);
        if (task.item < 0) return;
        copy_columns(task);
      }
    }
  }

 private:
  using Tile = typename BlockMemory<Tiling>::Tile;

  __device__ static bool is_first() { return thread_in_warpgroup() == 0; }

  // The query heads whose columns one task streams.
  __device__ int column_heads() const {
    return Tiling::kRowsAreKeys ? p_.problem.group_size() / p_.problem.parts : 1;
  }

  __device__ int next_ticket() const {
    int ticket;
    if (is_first()) ticket = gridDim.x + atomicAdd(p_.schedule.next_ticket, 1);
    if constexpr (kProducerThreads > 1) {
      if (is_first()) shared_.control.ticket = ticket;
      named_barrier_sync<3>(kProducerThreads);
      ticket = shared_.control.ticket;
      named_barrier_sync<3>(kProducerThreads);
    }
    return ticket;
  }

  __device__ Task task_of(const TileRange& range, unsigned item, int head) const {
    const unsigned items = p_.schedule.batch.items;
    return {range,
            int(item),
            head,
            int(item / items),
            int(item % items),
            (range.end - range.begin) / Tiling::kColumns * column_heads(),
            head / (Tiling::kRowsAreKeys ? p_.problem.parts : p_.problem.group_size())};
  }

  __device__ Task task_for(unsigned ticket) const {
    const Schedule& schedule = p_.schedule;
    const unsigned tiles = schedule.row_tiles(), all_heads = schedule.batch.size() * p_.heads;
    if (ticket >= all_heads * tiles) return {.item = -1};
    const unsigned first_head = ticket / tiles / kHeadsPerWave * kHeadsPerWave;
    const unsigned wave_heads = min(all_heads - first_head, unsigned{kHeadsPerWave});
    const unsigned in_wave = ticket - first_head * tiles, head = first_head + in_wave % wave_heads;
    const unsigned item = head / p_.heads, owner = schedule.heads > 1 ? head : item;
    return task_of(schedule.tiles[owner * tiles + in_wave / wave_heads], item, head % p_.heads);
  }

  // A ticket becomes a task for each tile of dZ that it sums, apart from those that are hidden.
  __device__ void copy_bias_tile(int ticket) {
    const BiasGradient& d_bias = p_.d_bias;
    const Schedule& schedule = p_.schedule;
    const unsigned tiles = d_bias.kept.size(), part = ticket / tiles;
    const BiasGradient::Axes kept = unravel(ticket % tiles, d_bias.kept);
    const unsigned terms = d_bias.summed.size(), per_part = (terms - 1) / d_bias.parts + 1;
    const unsigned end = min((part + 1) * per_part, terms);
    for (unsigned term = min(part * per_part, end);; ++term) {
      if (term == end) return copy_residents({.finished_ticket = ticket});
      const BiasGradient::Axes summed = unravel(term, d_bias.summed);
      const int item = d_bias.items[kept.items * d_bias.summed.items + summed.items];
      const int head = kept.heads + summed.heads;
      const int row = kept.rows * schedule.tile_rows + summed.rows * kMaxTileRows;
      const int column = kept.columns * Tiling::kColumns + summed.columns * kMaxTileRows;
      TileRange range =
          range_in_window(schedule, schedule.visibility.window(schedule.batch.locate(item)), row);
      if (column < range.begin || column >= range.end) continue;
      const Visit visit = visit_of(schedule, item, head, row, column);
      if (visit.is_empty()) continue;
      range.begin = 0, range.end = Tiling::kColumns;
      if (Tiling::kHasIds) range.interior_end = 0;
      Task task = task_of(range, item, head);
      task.visit = visit;
      task.finished_ticket = term + 1 == end ? ticket : -1;
      copy_residents(task);
      copy_columns(task);
      if (term + 1 == end) return;
    }
  }

  __device__ void copy_residents(const Task& task) {
    const Position at = {task.group, task.item_in_group};
    const int head = Tiling::kRowsAreKeys ? task.key_head : task.head;
    residents_.produce([&](MBarrier& full) {
      if (task.steps) {
        expect_bytes(full, Tiling::kConsumers * Tiling::kResidentTiles * sizeof(Tile));
      }
#pragma unroll 1
      for (int c = 0; c < Tiling::kConsumers && task.steps; ++c) {
        Tile* const tiles = shared_.resident(residents_.stage(), c);
#pragma unroll
        for (int i = 0; i < Tiling::kResidentTiles; ++i) {
          const bool is_second = i >= Tiling::kKeyTiles;
          const int column = (is_second ? i - Tiling::kKeyTiles : i) * kTileSize;
          const auto& from = p_.residents[is_second];
          const int row = from.rows ? task.first_row + c * kTileSize : -kTileSize;
          copy_tile(tiles[i], from, {at, head, row, column}, full);
        }
      }
      if (!is_first()) return;
      shared_.control.tasks[round_ % kTaskSlots] = task;
      full.arrive();
    });
    ++round_;
  }

  __device__ void copy_columns(const Task& task) {
    const Position at = {task.group, task.item_in_group};
    const int first_head = Tiling::kRowsAreKeys ? task.head * column_heads() : task.key_head;
    for (int head = first_head; head < first_head + column_heads(); ++head) {
      for (int position = task.begin; position < task.end; position += Tiling::kColumns) {
        const int column = task.column_at<Tiling>(position);
#pragma unroll
        for (int stream = 0; stream < Tiling::kStreams; ++stream) {
          ring_.produce([&](MBarrier& full) {
            const auto& from = p_.streams[stream];
            const int count = Tiling::width_tiles(stream) * Tiling::kColumnTiles;
            const int first =
                Tiling::kPass != Pass::kTangent || from.rows ? column : -Tiling::kColumns;
            expect_bytes(full, count * sizeof(Tile));
#pragma unroll
            for (int i = 0; i < count; ++i) {
              const TileIndex index = {at, head, first + i % Tiling::kColumnTiles * kTileSize,
                                       i / Tiling::kColumnTiles * kTileSize};
              copy_tile(shared_.stage(ring_.stage())[i], from, index, full);
            }
            if (stream != Tiling::kScoreStream) return;
            copy_column_data(task, Tiling::kRowsAreKeys ? head : task.head, column, full);
          });
        }
      }
    }
  }

  __device__ void copy_column_data(const Task& task, int query_head, int column, MBarrier& full) {
    const auto copy = [&]<class ByStage>(ByStage& stages, const auto* from) {
      if constexpr (!std::is_same_v<ByStage, Absent>) {
        load_struct(stages[ring_.stage()], (*reinterpret_cast<const ByStage*>(from))[0], full);
      }
    };
    ColumnData<Tiling>& data = shared_.control.columns;
    const int columns = padded_length(p_.schedule.visibility.columns.count);
    if (!task.is_interior(column)) {
      copy(data.ids, p_.schedule.column_ids.ids + int64_t{task.item} * columns + column);
    }
    const int64_t query = (int64_t{task.item} * p_.problem.heads + query_head) * columns + column;
    copy(data.stats, p_.stats + query / kTileSize);
    copy(data.low_shifts, p_.low_shifts + query);
    copy(data.dropout_words,
         dropout_words(p_.problem, !Tiling::kRowsAreKeys, task.item, query_head) + column);
  }

  const PassOperandsOf<Tiling>& p_;
  const BlockMemory<Tiling>& shared_;
  Pipeline residents_, ring_;
  unsigned round_ = 0;
};

}  // namespace jaxkern::attention
