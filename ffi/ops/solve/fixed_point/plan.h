// One step of an iteration, as calls of other handlers on this call's arrays.
//
// Arrays are numbered, operands first. Call i has its attributes under "i.", with "i.target",
// "i.arrays" (for each, its number, rank and shape) and "i.copies" (pairs of from and to, made
// first).
#pragma once

#include <string>

#include "xla/handler.h"

namespace jaxkern::solve {

class Plan {
 public:
  struct Step {
    std::vector<std::pair<Buffer, Buffer>> copies;
    const CudaHandler* handler = nullptr;
    RawCall call;
  };

  explicit Plan(const RawCall& call) : call_(call) {
    for (int i = 0; i < call.attribute<int64_t>("calls"); ++i) {
      steps.push_back(read(std::to_string(i) + "."));
    }
  }

  const Buffer& array(int64_t number) const {
    const int64_t operands = call_.operands.size();
    if (number < 0 || number >= operands + std::ssize(call_.results)) throw malformed();
    return number < operands ? call_.operands[number] : call_.results[number - operands];
  }

  const Buffer& result(int64_t number) const {
    if (number < std::ssize(call_.operands)) throw malformed();
    return array(number);
  }

  static std::invalid_argument malformed() {
    return std::invalid_argument("the plan does not fit the arrays");
  }

  std::vector<Step> steps;

 private:
  Step read(const std::string& prefix) const {
    Step step;
    for (const auto& [name, value] : call_.attributes) {
      if (name.starts_with(prefix)) {
        step.call.attributes.emplace_back(name.substr(prefix.size()), value);
      }
    }
    const auto copies = step.call.attribute<RawCall::Integers>("copies");
    for (size_t i = 1; i < copies.size(); i += 2) {
      step.copies.emplace_back(array(copies[i - 1]), result(copies[i]));
      if (step.copies.back().first.bytes != step.copies.back().second.bytes) throw malformed();
    }
    const std::string_view target = step.call.attribute<std::string_view>("target");
    if (target.empty()) return step;
    step.handler = &capturable_handler(target);

    auto listed = step.call.attribute<RawCall::Integers>("arrays");
    for (const auto& [key, arrays] :
         {std::pair("operands", &step.call.operands), std::pair("results", &step.call.results)}) {
      for (std::string_view names = step.call.attribute<std::string_view>(key); !names.empty();) {
        if (listed.size() < 2 || size_t(listed[1]) > listed.size() - 2) throw malformed();
        Buffer view = arrays == &step.call.results ? result(listed[0]) : array(listed[0]);
        if (elements(view.shape) != elements(listed.subspan(2, listed[1]))) throw malformed();
        view.name = names.substr(0, names.find(' '));
        view.shape = listed.subspan(2, listed[1]);
        names.remove_prefix(std::min(names.size(), view.name.size() + 1));
        listed = listed.subspan(2 + listed[1]);
        arrays->push_back(view);
      }
    }
    return step;
  }

  static int64_t elements(RawCall::Integers shape) {
    int64_t count = 1;
    for (const int64_t length : shape) {
      if (length < 0 || __builtin_mul_overflow(count, length, &count)) throw malformed();
    }
    return count;
  }

  const RawCall& call_;
};

}  // namespace jaxkern::solve
