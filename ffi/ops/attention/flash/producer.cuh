// The producer of block.cuh: it turns tickets into tasks, and copies their operands.
#pragma once

#include "ops/attention/flash/block.cuh"
#include "ops/attention/flash/ranges.cuh"

namespace jaxkern::attention {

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
        ring_(shared.control.ring, shared.kStages),
        bias_(shared.control.bias, kBiasStages) {}

  __device__ void run() {
    if constexpr (Tiling::kPass == Pass::kBiasGradient) {
      const int tickets = p_.d_bias.parts * p_.d_bias.kept.size();
      for (int ticket = blockIdx.x; ticket < tickets; ticket = next_ticket())
        copy_bias_tile(ticket);
      copy_residents({.item = -1});
    } else {
      for (int ticket = kOwnsFirstTicket ? blockIdx.x : next_ticket();; ticket = next_ticket()) {
        const Task task = task_for(ticket);
        copy_residents(task);
        if (task.item < 0) return;
        copy_columns(task);
      }
    }
  }

 private:
  using Tile = typename BlockMemory<Tiling>::Tile;

  // If tasks wait for earlier tickets, those must belong to blocks that have started.
  static constexpr bool kOwnsFirstTicket = !Tiling::kSumsQueries;

  __device__ static bool is_first() { return thread_in_warpgroup() == 0; }

  __device__ int next_ticket() const {
    int ticket;
    if (is_first()) ticket = kOwnsFirstTicket * gridDim.x + atomicAdd(p_.schedule.next_ticket, 1);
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
            (range.end - range.begin) / Tiling::kColumns * Walk<Tiling>::heads_of_task(p_.problem),
            head / (Tiling::kRowsAreKeys ? p_.problem.parts : p_.problem.group_size())};
  }

  __device__ Task task_for(unsigned ticket) const {
    const Schedule& schedule = p_.schedule;
    const unsigned tiles = schedule.row_tiles(), all_heads = schedule.batch.size() * p_.heads;
    if (ticket >= all_heads * tiles) return {.item = -1};
    const unsigned first_head = ticket / tiles / p_.heads_per_wave * p_.heads_per_wave;
    const unsigned wave_heads = min(all_heads - first_head, unsigned(p_.heads_per_wave));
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
        expect_bytes(full, Tiling::kParts * Tiling::kResidentTiles * sizeof(Tile));
      }
#pragma unroll 1
      for (int part = 0; part < Tiling::kParts && task.steps; ++part) {
        Tile* const tiles = shared_.resident(residents_.stage(), part);
        const int slice = Tiling::kIsSliced ? part : 0, row_tile = part - slice;
#pragma unroll
        for (int i = 0; i < Tiling::kResidentTiles; ++i) {
          const bool is_second = i >= Tiling::kKeyTiles;
          const int tile = is_second ? slice * Tiling::kSecondResidentTiles + i - Tiling::kKeyTiles
                                     : slice * Tiling::kKeyTiles + i;
          const auto& from = p_.residents[is_second];
          const int row = from.rows ? task.first_row + row_tile * kTileSize : -kTileSize;
          copy_tile(tiles[i], from, {at, head, row, tile * kTileSize}, full);
        }
      }
      if (!is_first()) return;
      shared_.control.tasks[round_ % kTaskSlots] = task;
      full.arrive();
    });
    ++round_;
  }

  __device__ void copy_columns(const Task& task) {
    Walk<Tiling> walk(p_.problem, task);
    for (int left = task.steps; left > 0; --left, walk.advance()) {
      const int column = task.column_at<Tiling>(walk.position);
#pragma unroll
      for (int stream = 0; stream < Tiling::kStreams; ++stream) {
#pragma unroll 1
        for (int slice = 0; slice < Tiling::kSlices; ++slice) {
          copy_stage(task, walk.query_head(task), column, stream, slice);
        }
        if (Tiling::kStagesBias && stream == Tiling::kScoreStream) {
          copy_bias(task, walk.query_head(task), column);
        }
      }
    }
  }

  __device__ __forceinline__ void copy_stage(const Task& task, int query_head, int column,
                                             int stream, int slice) {
    ring_.produce([&](MBarrier& full) {
      const auto& from = p_.streams[stream];
      const int head = Tiling::kRowsAreKeys ? query_head : task.key_head;
      const int first = Tiling::kPass != Pass::kTangent || from.rows ? column : -Tiling::kColumns;
      const int width_tiles = Tiling::width_tiles(stream);
      expect_bytes(full, width_tiles * Tiling::kColumnTiles * sizeof(Tile));
#pragma unroll
      for (int i = 0; i < width_tiles * Tiling::kColumnTiles; ++i) {
        const TileIndex index = {{task.group, task.item_in_group},
                                 head,
                                 first + i % Tiling::kColumnTiles * kTileSize,
                                 (slice * width_tiles + i / Tiling::kColumnTiles) * kTileSize};
        copy_tile(shared_.stage(ring_.stage())[i], from, index, full);
      }
      if (stream == Tiling::kScoreStream && slice == 0) {
        copy_column_data(task, query_head, column, full);
      }
    });
  }

  __device__ void copy_bias(const Task& task, int query_head, int column) {
    const PairArray& bias = p_.problem.bias;
    const Position at = {0, bias.slices.index_of(task.item)};
    bias_.produce([&](MBarrier& full) {
      expect_bytes(full, Tiling::kBiasTiles * sizeof(Tile));
#pragma unroll
      for (int i = 0; i < Tiling::kBiasTiles; ++i) {
        const int down = task.first_row + i / Tiling::kColumnTiles * kTileSize;
        const int across = column + i % Tiling::kColumnTiles * kTileSize;
        const TileIndex index = {at, bias.head_stride ? query_head : 0,
                                 Tiling::kRowsAreKeys ? across : down,
                                 Tiling::kRowsAreKeys ? down : across};
        copy_tile(shared_.bias(bias_.stage())[i], p_.bias, index, full);
      }
    });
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
  Pipeline residents_, ring_, bias_;
  unsigned round_ = 0;
};

}  // namespace jaxkern::attention
