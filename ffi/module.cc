// Hands Python the table of handlers, and what they were built with.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "support/handler.h"

namespace nb = nanobind;

NB_MODULE(_ffi, module) {
  module.attr("jaxlib_version") = JAXKERN_JAXLIB;
  module.attr("cuda_architectures") = JAXKERN_ARCHITECTURES;
  module.def("handlers", [] {
    nb::list table;
    for (const jaxkern::Target& target : jaxkern::targets()) {
      table.append(nb::make_tuple(target.platform, target.name,
                                  nb::capsule(reinterpret_cast<void*>(target.entry)),
                                  nb::cpp_function(target.workspace)));
    }
    return table;
  });
}
