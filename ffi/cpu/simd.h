// Building blocks for CPU handlers: plain loops that the compiler vectorises.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>

#include "common/batch.h"
#include "common/partial_sums.h"
#include "cpu/job.h"

namespace jaxkern {

// Enough work to be worth waking a thread for, in elements.
constexpr int64_t kTaskElements = 1 << 15;

#if defined(__x86_64__)
// Few processors lack AVX2, so this copy is optimised for size, which compiles sooner.
template <class Body, class... Indices>
[[gnu::cold, gnu::flatten]] void run_with_sse2(const Body& body, Indices... indices) {
  body(indices...);
}

template <class Body, class... Indices>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body, Indices... indices) {
  body(indices...);
}

template <class Body, class... Indices>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma"), gnu::flatten]] void run_with_avx512(
    const Body& body, Indices... indices) {
  body(indices...);
}
#endif

// `body` with the widest vectors that the processor has, so that one binary runs anywhere.
template <class... Indices, class Body>
std::function<void(Indices...)> vectorized(Body body) {
#if defined(__x86_64__)
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const auto run = has_avx512 ? run_with_avx512<Body, Indices...>
                   : has_avx2 ? run_with_avx2<Body, Indices...>
                              : run_with_sse2<Body, Indices...>;
  return [=](Indices... indices) { run(body, indices...); };
#else
  return body;
#endif
}

// Keeps a rare path out of the vectorised copies of its caller.
template <class Body>
[[gnu::cold, gnu::noinline]] void run_rarely(const Body& body) {
  body();
}

template <class Body>
Stage simd_stage(int64_t tasks, Body body) {
  return {tasks, vectorized<int64_t>(body)};
}

// Calls `body(begin, end)` on runs of `count` units of work that have `elements` elements each.
template <class Body>
Stage range_stage(int64_t count, int64_t elements, Body body) {
  const int64_t step = ceil_div(kTaskElements, std::max<int64_t>(elements, 1));
  return simd_stage(ceil_div(count, step),
                    [=](int64_t task) { body(task * step, std::min(count, (task + 1) * step)); });
}

// Calls `body(at, first, count)` on strips of the channels of each item of `steps` steps. Strips
// are as wide as still gives a large machine enough tasks, since long rows prefetch best.
template <class Body>
Stage strip_stage(Batch batch, int channels, int steps, Body body) {
  constexpr int64_t kTargetTasks = 16, kMinWidth = 32, kMaxWidth = 1024;
  const int64_t even = ceil_div(channels, ceil_div(kTargetTasks, batch.size()));
  const int width = std::min(ceil_div(even, kMinWidth) * kMinWidth, kMaxWidth);
  const int64_t strips = ceil_div(channels, width);
  const auto run = [=](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int first = task % strips * width;
      body(batch.locate(task / strips), first, std::min(width, channels - first));
    }
  };
  return range_stage(batch.size() * strips, int64_t{steps} * std::min(width, channels), run);
}

// Calls visit(i) for each i < count, where no call depends on another.
template <class Visit>
void for_each_lane(int count, Visit visit) {
#pragma omp simd
  for (int i = 0; i < count; ++i) visit(i);
}

template <class T>
void write_row(T* to, const Accum<T>* from, int count) {
  for_each_lane(count, [=](int i) { to[i] = narrow<T>(from[i]); });
}

// A pairwise sum, which takes a few vector instructions where a loop would take N scalar ones.
template <int N, class A>
A sum_lanes(const A* lanes) {
  if constexpr (N == 1) {
    return lanes[0];
  } else {
    A halves[N / 2];
#pragma omp simd
    for (int i = 0; i < N / 2; ++i) halves[i] = lanes[i] + lanes[i + N / 2];
    return sum_lanes<N / 2>(halves);
  }
}

// The sum of term(i) over i < count. Short runs go into a double, so error does not grow with it.
template <class Term>
auto sum_over(int count, Term term) {
  using A = decltype(term(0));
  double total = 0;
  int i = 0;
  const auto add_runs = [&]<int kLanes>() {
    while (count - i >= kLanes) {
      A lanes[kLanes] = {};
      for (const int last = std::min(count, i + 64 * kLanes) - kLanes; i <= last; i += kLanes) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
      }
      total += sum_lanes<kLanes>(lanes);
    }
  };
  add_runs.template operator()<32>();  // Several vectors, so that additions overlap.
  add_runs.template operator()<8>();
  for (; i < count; ++i) total += term(i);
  return static_cast<A>(total);
}

// The largest element that is not NaN, or the lowest finite value.
template <class A>
A max_of(const A* z, int count) {
  A result = std::numeric_limits<A>::lowest();
#pragma omp simd reduction(max : result)
  for (int i = 0; i < count; ++i) result = z[i] > result ? z[i] : result;
  return result;
}

// The second step of common/partial_sums.h.
template <class A>
Stage reduce_partials_stage(PartialSums<A> sums) {
  constexpr int64_t kColumns = 256;
  const int64_t strips = ceil_div(sums.width, kColumns);
  const auto add_strips = [=](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t group = strip / strips, first = strip % strips * kColumns;
      const int64_t columns = std::min(kColumns, sums.width - first);
      double totals[kColumns] = {};
      for (int64_t part = 0; part < sums.count; ++part) {
        const A* values = sums.part(group * sums.count + part) + first;
        for (int64_t i = 0; i < columns; ++i) totals[i] += values[i];
      }
      std::copy_n(totals, columns, sums.total + group * sums.width + first);
    }
  };
  return range_stage(sums ? sums.groups * strips : 0, sums.count * kColumns, add_strips);
}

// Presents rows of any storage type, or absent ones, as arrays of A. A row is valid until the next.
template <class A>
class RowReader {
 public:
  explicit RowReader(int width, A if_absent = 0) : width_(width), if_absent_(if_absent) {}

  template <class T>
  const A* read(const T* row) {
    if constexpr (std::is_same_v<T, A>) {
      if (row) return row;
    }
    if (buffer_ && row == source_) return reinterpret_cast<A*>(buffer_.get());
    if (!buffer_) buffer_.reset(new Line[ceil_div(width_ * sizeof(A), sizeof(Line))]);
    A* const buffer = reinterpret_cast<A*>(buffer_.get());
    if (row) {
      for_each_lane(width_, [=](int i) { buffer[i] = widen(row[i]); });
    } else {
      std::fill_n(buffer, width_, if_absent_);
    }
    source_ = row;
    return buffer;
  }

  template <class T>
  const A* read(const Parameter<T>& parameter, int64_t group) {
    return parameter.is_accum_type ? read(parameter.template of_group<A>(group))
                                   : read(parameter.template of_group<T>(group));
  }

 private:
  struct alignas(64) Line {  // A vector that straddles two cache lines takes twice as long.
    A at[64 / sizeof(A)];
  };

  int width_;
  A if_absent_;
  const void* source_ = nullptr;
  std::unique_ptr<Line[]> buffer_;
};

}  // namespace jaxkern
