// One consumer's view of the block of block.cuh: its tasks, its GEMMs, its masks and its stores.
#pragma once

#include "ops/attention/flash/producer.cuh"
#include "ops/attention/flash/query_sums.cuh"
#include "ops/attention/flash/results.cuh"
#include "ops/attention/softmax.cuh"

namespace jaxkern::attention {

using RowValues = Values<float, 2>;  // For this thread's two rows of an accumulator.

// What a pass subtracts from a score. Without a score function it is in base 2, and has no low
// part, so NaN sends an extreme row to the repair.
template <bool kIsModified>
__device__ float shift_for(Logsumexp total) {
  if (kIsModified || total.high == INFINITY) return total.high;
  return is_extreme(total.high) ? NAN : total.high * kLog2E;
}

// Calls visit(half, i) for each element of an accumulator.
template <class Registers, class Visit>
__device__ void for_each(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * Registers::kCount; ++i) visit(i / 2 % 2, i / 4 * 2 + i % 2);
}

// The entry of a vector in shared memory for the column of element i. Neighbours share one load.
template <class T>
__device__ T by_column(const T* vector, int i) {
  using Layout = Accumulator<kTileSize>;
  const T* const two = vector + Layout::first_column() + Layout::offset(i & -2);
  return reinterpret_cast<const Pack<T, 2>*>(two)->values()[i % 2];
}

// One tile of columns, with a query head and this thread's bits of the mask.
template <class Tiling>
struct Step {
  int column, head;
  Values<uint32_t, Tiling::kColumnTiles> visible;
  bool is_masked;
};

// Where a streamed matrix starts in the ring.
struct Stage {
  int index, parity;
};

template <class Tiling>
class Consumer {
 public:
  using T = typename Tiling::T;
  using Tile = SquareTile<T>;
  using Scores = Accumulator<Tiling::kColumns>;
  using Fragment = FragmentA<T, Tiling::kColumns>;

  __device__ Consumer(const PassOperandsOf<Tiling>& p, const BlockMemory<Tiling>& shared, int index)
      : operands(p),
        shared_(shared),
        index_(index),
        tasks_(shared),
        ring_(shared.control.ring, shared.kStages),
        bias_(shared.control.bias, kBiasStages) {}

  // Waits for the next task, and returns whether there is one.
  __device__ bool start_task() {
    if (!tasks_.next()) return false;
    if (task().steps == 0) release_residents();
    if constexpr (Tiling::kHasIds) {
      const int32_t* const ids =
          operands.schedule.row_ids.ids + task().item * padded_length(rows());
      row_ids_ = {ids[row(0)], ids[row(1)]};
    }
    if constexpr (Tiling::kHasScales) scale_ = scales().scores;
    return true;
  }

  __device__ const Task& task() const { return tasks_.task(); }
  __device__ Position item() const { return {task().group, task().item_in_group}; }
  __device__ int rows() const { return operands.schedule.visibility.rows.count; }
  __device__ static int row_in_task(int half) {
    return Tiling::kIsSliced ? Scores::row_in_warpgroup(half) : Scores::row(half);
  }
  __device__ int row(int half) const { return task().first_row + row_in_task(half); }
  // With an odd number of slices, both consumers compute the last.
  __device__ int slice() const {
    return Tiling::kIsSliced ? min(operands.first_slice + index_, Tiling::kSlices - 1) : 0;
  }
  // Counts through the batch and the results' heads.
  __device__ int64_t global_head() const {
    return int64_t{task().item} * operands.heads + task().head;
  }
  __device__ HeadScales scales() const {
    return scales_of<Tiling>(operands.problem, task().item, task().key_head);
  }
  __device__ float scale() const { return Tiling::kHasScales ? scale_ : operands.problem.scale; }

  // Waits for the next matrix, unless it is sliced.
  __device__ Stage acquire() {
    if (!Tiling::kIsSliced) ring_.wait();
    const Stage stage = {ring_.stage(), ring_.parity()};
#pragma unroll
    for (int slice = 0; slice < Tiling::kSlices; ++slice) ring_.advance();
    return stage;
  }
  __device__ void release(Stage stage) {
#pragma unroll
    for (int slice = 0; slice < Tiling::kSlices; ++slice) release_slice(await(stage, slice));
  }
  // After the task's last GEMM on them, so that the next task's can load.
  __device__ void release_residents() { tasks_.release_residents(); }
  __device__ const ColumnData<Tiling>& columns() const { return shared_.control.columns; }

  // scores (+)= resident matrix `which`, times the stage's transposed.
  template <int kWhich>
  __device__ void multiply_resident(Scores& scores, Stage stage, bool accumulate = false) const {
#pragma unroll
    for (int slice = 0; slice < Tiling::kSlices; ++slice) {
      multiply_slice<kWhich>(scores, slice, await(stage, slice), accumulate || slice);
    }
  }

  // Computes the scores and waits for them, releasing each slice's stage as early as it can.
  template <int kWhich>
  __device__ void multiply_and_release(Scores& scores, Stage stage) {
    int previous;
#pragma unroll
    for (int slice = 0; slice < Tiling::kSlices; ++slice) {
      const int index = await(stage, slice);
      gemm_commit([&] { multiply_slice<kWhich>(scores, slice, index, slice); });
      if (slice > 0) gemm_wait<1>(), release_slice(previous);
      previous = index;
    }
    gemm_wait<0>(scores);
    release_slice(previous);
  }

  // result += weights times this consumer's slice of the stage's matrix.
  template <int kWidth>
  __device__ void accumulate(Accumulator<kWidth>& result, const Fragment& weights,
                             Stage stage) const {
    using Matrix = SmemTile<T, Tiling::kColumns>[kWidth / kTileSize];
    gemm_nn(result, weights,
            *reinterpret_cast<const Matrix*>(shared_.stage(await(stage, slice()))));
  }

  // Consumers that exchange dZ would fall into lockstep, and leave the tensor cores idle together.
  // So they take turns to start their GEMMs, unless the wait for a staged bias parts them already.
  static constexpr bool kTakesTurns = Tiling::kSumsQueries && !Tiling::kStagesBias;
  template <class Issue>
  __device__ void in_turn(Issue issue) const {
    if (kTakesTurns) take_turn(index_);
    issue();
    if (kTakesTurns) give_turn(1 - index_);
  }

  // A step takes each of its tiles of a staged bias, in order.
  __device__ auto load_bias(int tile) {
    if (tile == 0) bias_.wait();
    const auto* const tiles =
        reinterpret_cast<const SquareTile<typename Tiling::Bias>*>(shared_.bias(bias_.stage()));
    const auto fragment =
        load_fragment<Tiling::kRowsAreKeys>(tiles[row_tile() * Tiling::kColumnTiles + tile]);
    if (tile + 1 == Tiling::kColumnTiles) bias_.release();
    return fragment;
  }

  __device__ QueryTerms<Tiling> query_terms() const { return {shared_, tasks_, index_}; }

  // It starts the loads of the mask's bits, so a pass calls it while a GEMM runs.
  __device__ Step<Tiling> step_at(int position, int query_head) const {
    Step<Tiling> step = {task().template column_at<Tiling>(position), query_head};
    if constexpr (Tiling::kHasMask) {
      const Visit visit = task().template visit_at<Tiling>(position);
#pragma unroll
      for (int tile = 0; tile < Tiling::kColumnTiles; ++tile) {
        const int state = visit.state(row_tile(), tile);
        step.is_masked |= state != kFull;
        step.visible[tile] = state == kMixed ? mixed_tile(step, tile) : state == kFull ? ~0u : 0;
      }
    }
    return step;
  }

  // Its positions may be past the ends of the sequences.
  __device__ Pair pair(const Step<Tiling>& step, int half, int i) const {
    const int column = step.column + Scores::first_column() + Scores::offset(i);
    return Tiling::kRowsAreKeys ? Pair{task().item, step.head, column, row(half)}
                                : Pair{task().item, step.head, row(half), column};
  }

  // Z in base 2 is this times a product of Q and K, or times its apply_softcap.
  __device__ float scale_log2() const {
    return (Tiling::kHasSoftcap ? operands.problem.softcap : scale()) * kLog2E;
  }

  __device__ void apply_softcap(Scores& scores) const {
    const float factor = __fdividef(scale(), operands.problem.softcap);
    for_each<Scores>(
        [&](int half, int i) { scores.at(half, i) = tanh_approx(factor * scores.at(half, i)); });
  }

  // Hidden pairs become -inf. `stage` is the score stream's.
  __device__ void mask(Scores& scores, const Step<Tiling>& step, Stage stage) const {
    const auto hide_unless = [&](auto is_visible) {
      for_each<Scores>([&](int half, int i) {
        if (!is_visible(half, i)) scores.at(half, i) = -INFINITY;
      });
    };
    if (Tiling::kHasMask && step.is_masked) {
      hide_unless([&](int half, int i) { return has_bit(step.visible, half, i); });
    }
    const int column = step.column;
    if (task().is_interior(column)) return;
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
      hide_unless(
          [&](int half, int i) { return unsigned(Scores::offset(i) - low[half]) < span[half]; });
    }
    if constexpr (Tiling::kHasIds) {
      const int32_t* const ids = columns().ids[stage.index].at;
      hide_unless([&](int half, int i) { return by_column(ids, i) == row_ids_[half]; });
    }
  }

  // Bits with the layout of a mask's.
  __device__ static bool has_bit(const Values<uint32_t, Tiling::kColumnTiles>& words, int half,
                                 int i) {
    return words[i / kElementsPerTile] >> bit_of_element(half, i % kElementsPerTile) & 1;
  }
  static constexpr int kElementsPerTile = Accumulator<kTileSize>::kCount;

  // A function of (half, i) that says whether dropout keeps that pair. It reads the score stream's
  // stage.
  __device__ auto dropout(const Step<Tiling>& step, Stage stage) const {
    if constexpr (Tiling::kHasDropout) {
      const auto& p = operands.problem;
      const uint32_t* const rows = dropout_words(p, Tiling::kRowsAreKeys, task().item, step.head);
      return [&p, own = Values<uint32_t, 2>{__ldg(rows + row(0)), __ldg(rows + row(1))},
              others = columns().dropout_words[stage.index].at](int half, int i) {
        return p.dropout.keeps(own[half], by_column(others, i));
      };
    } else {
      return [](int, int) { return true; };
    }
  }
  __device__ float dropout_factor() const {
    return Tiling::kHasDropout ? operands.problem.dropout.factor : 1;
  }

  // These two are ResultRows's, for this consumer's slice.
  template <int kWidth, class Result, class Element>
  __device__ float store(Items<Result> array, int width, Element element) const {
    return result_rows().template store<kWidth>(array, width, slice() * kWidth, element);
  }
  __device__ void flag_for_repair(float check) const {
    using Flag = std::conditional_t<Tiling::kIsSliced, int16_t, int32_t>;
    result_rows().template flag_for_repair<Flag>(operands.problem.flags, check,
                                                 index_ - row_tile());
  }

  const PassOperandsOf<Tiling>& operands;

 private:
  __device__ int row_tile() const { return Tiling::kIsSliced ? 0 : index_; }

  __device__ ResultRows result_rows() const {
    return {item(), global_head(), task().head, operands.heads, rows(), row(0)};
  }

  // The stage of one slice of a matrix. The ring may not hold all of them, so each is awaited only
  // when it is needed.
  __device__ int await(Stage first, int slice) const {
    if constexpr (!Tiling::kIsSliced) return first.index;
    const bool wraps = first.index + slice >= shared_.kStages;
    const int index = first.index + slice - wraps * shared_.kStages;
    shared_.control.ring.stages[index].full.wait(first.parity ^ wraps);
    return index;
  }
  __device__ void release_slice(int index) { shared_.control.ring.stages[index].empty.arrive(); }

  template <int kWhich>
  __device__ void multiply_slice(Scores& scores, int slice, int index, bool accumulate) const {
    const Tile* const part = shared_.resident(tasks_.resident_stage(), slice + row_tile());
    constexpr int kInnerTiles = kWhich ? Tiling::kSecondResidentTiles : Tiling::kKeyTiles;
    gemm<Major::kK, Major::kK, kInnerTiles>(scores, part + kWhich * Tiling::kKeyTiles,
                                            shared_.stage(index), accumulate);
  }

  // If the bits would take too much memory, the mask is evaluated again.
  __device__ uint32_t mixed_tile(const Step<Tiling>& step, int tile) const {
    if constexpr (Tiling::kReadsMaskBits) {
      const MaskTiles& tiles = operands.schedule.mask;
      const TileBits& bits = tiles.bits.of<TileBits>(task().item)[tiles.tile_of(
          step.head, task().first_row + row_tile() * kTileSize, step.column + tile * kTileSize)];
      return __ldg((Tiling::kRowsAreKeys ? bits.by_key : bits.by_query) + thread_in_warpgroup());
    } else {
      const auto& p = operands.problem;
      const ItemMask<Tiling> mask(p.mask, task().item);
      uint32_t word = 0;
#pragma unroll 2
      for (int i = 0; i < 2 * kElementsPerTile; ++i) {
        Pair at = pair(step, i % 2, tile * kElementsPerTile + i / 2);
        at.query = min(at.query, p.queries() - 1), at.key = min(at.key, p.keys() - 1);
        word |= uint32_t{mask.shows(at)} << bit_of_element(i % 2, i / 2);
      }
      return word;
    }
  }

  const BlockMemory<Tiling>& shared_;
  const int index_;
  TaskQueue<Tiling> tasks_;
  Pipeline ring_, bias_;
  Values<int, 2> row_ids_;
  float scale_;
};

// `run_tasks(problem, consumer)` computes and stores tasks until none is left.
template <class Config, class RunTasks>
__device__ __forceinline__ void run_pass(const PassOperandsOf<Config>& p, RunTasks run_tasks) {
  using Tiling = PassTiling<Config>;
  const BlockMemory<Tiling> shared;
  if (threadIdx.x == 0) {
    shared.control.ring.init(Tiling::kConsumers);
    shared.control.residents.init(
        kProducerThreads + 1, Tiling::kConsumers * kWarpgroupSize + Tiling::kAdders * kWarpSize);
    if constexpr (Tiling::kStagesBias) shared.control.bias.init(Tiling::kConsumers);
    if constexpr (Tiling::kSumsQueries) init_query_sums(shared);
  }
  __syncthreads();
  const auto produce = [&] { Producer<Tiling>(p, shared).run(); };
  const auto consume = [&](int index) {
    Consumer<Tiling> consumer(p, shared, index);
    if (consumer.kTakesTurns && index == 1) give_turn(0);
    run_tasks(p.problem, consumer);
    if (consumer.kTakesTurns && index == 0) take_turn(0);
  };
  if constexpr (Tiling::kSumsQueries) {
    const auto add = [&](int index) {
      if (index < Tiling::kAdders) add_query_terms(p, shared, index);
    };
    specialize_warps_with_spares<Tiling::kConsumers>(produce, add, consume);
  } else {
    specialize_warps<Tiling::kHasFewRegisters ? 24 : 40>(produce, consume);
  }
}

}  // namespace jaxkern::attention
