#include "runtime/instances.h"

#include <charconv>

#include "build_info.h"

namespace jaxkern {

Instance::Instance(const Device& device, std::string_view settings, std::string_view image,
                   std::string_view ptx)
    : device_(device),
      settings_(settings),
      binary_{text_of("symbol"), text_of("digest"), image, ptx} {}

std::string_view Instance::text_of(std::string_view name) const {
  const std::string key = std::string(1, ' ').append(name).append(1, '=');
  const size_t position = settings_.find(key);
  if (position == settings_.npos) {
    throw std::invalid_argument("an instance lacks the setting " + std::string(name));
  }
  const std::string_view rest = settings_.substr(position + key.size());
  return rest.substr(0, rest.find(' '));
}

int Instance::setting(std::string_view name) const {
  const std::string_view text = text_of(name);
  int value = 0;
  if (std::from_chars(text.begin(), text.end(), value).ec != std::errc()) {
    throw std::invalid_argument("the setting " + std::string(name) + " is no number");
  }
  return value;
}

LaunchShape Instance::shape_of(Grid grid) const {
  if (grid.blocks > INT32_MAX) {
    throw std::invalid_argument("the batch needs more than 2^31 blocks; split it");
  }
  return {unsigned(grid.blocks), unsigned(grid.threads ? grid.threads : setting("threads")),
          unsigned(grid.shared_bytes ? grid.shared_bytes : setting("shared_bytes")),
          unsigned(grid.cluster), grid.is_dependent};
}

Instances::Instances(const Call& call, Stream stream) : device(stream), call_(call) {
  // A handler and its kernels share structs, whose layout may differ between builds.
  if (call.option<std::string_view>("headers") != JAXKERN_HEADERS_DIGEST) {
    throw std::invalid_argument(
        "the program was lowered with another version of jaxkern; export it again with this one");
  }
  const auto cards = call.option<RawCall::Integers>("cards");
  for (card_ = 0; 4 * size_t(card_ + 1) <= cards.size(); ++card_) {
    const int64_t* const card = &cards[4 * card_];
    uses_tma = card[3];
    can_launch_early = card[0] >= 90;
    const bool is_in_range = card[0] <= device.capability && device.capability <= card[1];
    if (is_in_range && card[2] <= device.max_shared_bytes) return;
  }
  throw std::invalid_argument("the program has no kernels for this sm_" +
                              std::to_string(device.capability) +
                              " card; trace it again on this machine");
}

std::string Instances::attribute_of(std::string_view role) const {
  return std::string(role) + "." + std::to_string(card_);
}

bool Instances::has(std::string_view role) const { return call_.has_option(attribute_of(role)); }

Instance Instances::operator[](std::string_view role) const {
  const std::string name = attribute_of(role);
  const auto text = [&](const char* part) { return call_.option<std::string_view>(name + part); };
  return {device, text(""), text(".image"), text(".ptx")};
}

}  // namespace jaxkern
