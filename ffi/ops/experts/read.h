// Reads what the experts' handlers have in common.
#pragma once

#include "ops/experts/activation.h"
#include "xla/call.h"

namespace jaxkern {

inline Activation read_activation(const Call& call) {
  constexpr std::string_view kNames[] = {"none", "swiglu", "geglu", "gelu", "relu", "relu2"};
  const auto name = call.option<std::string_view>("activation");
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (name == kNames[i]) return Activation(i);
  }
  throw std::invalid_argument("there is no activation named " + std::string(name));
}

}  // namespace jaxkern
