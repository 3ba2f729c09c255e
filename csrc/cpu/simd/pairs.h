// Products of every pair of rows. Distances come from direct differences, which cannot cancel.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

constexpr size_t kBlockPairs = kPairBlock * kPairBlock;
constexpr size_t kPackedBlock = kPairBlock * kTile / kLanes;  // vectors in one block's tile

// Sums of adjacent lanes: a's in the lower half and b's in the upper.
template <size_t... Lane>
INLINE Floats fold(Floats a, Floats b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, 2 * Lane...) + __builtin_shufflevector(a, b, 2 * Lane + 1 ...);
#else
  return __builtin_shuffle(a, b, Ints{2 * Lane...}) + __builtin_shuffle(a, b, Ints{2 * Lane + 1 ...});
#endif
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <size_t Count>
INLINE Floats lane_totals(const Floats* vectors) {
  if constexpr (Count == 1)
    return vectors[0];
  else
    return fold(lane_totals<Count / 2>(vectors), lane_totals<Count / 2>(vectors + Count / 2),
                std::make_index_sequence<kLanes>{});
}

// Copies a tile so that each block of rows is one aligned stream. A short block repeats a row.
INLINE void pack(Window window, size_t begin, size_t vectors, Floats* packed) {
  for (size_t first = 0; first < window.n; first += kPairBlock, packed += kPackedBlock) {
    const float* rows[kPairBlock];
    UNROLL for (size_t i = 0; i < kPairBlock; ++i)
      rows[i] = window.rows[smaller(first + i, window.n - 1)] + begin;
    for (size_t v = 0; v < vectors; ++v)
      UNROLL for (size_t i = 0; i < kPairBlock; ++i)
        packed[v * kPairBlock + i] = load(rows[i] + v * kLanes);
  }
}

// Spreads a Lookahead's steps evenly over the inner loops of a tile.
struct Pace {
  Lookahead ahead;
  size_t period, wait;
  INLINE void tick() {
    if (--wait) return;
    wait = period;
    ahead.step();
  }
};

template <Product Kind, bool Diagonal>
INLINE void add_block(const Floats* a, const Floats* b, size_t vectors, double* sums, Pace& pace) {
  constexpr size_t kRows = kRegisters / 8;  // of a, at once: half the registers hold sums
  UNROLL for (size_t first = 0; first < kPairBlock; first += kRows) {
    Floats lanes[kRows * kPairBlock] = {};
    for (size_t v = 0; v < vectors * kPairBlock; v += kPairBlock) {
      pace.tick();
      UNROLL for (size_t i = 0; i < kRows; ++i)
        UNROLL for (size_t j = 0; j < kPairBlock; ++j) {
          if (Diagonal && j < first + i + (Kind == Product::kDifference)) continue;
          const Floats x = a[v + first + i], y = b[v + j];
          lanes[i * kPairBlock + j] += Kind == Product::kDot ? x * y : (x - y) * (x - y);
        }
    }
    UNROLL for (size_t pair = 0; pair < kRows * kPairBlock; pair += kLanes) {
      double* to = sums + first * kPairBlock + pair;
      const Wide sum = widen(lane_totals<kLanes>(lanes + pair));
      store(to, load<Doubles>(to) + sum.low);
      store(to + kLanes / 2, load<Doubles>(to + kLanes / 2) + sum.high);
    }
  }
}

template <Product Kind>
void add_pairs(Window window, size_t split, double* sums, Floats* packed) {
  const size_t blocks = (window.n + kPairBlock - 1) / kPairBlock;
  const size_t left = split ? split / kPairBlock : blocks;
  const size_t block_pairs = split ? left * (blocks - left) : blocks * (blocks + 1) / 2;
  const size_t ticks = block_pairs * (kTile / kLanes) * (32 / kRegisters);
  const size_t steps = window.n * kTile / (Lookahead::kLines * kLine);
  const size_t period = ticks > steps ? ticks / steps : 1;

  for (size_t begin = 0; begin < window.columns; begin += kTile) {
    const size_t vectors = smaller(kTile, window.columns - begin) / kLanes;
    pack(window, begin, vectors, packed);
    Pace pace{Lookahead(window, begin + kTile, kTile), period, 1};
    double* to = sums;
    for (size_t i = 0; i < left; ++i) {
      const Floats* a = packed + i * kPackedBlock;
      if (!split) add_block<Kind, true>(a, a, vectors, to, pace), to += kBlockPairs;
      for (size_t j = split ? left : i + 1; j < blocks; ++j, to += kBlockPairs)
        add_block<Kind, false>(a, packed + j * kPackedBlock, vectors, to, pace);
    }
  }
}

void pair_products(Window window, size_t split, Product product, double* sums, float* scratch) {
  auto* add = product == Product::kDot ? add_pairs<Product::kDot> : add_pairs<Product::kDifference>;
  add(window, split, sums, reinterpret_cast<Floats*>(scratch));
}

}  // namespace
}  // namespace fedserve
