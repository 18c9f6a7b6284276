#include "sample/read.h"
#include "support/handler.h"
#include "support/simd.h"
#include "top_k/select.h"

namespace jaxkern {
namespace {

class Sampler {
 public:
  explicit Sampler(int width) : width_(width), logits_(width), weights_(width) {}

  template <class T>
  int sample(const T* row, const Draw& draw) {
    float *const z = logits_.data(), *const weights = weights_.data();
    for_each_lane(width_, [=](int i) { z[i] = usable(row[i]); });
    keep_largest(z, width_, 1, kept_);
    const float best = peak = z[index_of(kept_[0])];
    if (draw.is_decided(peak)) return index_of(kept_[0]);
    draw_ = draw;
    for_each_lane(width_, [=](int i) { weights[i] = draw.weight(z[i], best); });
    if (draw.top_k < width_) keep_largest(z, width_, draw.top_k, kept_);
    const Key floor = draw.top_k < width_ ? kept_.back() : kNoKey;
    return draw.token(*this, floor, weigh(floor));
  }

  float logit(int i) const { return logits_[i]; }

  float weigh(Key floor) {
    std::fill_n(masses_, groups(), 0);
    for (int first = 0; first < width_; first += kTokenGroups) {
      for_each_lane(std::min(kTokenGroups, width_ - first),
                    [&](int group) { masses_[group] += weight(first + group, floor); });
    }
    return sum_over(groups(), [&](int group) { return masses_[group]; });
  }

  int race(Key floor, uint32_t round) const {
    Key best = kNoKey;
    for (int i = 0; i < groups(); ++i) {
      if (masses_[i] > 0)
        best = larger(best, key_of(masses_[i] / draw_.times(i, round).of_group, i));
    }
    const int group = best ? index_of(best) : 0;
    best = kNoKey;
    for (int member = 0, i = group; i < width_; ++member, i += kTokenGroups) {
      best = larger(best, key_of(weight(i, floor) / draw_.times(member, round).of_member, i));
    }
    return index_of(best);
  }

  float peak;

 private:
  int groups() const { return std::min(width_, kTokenGroups); }

  float weight(int i, Key floor) const {
    const float whole = weights_[i];
    return key_of(logits_[i], i) >= floor ? whole : 0;
  }

  int width_;
  Draw draw_;
  std::vector<float> logits_, weights_;
  std::vector<Key> kept_;
  float masses_[kTokenGroups];
};

Job handle(const Call& call) {
  return dispatch_sample(call, [](const auto& p) -> Job {
    return {range_stage(p.batch.size(), p.width, [p](int64_t begin, int64_t end) {
      Sampler sampler(p.width);
      for (int64_t row = begin; row < end; ++row) {
        const Position at = p.batch.locate(row);
        *p.token[at] = sampler.sample(p.logits[at], p.draw(at));
      }
    })};
  });
}

const Registration<handle> kValue("jaxkern_sample_fwd");

}  // namespace
}  // namespace jaxkern
