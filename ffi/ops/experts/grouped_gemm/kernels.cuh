// The persistent kernel of all three forms in problem.h.
//
// The producer takes tasks from schedule.cuh. For each step it copies a square tile of a for each
// consumer, and four of b. Each block of a cluster that shares b copies half of it, to both. With
// `sources`, the rows of a are gathered, by cp.async on all of the producer's threads.
//
// A consumer accumulates 64 x 256 in registers, and between its GEMMs writes out the result of the
// task before, by epilogue.cuh. Another kernel may call run_gemm with work of its own to do on each
// accumulator first, as the losses do.
//
// Shared memory: each consumer's staging tiles, the stages, the barriers, and for each stage the
// task that begins there.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/experts/grouped_gemm/epilogue.cuh"

namespace jaxkern::experts {

// Offsets count tiles.
template <class Config>
struct GemmLayout {
  static constexpr int tiles_before(int stage) {
    return Config::kConsumers * kStagingTiles + stage * (Config::kConsumers + kColumnTiles);
  }
  static constexpr size_t bytes(int stages) {
    return tiles_before(stages) * kTileBytes + sizeof(PipelineBarriers<>) +
           stages * sizeof(ResultTile);
  }
  static constexpr int kStages = stages_for(bytes, Config::kSharedBytes);
};

template <class Config>
struct GemmMemory : GemmLayout<Config> {
  using Tile = SquareTile<typename Config::T>;
  Tile* tiles;
  PipelineBarriers<>& barriers;
  ResultTile* tasks;

  __device__ GemmMemory()
      : tiles(dynamic_shared_memory<Tile>()),
        barriers(*reinterpret_cast<PipelineBarriers<>*>(a(this->kStages))),
        tasks(reinterpret_cast<ResultTile*>(&barriers + 1)) {}

  __device__ Tile* a(int stage) const { return tiles + this->tiles_before(stage); }
  __device__ Tile* b(int stage) const { return a(stage) + Config::kConsumers; }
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
template <class Config>
constexpr bool kUsesCpAsync = kProducerThreads > 1 || Config::kGathersRows;

template <class Config, class T, class Out>
__device__ void produce_gemm(const GroupedGemm<T, Out>& p, const GemmMemory<Config>& shared) {
  // How many steps before a task's end the next ticket is drawn, and then read. Each waits for L2,
  // and the stages hide one such wait at a time.
  constexpr int kDrawAhead = 10, kReadAhead = 5;
  constexpr bool kSumsRows = Config::kForm == Form::kRhs;
  constexpr int kStep = kTileColumns<T>;
  const GroupBounds& groups = p.schedule.groups;
  const int rank = blockIdx.x % 2;
  const bool is_first = thread_in_warpgroup() == 0,
             copies = thread_in_warpgroup() < kProducerThreads;
  Pipeline pipeline(shared.barriers, shared.kStages);
  const auto commit = [&](MBarrier& full) {
    if (kUsesCpAsync<Config>) full.arrive_after_cp_async();
    if (is_first) full.arrive();
    pipeline.advance();
  };

  constexpr bool kJoinsColumns = Config::kJoined == Joined::kAlongColumns;
  const int half_stride = kJoinsColumns ? 0 : half_stride_of<Config>(p.out);
  TaskQueue<Config::kForm> queue(p.schedule);
  GatheredRows gathered;
  for (Task task = queue.current(), next; task.steps; task = next) {
    Position at = kSumsRows ? Position{task.item, 0} : groups.batch.locate(task.item);
    RowSpan span = task.span;
    const T* matrix = keep_in_register(p.a.items[at]);
    int inner = kSumsRows ? first_offset(span, kStep) : 0;
    if (!kSumsRows && Config::kGathersRows) {
      gathered.look_up(p.sources[at] + span.start, task.row,
                       task.row + Config::kConsumers * kTileSize);
    }

    for (int left = task.steps; left > 0; --left, inner += kStep) {
      int gathered_tile = 0;
      if constexpr (kSumsRows) {
        while (inner >= span.size && at.item + 1 < groups.batch.items) {
          ++at.item;
          matrix += p.a.items.item_stride;
          span = groups.of(at, task.group);
          inner = first_offset(span, kStep);
        }
        if (span.size == 0) inner = -kStep;
        gathered_tile = (inner + kTileSize - 1) / kTileSize % GatheredRows::kTiles;
        if (Config::kGathersRows && gathered_tile == 0) {
          gathered.look_up(p.sources[at] + span.start, inner, span.size);
        }
      }

      MBarrier& full = pipeline.acquire();
      SquareTile<T>*const a = shared.a(pipeline.stage()), *const b = shared.b(pipeline.stage());
      if (is_first && left == task.steps) {
        shared.tasks[pipeline.stage()] =
            kSumsRows
                ? ResultTile{left, task.item * groups.groups + task.group, task.row, 0, task.column}
                : ResultTile{left,       task.item,   span.start + task.row,
                             span.start, task.column, task.group};
      }
      if (copies) {
        expect_bytes(full,
                     (kColumnTiles + (Config::kGathersRows ? 0 : Config::kConsumers)) * sizeof(*a));
        // A tile of lhs or out, for the last form. An empty group gets one outside the array.
        const auto summed_index = [&](int column) -> TileIndex {
          if (!kHasInnerAxisLast<T>) return {at, span.start, inner, column};
          return {at, 0, column, span.size ? span.start + inner : groups.rows};
        };
        // The second of two parts of the inner axis starts at a whole step.
        const bool is_late = Config::kJoined == Joined::kAlongInner && 2 * left <= task.steps;
        const int b_inner = inner - is_late * (task.steps / 2 * kStep);
        const int a_inner = b_inner + is_late * (p.a.columns / 2);
        const auto b_array = [&](int j) -> const TileArray<T>& {
          return is_late || (kJoinsColumns && j >= 2) ? p.second_b : p.b;
        };
        const auto b_index = [&](int j) -> TileIndex {
          const int column = task.column + j / 2 * half_stride + j % 2 * kTileSize;
          if (kSumsRows) return summed_index(column);
          if (Config::kForm == Form::kOut) return {{at.group, 0}, task.group, b_inner, column};
          return {{at.group, 0}, task.group, column, b_inner};
        };
        if (task.shares_b) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int j = 2 * rank + i;
            multicast_tile(b[j], b_array(j), b_index(j), full);
          }
        } else {
#pragma unroll
          for (int j = 0; j < kColumnTiles; ++j) copy_tile(b[j], b_array(j), b_index(j), full);
        }
        for (int c = 0; c < Config::kConsumers && !Config::kGathersRows; ++c) {
          const int row = task.row + c * kTileSize;
          copy_tile(a[c], p.a,
                    kSumsRows ? summed_index(row) : TileIndex{at, span.start, row, a_inner}, full);
        }
      }
#pragma unroll 2
      for (int c = 0; c < Config::kConsumers && Config::kGathersRows; ++c) {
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
  for (int stage = 1; stage < shared.kStages; ++stage, pipeline.advance()) pipeline.acquire();
  cp_async_wait_all();
}

template <class Config, class Gemm>
__device__ void release_stage(const Gemm& p, const GemmMemory<Config>& shared, int stage) {
  release_in_cluster(shared.barriers.stages[stage].empty, p.schedule.cluster);
}

// Calls multiply(tile) for each task, which must take all of its steps.
template <class Config, class Gemm, class Multiply>
__device__ void for_each_tile(const Gemm& p, const GemmMemory<Config>& shared, Pipeline& pipeline,
                              int consumer, Multiply multiply) {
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

  for (ResultTile tile; (tile = next_tile()).steps;) multiply(tile);
}

template <class Config, class T, class Prepare>
__device__ void consume_gemm(const GroupedGemm<T>& p, const GemmMemory<Config>& shared,
                             int consumer, Prepare prepare) {
  constexpr Major kA =
      Config::kForm == Form::kRhs && !kHasInnerAxisLast<T> ? Major::kMN : Major::kK;
  constexpr Major kB = Config::kForm == Form::kLhs || kHasInnerAxisLast<T> ? Major::kK : Major::kMN;
  Pipeline pipeline(shared.barriers, shared.kStages);
  const auto release = [&](int stage) { release_stage(p, shared, stage); };
  Epilogue<Config> epilogue(p.out, p.schedule.groups.batch,
                            shared.tiles + consumer * kStagingTiles);

  for_each_tile(p, shared, pipeline, consumer, [&](ResultTile tile) {
    if (tile.row + kTileSize <= tile.first_row || tile.row >= p.out.rows) {
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, pipeline.advance()) {
        pipeline.wait();
        release(pipeline.stage());
      }
      return;
    }
    const auto finish = prepare(tile);
    Accumulator<kBlockColumns> result;
    for (int step = 0, last_stage = 0; step < tile.steps; ++step) {
      pipeline.wait();
      if (Config::kGathersRows) fence_async_proxy();  // cp.async writes through the generic proxy.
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
    while (!epilogue.is_finished()) epilogue.step();
    if (finish(result)) epilogue.start(result, tile);
  });
  while (!epilogue.is_finished()) epilogue.step();
}

template <class Config>
constexpr Block kGroupedGemmBlock = {pipeline_threads(Config::kConsumers),
                                     GemmLayout<Config>::bytes(GemmLayout<Config>::kStages), 1};

// Runs the producer, and consume(shared, consumer) on each consumer.
template <class Config, int kProducerRegisters, class Gemm, class Consume>
__device__ void run_pipeline(const Gemm& p, Consume consume) {
  const GemmMemory<Config> shared;
  if (threadIdx.x == 0) {
    shared.barriers.init(1 + (kUsesCpAsync<Config> ? kWarpgroupSize : 0),
                         Config::kConsumers * p.schedule.cluster * kReleasesPerConsumer);
  }
  cluster_barrier();
  specialize_warps<kProducerRegisters>([&] { produce_gemm<Config>(p, shared); },
                                       [&](int consumer) { consume(shared, consumer); },
                                       Config::kGathersRows);
}

// prepare(tile) may start loads for a task, and returns `finish`. finish(result) may then change
// the accumulator, and says whether to store it.
template <class Config, class Prepare>
__device__ void run_gemm(const GroupedGemm<typename Config::T>& p, Prepare prepare) {
  run_pipeline<Config, 56>(p, [&](const GemmMemory<Config>& shared, int consumer) {
    consume_gemm<Config>(p, shared, consumer, prepare);
  });
}

template <class Config>
JAXKERN_KERNEL grouped_gemm(const GroupedGemm<typename Config::T>& p) {
  run_gemm<Config>(p, [](ResultTile) { return [](auto&) { return true; }; });
}

}  // namespace jaxkern::experts
