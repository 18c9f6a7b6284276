// A deterministic decoupled look-back: blocks of one launch pass state on in a fixed order.
//
// The tiles of a sequence are the leaves of a tree with 8 children a node. The last tile under a
// node publishes that node's map. What precedes a tile is then up to 7 nodes on each level, which
// one warp a level gathers. So no chain of waits is longer than the tree is deep. Waiting is safe
// because blocks start in order, and a tile waits only for earlier ones.
#pragma once

#include "cuda/pack.cuh"

namespace jaxkern::scan {

// h -> scale * h + shift. A scale of NaN marks a reset, h -> shift, since products keep that mark
// at no cost. A scale that underflows to 0 is no reset, and lets a NaN in h through.
template <class A>
struct alignas(2 * sizeof(A)) Affine {
  A scale, shift;

  __device__ static Affine identity() { return {A(1), A(0)}; }
  __device__ static Affine of_step(A decay, A source) {
    if (!(decay == decay)) return {A(0), decay};
    return {decay == A(0) ? A(NAN) : decay, source};
  }
  __device__ bool resets() const { return !(scale == scale); }
  __device__ A operator()(A h) const { return resets() ? shift : scale * h + shift; }
  __device__ Affine then(Affine next) const { return {next.scale * scale, next(shift)}; }
};

constexpr int kTreeBits = 3, kTreeChildren = 1 << kTreeBits;

// The nodes on the levels under `level`. Only full nodes are ever read.
JAXKERN_INLINE int64_t nodes_below(int level, int64_t tiles) {
  int64_t count = 0;
  for (; level > 0 && tiles > 0; --level, tiles >>= kTreeBits) count += tiles;
  return count;
}

// One sequence's tree. Its memory starts with every bit set, which marks a word as not yet
// written: a word is its own flag, so no fence is needed.
template <class A>
class ScanTree {
  using Word = unsigned long long;
  static constexpr int kWords = sizeof(Affine<A>) / sizeof(Word);
  static constexpr Word kUnwritten = ~Word{0};

 public:
  // Node i is at nodes[i * stride].
  __device__ ScanTree(Affine<A>* nodes, int64_t stride, int tiles, int tile)
      : nodes_(nodes), stride_(stride), tiles_(tiles), tile_(tile) {}

  // The map of the tile's earlier siblings on `level`. The caller for each level also publishes the
  // node above, if this tile ends it, and the one for level 0 the tile's `local` map.
  __device__ Affine<A> exchange(int level, Affine<A> local) const {
    if (level == 0) publish(0, local);
    const Affine<A> prefix = gather(level);
    if ((tile_ + 1) % (kTreeChildren << (kTreeBits * level)) == 0) {
      Affine<A> parent = prefix;
#pragma unroll 1
      for (int lower = level - 1; lower >= 0; --lower) parent = parent.then(gather(lower));
      publish(level + 1, parent.then(local));
    }
    return prefix;
  }

 private:
  __device__ volatile Word* words(int64_t node) const {
    return reinterpret_cast<volatile Word*>(nodes_ + node * stride_);
  }

  __device__ void publish(int level, Affine<A> map) const {
    volatile Word* to = words(nodes_below(level, tiles_) + (tile_ >> (kTreeBits * level)));
    // A NaN with every bit set stays a NaN without the last.
    for (const Word word : bit_cast<Values<Word, kWords>>(map).at) {
      *to++ = word - (word == kUnwritten);
    }
  }

  __device__ Affine<A> gather(int level) const {
    const int position = tile_ >> (kTreeBits * level), count = position % kTreeChildren;
    const int64_t first = nodes_below(level, tiles_) + position - count;
    Values<Word, kWords> found[kTreeChildren - 1];
    for (bool is_complete = false; !is_complete;) {
      is_complete = true;
#pragma unroll
      for (int i = 0; i < kTreeChildren - 1; ++i) {
#pragma unroll
        for (int w = 0; w < kWords; ++w) found[i][w] = i < count ? words(first + i)[w] : 0;
      }
#pragma unroll
      for (const auto& node : found) {
        for (const Word word : node.at) is_complete &= word != kUnwritten;
      }
    }
    Affine<A> map = Affine<A>::identity();
#pragma unroll
    for (int i = 0; i < kTreeChildren - 1; ++i) {
      if (i < count) map = map.then(bit_cast<Affine<A>>(found[i]));
    }
    return map;
  }

  Affine<A>* nodes_;
  int64_t stride_;
  int tiles_, tile_;
};

}  // namespace jaxkern::scan
