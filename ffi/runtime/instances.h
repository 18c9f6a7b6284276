// The instances of kernel templates that come with a call, as _ops/templates.py writes them.
//
// A call has instances for one or more kinds of card. The attribute "cards" has four numbers for
// each kind: its lowest and highest capability, its shared memory, and whether it uses TMA. The
// instance in the role "main" for kind 0 has the attributes "main.0.image", "main.0.ptx" and
// "main.0", which is a list of settings such as " threads=384 columns=128".
#pragma once

#include "runtime/device.h"
#include "xla/call.h"

namespace jaxkern {

// What differs between the launches of an instance. A 0 stands for the instance's own number.
struct Grid {
  int64_t blocks;
  int64_t threads = 0, shared_bytes = 0;
  int cluster = 1;
  bool is_dependent = false;
};

class Instance {
 public:
  Instance(const Device& device, std::string_view settings, std::string_view image,
           std::string_view ptx);

  // A number from its configuration, or its "threads" or "shared_bytes".
  int setting(std::string_view name) const;

  template <class Parameters>
  void launch(Grid grid, const Parameters& parameters) const {
    device_.launch(binary_, shape_of(grid), &parameters, sizeof(parameters));
  }

  int resident_clusters(int size) const {
    return device_.resident_clusters(binary_, shape_of({.blocks = size, .cluster = size}));
  }

 private:
  std::string_view text_of(std::string_view name) const;
  LaunchShape shape_of(Grid grid) const;

  const Device& device_;
  std::string_view settings_;
  Binary binary_;
};

// Those of a call's instances that suit the stream's card.
class Instances {
 public:
  Instances(const Call& call, Stream stream);

  bool has(std::string_view role) const;
  Instance operator[](std::string_view role) const;

  const Device device;
  bool uses_tma;
  bool can_launch_early;  // Whether they were compiled to wait, as a dependent launch must.

 private:
  std::string attribute_of(std::string_view role) const;

  const Call& call_;
  int card_;
};

}  // namespace jaxkern
