// The list of tasks that schedule.cuh makes, and what the two kernels of a grouped GEMM take.
#pragma once

#include "ops/experts/grouped_gemm/problem.h"

namespace jaxkern::experts {

constexpr int kMaxClusters = 512;
// A cluster's first thread is fewer tasks than this ahead of the others, as each takes a stage.
constexpr int kMailboxSlots = 8;
// Tasks go down a band of tiles before they move right, so that L2 holds both operands. Where one
// wave of tasks spans all columns anyway, a lower band keeps fewer rows waiting there.
constexpr int kBandTiles = 16, kLowBandTiles = 8, kMaxLowBandColumnTiles = 12;
constexpr int kScheduleThreads = 256;
constexpr int kGapRows = 128;  // For each block that writes zeros.

struct ScheduleEntry {
  int item, group;
  RowSpan span;
  int row_or_steps;
};

// The start of the workspace. The entries follow it.
struct ScheduleHeader {
  int entries, next_ticket;
  int mailboxes[kMaxClusters][kMailboxSlots];
};

struct Schedule {
  GroupBounds groups;
  ScheduleHeader* header;
  int capacity;             // The most entries that fit.
  int block_rows, cluster;  // 64 rows for each consumer, and one or two blocks.
  int column_tiles, column_step;
  int band;       // Its height, in clusters.
  int step_size;  // How much of the inner axis a step takes: the columns of a tile.
  int steps;      // How many each task takes, except for kRhs.
  int row_tiles;  // For kRhs, the height of a group's result, in clusters.

  JAXKERN_INLINE ScheduleEntry* entries() const {
    return reinterpret_cast<ScheduleEntry*>(header + 1);
  }
};

// Rows of the result that no group owns, as packs.
struct Gaps {
  void* out;
  Items<const int32_t> destinations;
  int row_packs;
};

struct ScheduleGemm {
  Schedule schedule;
  Form form;
  Gaps gaps;
};

template <class T, class Out = T>
struct GroupedGemm {
  TileArray<T> a, b, second_b;   // Arrays of rows are row_windows, and weights are heads_first.
  Items<const int32_t> sources;  // Optional: the row of a for each row. One out of range is zeros.
  Schedule schedule;
  GemmOutput<Out> out;
};

}  // namespace jaxkern::experts
