// Comes before each of an extension's files, when they are compiled for the host.
#pragma once

#include <cassert>
#include <cmath>
#include <cstring>
#include <iostream>
#include <limits>
#include <map>
#include <numeric>
#include <unordered_map>

// clang-format off
// The order matters: these stand in for CUDA's own headers, which the rest need.
#include <jaxkern/emulator/runtime_queries.h>
#include <jaxkern/emulator/cooperative_groups.h>
#include <jaxkern/complex.h>
// clang-format on

#include <jaxkern/extension/bindings.h>
#include <jaxkern/extension/launch.h>

#undef assert
#define assert(...) \
  ((__VA_ARGS__) ? void() : JAXKERN_THROW("RuntimeError", "assertion failed: " #__VA_ARGS__))
