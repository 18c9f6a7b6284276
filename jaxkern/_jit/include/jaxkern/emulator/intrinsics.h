// Bit casts, arithmetic on integers and their bits, and cache hints.
#pragma once

#define JAXKERN_BIT_CAST(name, To, From) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
JAXKERN_BIT_CAST(__float_as_int, int, float)
JAXKERN_BIT_CAST(__float_as_uint, unsigned, float)
JAXKERN_BIT_CAST(__int_as_float, float, int)
JAXKERN_BIT_CAST(__uint_as_float, float, unsigned)
JAXKERN_BIT_CAST(__double_as_longlong, long long, double)
JAXKERN_BIT_CAST(__longlong_as_double, double, long long)
#undef JAXKERN_BIT_CAST

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mulhi(int a, int b) { return (1ll * a * b) >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (1ull * a * b) >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

// clang-format off
inline unsigned long long __brevll(unsigned long long x) { return 1ull * __brev(x) << 32 | __brev(x >> 32); }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + (a < b ? 1u * b - a : 1u * a - b); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + (a < b ? b - a : a - b); }
inline int __hadd(int a, int b) { return (1ll * a + b) >> 1; }
inline int __rhadd(int a, int b) { return (1ll * a + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (1ll * a + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (1ll * a + b + 1) >> 1; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) << (by < 32 ? by : 32) >> 32; }
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> (by < 32 ? by : 32); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return __funnelshift_lc(low, high, by % 32); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return __funnelshift_rc(low, high, by % 32); }
inline int __dp4a(int a, int b, int sum) { for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i); return sum; }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) { for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255); return sum; }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(1ull * high << 32 | unsigned(low)); }
#define JAXKERN_EXTREMES(prefix, T) \
  inline T prefix##min(T a, T b) { return b < a ? b : a; } \
  inline T prefix##max(T a, T b) { return a < b ? b : a; }
JAXKERN_EXTREMES(u, unsigned) JAXKERN_EXTREMES(ll, long long) JAXKERN_EXTREMES(ull, unsigned long long)
#undef JAXKERN_EXTREMES
    // clang-format on

    inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selectors) {
  const unsigned long long bytes = 1ull * y << 32 | x;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

#define JAXKERN_CACHE_HINT(load, store) \
  template <class T>                    \
  T load(const T* from) {               \
    return *from;                       \
  }                                     \
  template <class T>                    \
  void store(T* to, decltype(T()) x) {  \
    *to = x;                            \
  }
JAXKERN_CACHE_HINT(__ldg, __stwb)
JAXKERN_CACHE_HINT(__ldcg, __stcg)
JAXKERN_CACHE_HINT(__ldcs, __stcs)
JAXKERN_CACHE_HINT(__ldca, __stwt)
#undef JAXKERN_CACHE_HINT
