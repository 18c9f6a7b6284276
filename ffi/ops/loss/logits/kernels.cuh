// The epilogues of problem.h. A thread has 64 classes of each of two rows, and four threads have a
// row of the tile.
#pragma once

#include "ops/experts/grouped_gemm/kernels.cuh"
#include "ops/loss/logits/problem.h"

namespace jaxkern::loss {

using experts::Form;
using experts::kBlockColumns;

template <class Config>
struct LogitGemm : Config {
  using Result = typename Config::T;
  static constexpr auto kGating = experts::Gating::kNone;
  static constexpr auto kJoined = experts::Joined::kNo;
  static constexpr auto kParted = experts::Parted::kNo;
  static constexpr bool kGathersRows = false, kScattersRows = false, kTransposesResult = false,
                        kHasBias = false;
};

template <class Config>
class LogitEpilogue {
  using Tile = Accumulator<kBlockColumns>;
  using Row = Values<float, Tile::kCount>;

 public:
  __device__ LogitEpilogue(const Logits<typename Config::T>& p, experts::ResultTile tile)
      : p_(p), at_{tile.matrix, 0}, first_row_(tile.row), first_column_(tile.column) {
    if constexpr (Config::kHasTemperature) inverse_temperature_ = *p.inverse_temperature[at_];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = clamped(own_row(half), 0, tokens() - 1);
      if constexpr (!Config::kHasTeacher && Config::kTask != Task::kTeacher)
        labels_[half] = p.labels[at_][row];
      if constexpr (Config::kTask == Task::kGradient) {
        coefficients_[half] = reinterpret_cast<const Coefficients*>(p.coefficients[at_])[row];
      }
    }
    if constexpr (Config::kHasTeacher) {
      constexpr int kLine = 32;
#pragma unroll
      for (int i = 0; i < kTeacherTileSize; i += kWarpgroupSize * kLine) {
        prefetch_to_l2(teacher_tile() + i + thread_in_warpgroup() * kLine);
      }
    }
  }

  __device__ bool operator()(Tile& tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row z, other = {};
      for_each([&](int i) { z[i] = tile.at(half, i); });
      if constexpr (Config::kAddsBias) add_bias(z);
      scale(z);
      if constexpr (Config::kHasTeacher) {
        Values<float, 4> pack;
        for_each([&](int i) {
          if (i % 4 == 0) pack = load<4, Reuse::kNone>(teacher_pack(half, i)).values();
          other[i] = pack[i % 4];
        });
      }
      if constexpr (Config::kTask == Task::kTeacher) {
        for_each([&](int i) {
          if (i % 4 == 3)
            store(teacher_pack(half, i), Values<float, 4>{z[i - 3], z[i - 2], z[i - 1], z[i]});
        });
      } else if constexpr (Config::kTask == Task::kGradient) {
        differentiate(z, other, half);
      } else if constexpr (Config::kAveragesOverTeacher) {
        reduce(other, z, half);
      } else {
        reduce(z, other, half);
      }
      for_each([&](int i) { tile.at(half, i) = z[i]; });
    }
    return Config::kTask == Task::kGradient || Config::kTask == Task::kExponentials;
  }

 private:
  template <class Visit>
  __device__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < Tile::kCount; ++i) visit(i);
  }

  // Four chains, so that each step need not wait for the last.
  template <class Term, class Combine>
  __device__ static float fold(float initial, Term term, Combine combine) {
    Values<float, 4> parts = {initial, initial, initial, initial};
    for_each([&](int i) { parts[i % 4] = combine(parts[i % 4], term(i)); });
    return quad_reduce(combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])), combine);
  }

  template <class Term>
  __device__ static float sum(Term term) {
    return fold(0, term, [](float a, float b) { return a + b; });
  }

  // It is finite, since -inf - -inf is NaN.
  __device__ static float maximum(const Row& z) {
    return fold(
        std::numeric_limits<float>::lowest(), [&](int i) { return z[i]; },
        [](float a, float b) { return fmaxf(a, b); });
  }

  __device__ int tokens() const { return p_.gemm.out.rows; }
  __device__ int own_row(int half) const { return first_row_ + Tile::row_in_warpgroup(half); }
  __device__ int own_column() const { return first_column_ + Tile::first_column(); }
  __device__ bool is_class(int i) const { return Tile::offset(i) < p_.classes - own_column(); }

  // If one of this thread's elements is the label's, calls visit with a function that says which.
  template <class Visit>
  __device__ void if_has_label(int half, Visit visit) const {
    const unsigned offset = unsigned(labels_[half]) - own_column();
    if (offset >= kBlockColumns || offset % 8 >= 2 || labels_[half] >= p_.classes) return;
    visit([&](int i) { return Tile::offset(i) == offset; });
  }

  __device__ static float pick(const Row& z, auto is_chosen) {
    float chosen = 0;
    for_each([&](int i) { chosen = is_chosen(i) ? z[i] : chosen; });
    return chosen;
  }

  __device__ void add_bias(Row& z) const {
    const float* const bias = p_.bias[at_] + own_column();
    for_each([&](int i) { z[i] += load<2>(bias + Tile::offset(i - i % 2)).values()[i % 2]; });
  }

  // The first tile of tokens starts at a row from -63 to 0.
  __device__ float* teacher_tile() const {
    const int64_t above = (first_row_ + kTileSize - 1) / kTileSize;
    const int64_t tile = above * p_.gemm.schedule.column_tiles + first_column_ / kBlockColumns;
    return p_.teacher[at_] + tile * kTeacherTileSize;
  }

  // The pack that has this thread's element i.
  __device__ float* teacher_pack(int half, int i) const {
    return teacher_tile() +
           ((half * Tile::kCount + i) / 4 * kWarpgroupSize + thread_in_warpgroup()) * 4;
  }

  __device__ void scale(Row& z) const {
    if constexpr (Config::kHasCap) {
      for_each([&](int i) { z[i] = capped_logit(z[i], p_.cap, p_.inverse_cap); });
    }
    // A fused multiply and subtract would leave the maximum itself a remainder.
    if constexpr (Config::kHasTemperature) {
      for_each([&](int i) { z[i] = __fmul_rn(z[i], inverse_temperature_); });
    }
    if (first_column_ + kBlockColumns > p_.classes) {
      for_each([&](int i) { z[i] = is_class(i) ? z[i] : -INFINITY; });
    }
  }

  // x times the cap's slope, where it gave the scaled logit z.
  __device__ float through_cap(float x, float z) const {
    if constexpr (!Config::kHasCap) return x;
    const float tanh = z * __fdividef(p_.inverse_cap, inverse_temperature_);
    return x * fmaxf(fmaf(-tanh, tanh, 1), 0);
  }

  // e x, which is 0 for a class that is ruled out.
  __device__ static float weigh(float e, float x) {
    if constexpr (Config::kHasTeacher) return weighted(e, x);
    return e * fmaxf(x, std::numeric_limits<float>::lowest());
  }

  __device__ void differentiate(Row& z, const Row& other, int half) const {
    const Coefficients& c = coefficients_[half];
    float on_label = 0;
    if constexpr (!Config::kHasTeacher) {
      if_has_label(half, [&](auto is_label) {
        on_label = through_cap(c.on_label, Config::kHasCap ? pick(z, is_label) : 0);
      });
    }
    for_each([&](int i) {
      const float s = z[i] - c.shift, other_s = Config::kHasTeacher ? other[i] - c.other_shift : 0;
      const float e = fast_exp(s);
      const float offset = Config::kAveragesOverTeacher ? c.offset * fast_exp(other_s) : c.offset;
      float d_z = fmaf(e, c.scale, offset);
      if constexpr (Config::kHasMoment) d_z = fmaf(c.tilt, weigh(e, s - other_s), d_z);
      z[i] = through_cap(d_z, z[i]);
    });
    if constexpr (!Config::kHasTeacher) {
      if_has_label(half, [&](auto is_label) {
        for_each([&](int i) { z[i] += is_label(i) ? on_label : 0; });
      });
    }
  }

  __device__ void reduce(Row& z, const Row& other, int half) const {
    const Statistics& all = p_.statistics;
    const int row = own_row(half);
    const bool has_row = unsigned(row) < tokens(), leads = has_row && threadIdx.x % 4 == 0;
    const int64_t place = int64_t{first_column_ / kBlockColumns} * tokens() + row;
    const auto save = [&](const auto& array, auto value) {
      if (leads) array[at_][place] = value;
    };
    if constexpr (!Config::kHasTeacher) {
      if_has_label(half, [&](auto is_label) {
        if (has_row) p_.target[at_][row] = pick(z, is_label);
      });
      if (leads && first_column_ == 0 && unsigned(labels_[half]) >= p_.classes) {
        p_.target[at_][row] = 0;
      }
    }
    if constexpr (Config::kHasTotal) {
      save(all.total, sum([&](int i) { return is_class(i) ? z[i] : 0; }));
    }

    const float row_max = maximum(z), other_max = Config::kHasTeacher ? maximum(other) : 0;
    save(all.row_max, row_max);
    const float base = base_of(row_max), factor = fast_exp(row_max - base);
    if constexpr (Config::kTask == Task::kExponentials) save(all.base, base);
    Values<float, 2> moments = {};
    int argmax = kBlockColumns;
    save(all.row_sum, sum([&](int from_end) {
           const int i = Tile::kCount - 1 - from_end;
           const float s = z[i] - row_max, e = fast_exp(s);
           if constexpr (Config::kHasMoment) moments[i % 2] += weigh(e, s - (other[i] - other_max));
           if constexpr (Config::kHasArgmax) argmax = s == 0 ? Tile::offset(i) : argmax;
           z[i] = through_cap(e * factor, z[i]);
           return e;
         }));
    if constexpr (Config::kHasMoment) save(all.moment, quad_sum(moments[0] + moments[1]));
    if constexpr (Config::kHasArgmax) {
      const int first = -quad_max(-(argmax + Tile::first_column()));
      save(all.argmax, first_column_ + (first < kBlockColumns ? first : 0));
    }
    if constexpr (Config::kHasTeacher) {
      save(all.other_max, other_max);
      save(all.other_sum, sum([&](int i) { return fast_exp(other[i] - other_max); }));
    }
  }

  // Logits from -16 to 48 have the base 0. float16 has no room for any but the maximum.
  __device__ static float base_of(float row_max) {
    if constexpr (std::is_same_v<typename Config::T, Float16>) return row_max;
    return 64 * floorf(fmaf(row_max, 1 / 64.f, 0.25f));
  }

  const Logits<typename Config::T>& p_;
  const Position at_;
  const int first_row_, first_column_;
  float inverse_temperature_ = 1;
  int labels_[2];
  Coefficients coefficients_[2];
};

template <class Config>
constexpr Block kLogitGemmBlock = experts::kGroupedGemmBlock<LogitGemm<Config>>;

template <class Config>
JAXKERN_KERNEL logit_gemm(const Logits<typename Config::T>& p) {
  experts::run_gemm<LogitGemm<Config>>(
      p.gemm, [&](experts::ResultTile tile) { return LogitEpilogue<Config>(p, tile); });
}

}  // namespace jaxkern::loss
