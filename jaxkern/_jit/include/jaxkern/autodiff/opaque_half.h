// The 16-bit functions whose code has another derivative than the function: a range reduction or
// a table of corrections. Here they go through the opaque functions of floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// clang-format off
#define JAXKERN_FOR(T, single, packed, function) \
  inline T single(T x) { return function(float(x)); } \
  inline T##2 packed(T##2 pair) { return {single(pair.x), single(pair.y)}; }
#define JAXKERN_WIDENED(name) \
  JAXKERN_FOR(__half, jaxkern_h##name, jaxkern_h2##name, name##f) \
  JAXKERN_FOR(__nv_bfloat16, jaxkern_h##name, jaxkern_h2##name, name##f)
// clang-format on
JAXKERN_WIDENED(sin)
JAXKERN_WIDENED(cos)
JAXKERN_WIDENED(exp)
JAXKERN_WIDENED(exp2)
JAXKERN_WIDENED(exp10)
JAXKERN_WIDENED(log)
JAXKERN_WIDENED(log2)
JAXKERN_WIDENED(log10)
JAXKERN_WIDENED(tanh)
#undef JAXKERN_WIDENED
#undef JAXKERN_FOR

#define hsin jaxkern_hsin
#define hcos jaxkern_hcos
#define hexp jaxkern_hexp
#define hexp2 jaxkern_hexp2
#define hexp10 jaxkern_hexp10
#define hlog jaxkern_hlog
#define hlog2 jaxkern_hlog2
#define hlog10 jaxkern_hlog10
#define htanh jaxkern_htanh
#define h2sin jaxkern_h2sin
#define h2cos jaxkern_h2cos
#define h2exp jaxkern_h2exp
#define h2exp2 jaxkern_h2exp2
#define h2exp10 jaxkern_h2exp10
#define h2log jaxkern_h2log
#define h2log2 jaxkern_h2log2
#define h2log10 jaxkern_h2log10
#define h2tanh jaxkern_h2tanh
