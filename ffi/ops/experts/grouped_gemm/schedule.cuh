// Divides a grouped GEMM into tasks, on the device. A task is one block's tile of the result.
//
// A small kernel first lists the entries: each group's tiles of rows, or for kRhs the groups
// themselves, large ones first. A tile that is not full comes first in its group, and starts at a
// negative offset, where row_windows gives zeros. So no GEMM reads another group's rows.
//
// The blocks of a cluster take neighbouring tiles of rows, and share b if it is the same. Clusters
// draw tickets from a counter, which evens out groups of any sizes. A result never depends on which
// block computed it.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/experts/grouped_gemm/schedule.h"

namespace jaxkern::experts {

struct Task {
  int steps;        // 0 means that no task is left.
  int item, group;  // `item` counts through the batch, or for kRhs through the sets of weights.
  RowSpan span;     // For kRhs, that of the first item.
  int row, column;  // `row` is relative to the span, or for kRhs is that of the result.
  bool shares_b;
};

// The offset of a span's first tile.
__device__ inline int first_offset(RowSpan span, int tile_rows) {
  return -(-span.size & (tile_rows - 1));
}

// The order of the groups depends on the threads' timing, but each group's tiles stay together.
__device__ inline void list_row_tiles(const Schedule& s, int* count) {
  const GroupBounds& g = s.groups;
  for (int i = threadIdx.x; i < g.batch.size() * g.groups; i += kScheduleThreads) {
    const int item = i / g.groups, group = i % g.groups;
    const RowSpan span = g.of(g.batch.locate(item), group);
    const int tiles = (span.size + s.block_rows - 1) / s.block_rows;
    unsigned next = atomicAdd(count, tiles);
    for (int row = first_offset(span, s.block_rows); row < span.size && next < s.capacity;
         row += s.block_rows) {
      s.entries()[next++] = {item, group, span, row};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) s.header->entries = min(unsigned(*count), unsigned(s.capacity));
}

__device__ inline void list_groups(const Schedule& s, int* counts) {
  const GroupBounds& g = s.groups;
  const int total = g.weight_sets() * g.groups;
  const int64_t mean_steps = g.batch.items * ceil_div(g.rows, int64_t{g.groups} * s.step_size);
  for (int i = threadIdx.x; i < total; i += kScheduleThreads) {
    const int weight_set = i / g.groups, group = i % g.groups;
    int steps = 0;
    for (int item = 0; item < g.batch.items; ++item) {
      steps += (g.of({weight_set, item}, group).size + s.step_size - 1) / s.step_size;
    }
    const bool is_large = steps > 2 * mean_steps;
    const int rank = atomicAdd(counts + is_large, 1);
    // An empty group takes one step of zeros.
    s.entries()[is_large ? rank : total - 1 - rank] = {weight_set, group,
                                                       g.of({weight_set, 0}, group), max(steps, 1)};
  }
  if (threadIdx.x == 0) s.header->entries = total;
}

__device__ inline void write_zeros(const GroupBounds& g, const Gaps& gaps, int block) {
  const int item_blocks = (g.rows + kGapRows - 1) / kGapRows, item = block / item_blocks;
  const Position at = g.batch.locate(item);
  const RowSpan last = g.of(at, g.groups - 1);
  const int start = g.of(at, 0).start, end = last.start + last.size;
  const int first = block % item_blocks * kGapRows, stop = min(first + kGapRows, g.rows);
  if (start <= first && stop <= end) return;
  for (int row = first + threadIdx.x / kWarpSize; row < stop; row += kScheduleThreads / kWarpSize) {
    if (start <= row && row < end) continue;
    const unsigned to = gaps.destinations ? gaps.destinations[at][row] : row;
    uint4* const packs =
        static_cast<uint4*>(gaps.out) + (int64_t{item} * g.rows + to) * gaps.row_packs;
    for (int i = threadIdx.x % kWarpSize; i < gaps.row_packs && to < g.rows; i += kWarpSize) {
      packs[i] = {};
    }
  }
}

// Block 0 lists the entries. Any others write the gaps. Shared memory is two counters.
template <class Config>
constexpr Block kScheduleGemmBlock = {kScheduleThreads, 2 * sizeof(int)};

template <class Config>
JAXKERN_KERNEL schedule_gemm(const ScheduleGemm& p) {
  const auto& [s, form, gaps] = p;
  if (blockIdx.x > 0) return write_zeros(s.groups, gaps, blockIdx.x - 1);
  int* const counts = dynamic_shared_memory<int>();
  if (threadIdx.x == 0) counts[0] = counts[1] = s.header->next_ticket = 0;
  for (int i = threadIdx.x; i < kMaxClusters * kMailboxSlots; i += kScheduleThreads) {
    s.header->mailboxes[i / kMailboxSlots][i % kMailboxSlots] = 0;
  }
  __syncthreads();
  form == Form::kRhs ? list_groups(s, counts) : list_row_tiles(s, counts);
}

// Each of the producer's threads has one. A cluster's first ticket is its own index.
template <Form kForm>
class TaskQueue {
 public:
  __device__ explicit TaskQueue(const Schedule& schedule)
      : s_(schedule), entries_(schedule.header->entries), ticket_(cluster_index()) {}

  __device__ Task current() const { return kForm == Form::kRhs ? of_group() : of_rows(); }

  // The cluster's first thread draws the next ticket, and posts it to the others.
  __device__ void draw() {
    if (rank() > 0 || thread_in_warpgroup() > 0) return;
    mailbox() = gridDim.x / s_.cluster + atomicAdd(&s_.header->next_ticket, 1);
  }

  // Tickets only grow, so a larger one is the new one.
  __device__ Task next() {
    int posted;
    while ((posted = mailbox()) <= ticket_) __nanosleep(20);
    ticket_ = posted;
    ++round_;
    return current();
  }

 private:
  __device__ int cluster_index() const { return blockIdx.x >> (s_.cluster - 1); }
  __device__ int rank() const { return blockIdx.x & (s_.cluster - 1); }
  __device__ volatile int& mailbox() const {
    return s_.header->mailboxes[cluster_index()][round_ % kMailboxSlots];
  }

  __device__ Task of_rows() const {
    const int shift = s_.cluster - 1, band = s_.band;
    const unsigned units = (entries_ + shift) >> shift, ticket = ticket_;
    if (ticket >= units * s_.column_tiles) return {};
    const unsigned top = ticket / (band * s_.column_tiles) * band;
    const unsigned height = min(unsigned(band), units - top), rest = ticket - top * s_.column_tiles;
    const int index = ((top + rest % height) << shift) + rank();
    const ScheduleEntry own = s_.entries()[min(index, entries_ - 1)];
    const ScheduleEntry peer = s_.entries()[min(index ^ shift, entries_ - 1)];
    return {.steps = s_.steps,
            .item = own.item,
            .group = own.group,
            .span = own.span,
            .row = index < entries_ ? own.row_or_steps : -s_.block_rows,
            .column = int(rest / height * s_.column_step),
            .shares_b = shift && own.item == peer.item && own.group == peer.group};
  }

  __device__ Task of_group() const {
    const unsigned tiles = s_.row_tiles * s_.column_tiles, ticket = ticket_;
    if (ticket >= entries_ * tiles) return {};
    const unsigned band = s_.band, tile = ticket % tiles;
    const unsigned top = tile / (band * s_.column_tiles) * band;
    const unsigned height = min(band, s_.row_tiles - top), rest = tile - top * s_.column_tiles;
    const ScheduleEntry entry = s_.entries()[ticket / tiles];
    return {.steps = entry.row_or_steps,
            .item = entry.item,
            .group = entry.group,
            .span = entry.span,
            .row = int(((top + rest % height) * s_.cluster + rank()) * s_.block_rows),
            .column = int(rest / height * s_.column_step),
            .shares_b = s_.cluster > 1};
  }

  const Schedule& s_;
  int entries_, ticket_;
  unsigned round_ = 0;
};

}  // namespace jaxkern::experts
