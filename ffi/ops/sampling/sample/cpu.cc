#include "cpu/simd.h"
#include "ops/sampling/sample/read.h"
#include "ops/sampling/top_k/select.h"
#include "xla/handler.h"

namespace jaxkern::sampling {
namespace {

class Sampler {
 public:
  explicit Sampler(int width) : width_(width), logits_(width), weights_(width) {}

  template <class T>
  int sample(const T* row, const Sampling& sampling, float* log_prob) {
    float *const z = logits_.data(), *const weights = weights_.data();
    for_each_lane(width_, [=](int i) { z[i] = sanitized(row[i]); });
    keep_largest(z, width_, 1, kept_);
    const float best = z[index_of(kept_[0])];
    row_max = best;
    if (log_prob) *log_prob = 0;
    if (sampling.is_greedy(row_max)) return index_of(kept_[0]);
    sampling_ = sampling;
    for_each_lane(width_, [=](int i) { weights[i] = sampling.weight(z[i], best); });
    if (sampling.top_k < width_) keep_largest(z, width_, sampling.top_k, kept_);
    const Key threshold = sampling.top_k < width_ ? kept_.back() : kNoKey;
    const float total = sum_weights(threshold);
    const int token = sampling.token(*this, threshold, total);
    if (log_prob) *log_prob = sampling.log_prob<T>(*this, threshold, total, token);
    return token;
  }

  float logit(int i) const { return logits_[i]; }

  float sum_weights(Key threshold) {
    std::fill_n(group_weights_, groups(), 0);
    for (int first = 0; first < width_; first += kTokenGroups) {
      for_each_lane(std::min(kTokenGroups, width_ - first),
                    [&](int group) { group_weights_[group] += weight(first + group, threshold); });
    }
    return sum_over(groups(), [&](int group) { return group_weights_[group]; });
  }

  int draw_token(Key threshold, uint32_t round) const {
    Key best = kNoKey;
    for (int i = 0; i < groups(); ++i) {
      if (group_weights_[i] > 0)
        best =
            max_key(best, key_of(group_weights_[i] / sampling_.exponentials(i, round).of_group, i));
    }
    const int group = best ? index_of(best) : 0;
    best = kNoKey;
    for (int member = 0, i = group; i < width_; ++member, i += kTokenGroups) {
      best = max_key(
          best, key_of(weight(i, threshold) / sampling_.exponentials(member, round).of_member, i));
    }
    return index_of(best);
  }

  float row_max;

 private:
  int groups() const { return std::min(width_, kTokenGroups); }

  float weight(int i, Key threshold) const {
    const float unfiltered = weights_[i];
    return key_of(logits_[i], i) >= threshold ? unfiltered : 0;
  }

  int width_;
  Sampling sampling_;
  std::vector<float> logits_, weights_;
  std::vector<Key> kept_;
  float group_weights_[kTokenGroups];
};

Job handle(const Call& call) {
  return dispatch_sample(call, [](const auto& p) -> Job {
    return {range_stage(p.batch.size(), p.width, [p](int64_t begin, int64_t end) {
      Sampler sampler(p.width);
      for (int64_t row = begin; row < end; ++row) {
        const Position at = p.batch.locate(row);
        *p.token[at] =
            sampler.sample(p.logits[at], p.sampling(at), p.log_prob ? p.log_prob[at] : nullptr);
      }
    })};
  });
}

const Registration<handle> kValue("jaxkern_sample_fwd");

}  // namespace
}  // namespace jaxkern::sampling
