// The persistent kernel of all three forms in problem.h.
//
// The producer takes tasks from schedule.cuh. For each step it copies a square tile of a for each
// consumer, and four of b. Each block of a cluster that shares b copies half of it, to both. With
// `sources`, the rows of a are gathered, by cp.async on all of the producer's threads.
//
// A consumer accumulates 64 x 256 in registers, and between its GEMMs writes out the result of the
// task before, by epilogue.cuh.
//
// Shared memory: each consumer's staging tiles, the stages, the barriers, and for each stage the
// task that begins there.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/experts/grouped_gemm/epilogue.cuh"

namespace jaxkern {

template <class T>
struct GroupedGemm {
  TileArray<T> a, b;             // Arrays of rows are row_windows, and weights are heads_first.
  Items<const int32_t> sources;  // Optional: the row of a for each row. One out of range is zeros.
  Schedule schedule;
  GemmOutput<T> out;
  int stages;
};

// Offsets count tiles.
struct GemmLayout {
  int consumers;

  JAXKERN_INLINE int stage_tiles() const { return consumers + kColumnTiles; }
  JAXKERN_INLINE int tiles(int stages) const {
    return consumers * kStagingTiles + stages * stage_tiles();
  }
  size_t shared_bytes(int stages) const {
    return tiles(stages) * sizeof(SquareTile<BFloat16>) + sizeof(PipelineBarriers<>) +
           stages * sizeof(ResultTile);
  }
};

template <class T>
struct GemmMemory {
  GemmLayout layout;
  SquareTile<T>* tiles;
  PipelineBarriers<>& barriers;
  ResultTile* tasks;

  __device__ explicit GemmMemory(int stages)
      : layout{block_consumers()},
        tiles(dynamic_shared_memory<SquareTile<T>>()),
        barriers(*reinterpret_cast<PipelineBarriers<>*>(tiles + layout.tiles(stages))),
        tasks(reinterpret_cast<ResultTile*>(&barriers + 1)) {}

  __device__ SquareTile<T>* a(int stage) const { return tiles + layout.tiles(stage); }
  __device__ SquareTile<T>* b(int stage) const { return a(stage) + layout.consumers; }
};

// The sources of eight tiles of rows. Of the eight lanes that copy a row, lane i has tile i's.
class GatheredRows {
 public:
  static constexpr int kTiles = kPacksPerTileRow;

  // Looks up the rows from `offset` on. Only those from 0 up to `end` exist.
  __device__ void look_up(const int32_t* sources, int offset, int end) {
    offset += threadIdx.x % kTiles * kTileSize + thread_in_warpgroup() / kTiles;
#pragma unroll
    for (int pass = 0; pass < kPassesPerTile; ++pass) {
      const int row = offset + pass * kRowsPerPass;
      rows_[pass] = 0 <= row && row < end ? sources[row] : -1;
    }
  }

  // `matrix` is the item of `array` to copy from.
  template <class T>
  __device__ void copy(SquareTile<T>& tile, int which, const TileArray<T>& array, const T* matrix,
                       int column) const {
    const int pack = threadIdx.x % kPacksPerTileRow;
    column += pack * kPackSize<T>;
    const unsigned rows = column < array.columns ? array.rows : 0;
    const unsigned row_bytes = array.columns * sizeof(T);
    const char* const first = reinterpret_cast<const char*>(keep_in_register(matrix + column));
    auto* const to = &tile.at(thread_in_warpgroup() / kPacksPerTileRow, pack);
#pragma unroll
    for (int pass = 0; pass < kPassesPerTile; ++pass) {
      const unsigned row = __shfl_sync(kFullMask, rows_[pass], which, kTiles);
      cp_async(to + pass * kWarpgroupSize, first + uint64_t{row} * row_bytes, row < rows);
    }
  }

 private:
  Values<int, kPassesPerTile> rows_;
};

// Whether any of a stage comes by cp.async, so that all of the producer's threads arrive.
template <class T>
__device__ bool uses_cp_async(const GroupedGemm<T>& p) {
  return kProducerThreads > 1 || p.sources;
}

template <class T, GemmForm kForm>
__device__ void produce_gemm(const GroupedGemm<T>& p, const GemmMemory<T>& shared) {
  // How many steps before a task's end the next ticket is drawn, and then read. Each waits for L2,
  // and the stages hide one such wait at a time.
  constexpr int kDrawAhead = 10, kReadAhead = 5;
  constexpr bool kSumsRows = kForm == GemmForm::kRhs;
  const GroupBounds& groups = p.schedule.groups;
  const int consumers = shared.layout.consumers, rank = blockIdx.x % 2;
  const bool is_first = thread_in_warpgroup() == 0,
             copies = thread_in_warpgroup() < kProducerThreads;
  Pipeline pipeline(shared.barriers, p.stages);
  const auto commit = [&](MBarrier& full) {
    if (uses_cp_async(p)) full.arrive_after_cp_async();
    if (is_first) full.arrive();
    pipeline.advance();
  };

  const int half_stride = kForm == GemmForm::kOut ? p.out.half_stride() : kHalfColumns;
  TaskQueue<kForm> queue(p.schedule);
  GatheredRows gathered;
  for (Task task = queue.current(), next; task.steps; task = next) {
    Position at = kSumsRows ? Position{task.item, 0} : groups.batch.locate(task.item);
    RowSpan span = task.span;
    const T* matrix = keep_in_register(p.a.items[at]);
    int inner = kSumsRows ? first_offset(span, kTileSize) : 0;
    if (!kSumsRows && p.sources) {
      gathered.look_up(p.sources[at] + span.start, task.row, task.row + consumers * kTileSize);
    }

    for (int left = task.steps; left > 0; --left, inner += kTileSize) {
      int gathered_tile = 0;
      if constexpr (kSumsRows) {
        while (inner >= span.size && at.item + 1 < groups.batch.items) {
          ++at.item;
          matrix += p.a.items.item_stride;
          span = groups.of(at, task.group);
          inner = first_offset(span, kTileSize);
        }
        if (span.size == 0) inner = -kTileSize;
        gathered_tile = (inner + kTileSize - 1) / kTileSize % GatheredRows::kTiles;
        if (p.sources && gathered_tile == 0) {
          gathered.look_up(p.sources[at] + span.start, inner, span.size);
        }
      }

      MBarrier& full = pipeline.acquire();
      SquareTile<T>*const a = shared.a(pipeline.stage()), *const b = shared.b(pipeline.stage());
      if (is_first && left == task.steps) {
        shared.tasks[pipeline.stage()] =
            kSumsRows
                ? ResultTile{left, task.item * groups.groups + task.group, task.row, 0, task.column}
                : ResultTile{left, task.item, span.start + task.row, span.start, task.column};
      }
      if (copies) {
        expect_bytes(full, (kColumnTiles + (p.sources ? 0 : consumers)) * sizeof(*a));
        const auto b_index = [&](int j) -> TileIndex {
          const int column = task.column + j / 2 * half_stride + j % 2 * kTileSize;
          if (kSumsRows) return {at, span.start, inner, column};
          if (kForm == GemmForm::kOut) return {{at.group, 0}, task.group, inner, column};
          return {{at.group, 0}, task.group, column, inner};
        };
        if (task.shares_b) {
#pragma unroll
          for (int j = 0; j < 2; ++j)
            multicast_tile(b[2 * rank + j], p.b, b_index(2 * rank + j), full);
        } else {
#pragma unroll
          for (int j = 0; j < kColumnTiles; ++j) copy_tile(b[j], p.b, b_index(j), full);
        }
        for (int c = 0; c < consumers && !p.sources; ++c) {
          const int row = task.row + c * kTileSize;
          copy_tile(a[c], p.a, {at, span.start, kSumsRows ? inner : row, kSumsRows ? row : inner},
                    full);
        }
      }
#pragma unroll 2
      for (int c = 0; c < consumers && p.sources; ++c) {
        gathered.copy(a[c], kSumsRows ? gathered_tile : c, p.a, matrix,
                      kSumsRows ? task.row + c * kTileSize : inner);
      }
      commit(full);

      if (left == min(task.steps, kDrawAhead)) queue.draw();
      if (left == min(task.steps, kReadAhead)) next = queue.next();
    }
  }

  MBarrier& full = pipeline.acquire();
  if (is_first) shared.tasks[pipeline.stage()] = {};
  commit(full);
  // A block must outlive the other block's last releases.
  for (int stage = 1; stage < p.stages; ++stage, pipeline.advance()) pipeline.acquire();
  cp_async_wait_all();
}

template <class T, GemmForm kForm>
__device__ void consume_gemm(const GroupedGemm<T>& p, const GemmMemory<T>& shared, int consumer) {
  constexpr Major kA = kForm == GemmForm::kRhs ? Major::kMN : Major::kK;
  constexpr Major kB = kForm == GemmForm::kLhs ? Major::kK : Major::kMN;
  Pipeline pipeline(shared.barriers, p.stages);
  const auto release = [&](int stage) {
    release_in_cluster(shared.barriers.stages[stage].empty, p.schedule.cluster);
  };
  Epilogue<T, kForm> epilogue(p.out, p.schedule.groups.batch,
                              shared.tiles + consumer * kStagingTiles);

  // The lane that releases this block's stages reads the task, so no write can overtake it.
  const auto next_tile = [&] {
    pipeline.wait();
    const int reader = blockIdx.x & (p.schedule.cluster - 1);
    Values<int, sizeof(ResultTile) / sizeof(int)> words = {};
    if (threadIdx.x % kWarpSize == reader) {
      words = reinterpret_cast<const decltype(words)&>(shared.tasks[pipeline.stage()]);
    }
#pragma unroll
    for (int& word : words.at) word = __shfl_sync(kFullMask, word, reader);
    ResultTile tile = bit_cast<ResultTile>(words);
    tile.row += consumer * kTileSize;
    return tile;
  };

  for (;;) {
    const ResultTile tile = next_tile();
    const bool has_rows = tile.row + kTileSize > tile.first_row && tile.row < p.out.rows;
    Accumulator<kBlockColumns> result;
    if (has_rows) {
      for (int step = 0, last_stage = 0; step < tile.steps; ++step) {
        pipeline.wait();
        if (p.sources) fence_async_proxy();  // cp.async writes through the generic proxy.
        const int stage = pipeline.stage();
        gemm_commit(
            [&] { gemm<kA, kB>(result, shared.a(stage) + consumer, shared.b(stage), step > 0); });
        pipeline.advance();
        // One group of GEMMs stays in flight while the stage before it is released.
        gemm_wait<1>();
        if (!kAreGemmsAsynchronous) release(stage);
        if (kAreGemmsAsynchronous && step > 0) release(last_stage);
        last_stage = stage;
        if (!epilogue.is_finished()) epilogue.step();
        if (kAreGemmsAsynchronous && step + 1 == tile.steps) {
          gemm_wait<0>();
          release(stage);
        }
      }
      gemm_wait<0>(result);
    } else {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
        pipeline.wait();
        release(pipeline.stage());
      }
    }
    while (!epilogue.is_finished()) epilogue.step();
    if (tile.steps == 0) return;
    if (has_rows) epilogue.start(result, tile);
  }
}

template <class T, GemmForm kForm>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ GroupedGemm<T> p) {
  constexpr int kProducerRegisters = 56;
  const GemmMemory<T> shared(p.stages);
  if (threadIdx.x == 0) {
    shared.barriers.init(1 + (uses_cp_async(p) ? kWarpgroupSize : 0),
                         shared.layout.consumers * p.schedule.cluster * kReleasesPerConsumer);
  }
  cluster_barrier();
  specialize_warps<kProducerRegisters>(
      [&] { produce_gemm<T, kForm>(p, shared); },
      [&](int consumer) { consume_gemm<T, kForm>(p, shared, consumer); }, bool(p.sources));
}

}  // namespace jaxkern
