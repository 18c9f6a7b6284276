// The pass over the keys can give the queries' gradient too, which makes five GEMMs in all and not
// seven. Each step has a term of it, dZ K, to add to float32 sums in global memory.
//
// The consumers exchange their parts of dZ, and each computes one SumTile of the term. A spare
// warp, the adder, takes it from there. The tasks of a head add in the order of their tickets, so
// the sums repeat bit for bit: every task walks the queries in the same direction and publishes how
// far it has come, and an adder waits until all earlier tasks are past its place. Without a mask, a
// task knows when it is the first to come to a tile, and stores its term, so the sums need no
// clearing.
#pragma once

#include "ops/attention/flash/block.cuh"
#include "ops/attention/flash/ranges.cuh"

namespace jaxkern::attention {

template <class Tiling>
__device__ void init_query_sums(const BlockMemory<Tiling>& shared) {
  constexpr int kThreads = Tiling::kConsumers * kWarpgroupSize;
  shared.control.weights.init(kThreads, kThreads);
  for (auto& barriers : shared.control.sums) barriers.init(kWarpgroupSize, kWarpSize);
}

// A consumer's side. Each step calls the three methods in order.
template <class Tiling>
class QueryTerms {
 public:
  using Term = Accumulator<kTileSize>;

  __device__ QueryTerms(const BlockMemory<Tiling>& shared, const TaskQueue<Tiling>& tasks,
                        int index)
      : shared_(shared),
        tasks_(tasks),
        index_(index),
        weights_(shared.control.weights, 1),
        sums_(shared.control.sums[index], 1) {}

  __device__ void share(const FragmentA<typename Tiling::T, Tiling::kColumns>& weights) {
    using Part = FragmentA<typename Tiling::T, kTileSize>;
    const auto parts = bit_cast<Values<Part, Tiling::kColumnTiles>>(weights);
    MBarrier& full = weights_.acquire();
#pragma unroll
    for (int i = 0; i < Tiling::kColumnTiles; ++i) {
      store_fragment(shared_.weights(index_)[i], parts[i]);
    }
    fence_async_proxy();
    full.arrive();
  }

  // Starts a group of GEMMs. If the term is a single tile, both consumers compute it.
  __device__ void multiply(Term& term) {
    const int query_tile = index_ % Tiling::kColumnTiles, key_tile = index_ % Tiling::kKeyTiles;
    weights_.wait();
    gemm_commit([&] {
#pragma unroll
      for (int part = 0; part < Tiling::kConsumers; ++part) {
        gemm<Major::kMN, Major::kMN>(term, shared_.weights(part) + query_tile,
                                     shared_.resident(tasks_.resident_stage(), part) + key_tile,
                                     part);
      }
    });
  }

  __device__ void hand_over(const Term& term) {
    weights_.release();
    if (Tiling::kAdders < Tiling::kConsumers && index_ >= Tiling::kAdders) return;
    MBarrier& full = sums_.acquire();
#pragma unroll
    for (int i = 0; i < kTileSize / 8; ++i) {
      *reinterpret_cast<float4*>(shared_.sums(index_)[i].of_thread[thread_in_warpgroup()]) =
          bit_cast<float4>(term.groups[i]);
    }
    fence_async_proxy();
    full.arrive();
    sums_.advance();
  }

 private:
  const BlockMemory<Tiling>& shared_;
  const TaskQueue<Tiling>& tasks_;
  const int index_;
  Pipeline weights_, sums_;
};

// One task's place in the order of its head's additions. Each task has a word, which is 0 at first,
// then the turn that it will take next, and at last kFinished. Before those words comes a count of
// tasks that are known to have finished, which keeps the search short.
class Turns {
 public:
  static constexpr unsigned kFinished = ~0u;

  __device__ Turns(unsigned* words, int own)
      : words_(words + 1), own_(own), finished_(__shfl_sync(kFullMask, load_acquire(words), 0)) {}

  // All earlier turns of this task must be complete.
  __device__ void wait_for(unsigned turn) {
    if (lane() == 0) store_release(words_ + own_, turn);
    while (others_ <= turn) {
      others_ = kFinished;
      for (int first = finished_; first < own_; first += kWarpSize) {
        const int task = first + lane();
        const unsigned word = task < own_ ? load_acquire(words_ + task) : kFinished;
        others_ = min(others_, __reduce_min_sync(kFullMask, word));
        if (others_ == kFinished) finished_ = min(first + kWarpSize, own_);
      }
    }
    __syncwarp();
  }

  __device__ void finish() const {
    if (lane() == 0) store_release(words_ + own_, kFinished);
    if (lane() == 0 && finished_ >= kWarpSize) store_release(words_ - 1, finished_);
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  unsigned* const words_;
  const int own_;
  int finished_;
  unsigned others_ = 0;  // The earliest turn that an earlier task may still take.
};

// An adder's side.
template <class Tiling>
__device__ void add_query_terms(const PassOperandsOf<Tiling>& p, const BlockMemory<Tiling>& shared,
                                int index) {
  static_assert(!Tiling::kHasIds, "a task could not tell whether it is the first");
  Pipeline sums(shared.control.sums[index], 1);
  const int query_tile = index % Tiling::kColumnTiles, row_groups = p.problem.key_width / 8;
  const int first_group = index % Tiling::kKeyTiles * kTileSize / 8;
  const int bytes = min(row_groups - first_group, kTileSize / 8) * sizeof(SumGroup);
  for (TaskQueue<Tiling> tasks(shared); tasks.next();) {
    const Task& task = tasks.task();
    tasks.release_residents();
    const int64_t chain = (int64_t{task.item} * p.heads + task.head) * kMaxAdders + index;
    Turns turns(p.query_sums.progress + chain * (1 + p.schedule.row_tiles()),
                task.first_row / Tiling::kRows);
    const int first_untouched =
        Tiling::kHasMask ? task.end
        : task.first_row
            ? range_in_window(p.schedule, task.window, task.first_row - Tiling::kRows).end
            : 0;
    Walk<Tiling> walk(p.problem, task);
    for (int left = task.steps; left > 0; --left, walk.advance()) {
      const int tiles = padded_length(p.problem.queries()) / kTileSize;
      const int tile = task.column_at<Tiling>(walk.position) / kTileSize;
      turns.wait_for((tiles - tile) * walk.heads + walk.head_in_task);
      const int64_t head = int64_t{task.item} * p.problem.heads + walk.query_head(task);
      sums.wait();
      add_floats(
          p.query_sums.groups + (head * tiles + tile + query_tile) * row_groups + first_group,
          shared.sums(index), bytes, walk.position >= first_untouched, [&] { sums.release(); });
    }
    turns.finish();
  }
}

}  // namespace jaxkern::attention
