// float4 and its kin.
#pragma once

// An extension's structs must be laid out as on a GPU. Other kernels are spared the alignment.
#ifdef JAXKERN_EXTENSION
#define JAXKERN_ALIGNED(bytes) alignas(bytes < 16 ? bytes : 16)
#else
#define JAXKERN_ALIGNED(bytes)
#endif

// clang-format off
#define JAXKERN_VECTORS(name, T) \
  struct name##1 { T x; }; \
  struct JAXKERN_ALIGNED(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; }; \
  struct JAXKERN_ALIGNED(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; } \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; } \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
// clang-format on
JAXKERN_VECTORS(char, signed char)
JAXKERN_VECTORS(uchar, unsigned char)
JAXKERN_VECTORS(short, short)
JAXKERN_VECTORS(ushort, unsigned short)
JAXKERN_VECTORS(int, int)
JAXKERN_VECTORS(uint, unsigned)
JAXKERN_VECTORS(long, long)
JAXKERN_VECTORS(ulong, unsigned long)
JAXKERN_VECTORS(longlong, long long)
JAXKERN_VECTORS(ulonglong, unsigned long long)
JAXKERN_VECTORS(float, float)
JAXKERN_VECTORS(double, double)
#undef JAXKERN_VECTORS
#undef JAXKERN_ALIGNED

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : dim3(other.x, other.y, other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
