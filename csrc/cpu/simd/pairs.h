// Products of every pair of rows. Distances come from direct differences, which cannot cancel.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

constexpr size_t kFewRows = 16;
constexpr size_t kBlockPairs = kPairBlock * kPairBlock;
constexpr size_t kPackedBlock = kPairBlock * kTile / kLanes;  // vectors in one block's tile

// Sums of adjacent lanes: a's in the lower half and b's in the upper.
template <size_t... Lane>
INLINE Floats fold(Floats a, Floats b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, 2 * Lane...) +
         __builtin_shufflevector(a, b, 2 * Lane + 1 ...);
#else
  return __builtin_shuffle(a, b, Ints{2 * Lane...}) +
         __builtin_shuffle(a, b, Ints{2 * Lane + 1 ...});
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
    for (size_t v = 0; v < vectors; ++v) {
      UNROLL for (size_t i = 0; i < kPairBlock; ++i)
        packed[v * kPairBlock + i] = load(rows[i] + v * kLanes);
    }
  }
}

// Adds the products of a's `Rows` rows with b's `Columns` rows. a(i, v) is vector v of row i, and
// tick(v) is a chance to prefetch.
template <Product Kind, bool Diagonal, size_t Rows, size_t Columns, class Block, class Tick>
INLINE void add_block(Block a, Block b, size_t vectors, double* sums, Tick&& tick) {
  constexpr size_t kAtOnce = kRegisters / 8;  // rows of a, so that half the registers hold sums
  UNROLL for (size_t first = 0; first < Rows; first += kAtOnce) {
    Floats lanes[kAtOnce * kPairBlock] = {};
    for (size_t v = 0; v < vectors; ++v) {
      if (!first) tick(v);
      Floats ys[Columns];
      UNROLL for (size_t j = 0; j < Columns; ++j)
        ys[j] = b(j, v);
      UNROLL for (size_t i = first; i < first + kAtOnce; ++i) {
        if (i >= Rows) continue;
        const Floats x = Diagonal ? ys[i] : a(i, v);
        UNROLL for (size_t j = 0; j < Columns; ++j) {
          if (Diagonal && j < i + (Kind == Product::kDifference)) continue;
          const Floats y = ys[j];
          lanes[(i - first) * kPairBlock + j] += Kind == Product::kDot ? x * y : (x - y) * (x - y);
        }
      }
    }
    UNROLL for (size_t pair = 0; pair < kAtOnce * kPairBlock; pair += kLanes) {
      double* to = sums + first * kPairBlock + pair;
      const Wide sum = widen(lane_totals<kLanes>(lanes + pair));
      store(to, load<Doubles>(to) + sum.low);
      store(to + kLanes / 2, load<Doubles>(to + kLanes / 2) + sum.high);
    }
  }
}

// A few rows are used where they lie, since each is read too seldom to repay a copy.
struct BlockInPlace {
  const float* const* rows;
  size_t begin;
  INLINE Floats operator()(size_t i, size_t v) const {
    return load_once(rows[i] + begin + v * kLanes);
  }
};

// `Last` is the size of the last block of rows.
template <Product Kind, size_t Last>
void add_few_pairs(Window window, double* sums) {
  const size_t last = window.n - Last;
  for (size_t begin = 0; begin < window.columns; begin += kTile) {
    const size_t vectors = smaller(kTile, window.columns - begin) / kLanes;
    auto block = [&](size_t first) { return BlockInPlace{window.rows + first, begin}; };
    auto fetch = [&](size_t first, size_t count) {
      return [=](size_t v) {
        UNROLL for (size_t i = 0; i < count; ++i)
          prefetch(window.rows[first + i], begin + kTile + v * kLanes);
      };
    };
    auto idle = [](size_t) {};
    double* to = sums;
    for (size_t i = 0; i < last; i += kPairBlock, to += kBlockPairs) {
      add_block<Kind, true, kPairBlock, kPairBlock>(block(i), block(i), vectors, to, fetch(i, 2));
      to += kBlockPairs;
      for (size_t j = i + kPairBlock; j < last; j += kPairBlock, to += kBlockPairs)
        add_block<Kind, false, kPairBlock, kPairBlock>(block(i), block(j), vectors, to, idle);
      add_block<Kind, false, kPairBlock, Last>(block(i), block(last), vectors, to, fetch(i + 2, 2));
    }
    add_block<Kind, true, Last, Last>(block(last), block(last), vectors, to, fetch(last, Last));
  }
}

struct PackedBlock {
  const Floats* vectors;
  INLINE Floats operator()(size_t i, size_t v) const { return vectors[v * kPairBlock + i]; }
};

template <Product Kind>
void add_pairs(Window window, size_t split, double* sums, Floats* packed) {
  static constexpr decltype(&add_few_pairs<Kind, 1>) kFew[] = {
      add_few_pairs<Kind, 1>, add_few_pairs<Kind, 2>, add_few_pairs<Kind, 3>,
      add_few_pairs<Kind, 4>};
  if (!split && window.n <= kFewRows) return kFew[(window.n - 1) % kPairBlock](window, sums);

  const size_t blocks = (window.n + kPairBlock - 1) / kPairBlock;
  const size_t left = split ? split / kPairBlock : blocks;
  const size_t block_pairs = split ? left * (blocks - left) : blocks * (blocks + 1) / 2;
  const size_t ticks = block_pairs * (kTile / kLanes);
  const size_t steps = window.n * kTile / (Lookahead::kLines * kLine);
  const size_t period = ticks > steps ? ticks / steps : 1;

  for (size_t begin = 0; begin < window.columns; begin += kTile) {
    const size_t vectors = smaller(kTile, window.columns - begin) / kLanes;
    pack(window, begin, vectors, packed);
    // The next tile's fetches are spread evenly over this one's inner loops.
    auto tick = [=, ahead = Lookahead(window, begin + kTile, kTile),
                 wait = size_t{1}](size_t) mutable {
      if (!--wait) wait = period, ahead.step();
    };
    double* to = sums;
    for (size_t i = 0; i < left; ++i) {
      const PackedBlock a{packed + i * kPackedBlock};
      if (!split) {
        add_block<Kind, true, kPairBlock, kPairBlock>(a, a, vectors, to, tick);
        to += kBlockPairs;
      }
      for (size_t j = split ? left : i + 1; j < blocks; ++j, to += kBlockPairs)
        add_block<Kind, false, kPairBlock, kPairBlock>(a, {packed + j * kPackedBlock}, vectors, to,
                                                       tick);
    }
  }
}

void pair_products(Window window, size_t split, Product product, double* sums, float* scratch) {
  auto* add = product == Product::kDot ? add_pairs<Product::kDot> : add_pairs<Product::kDifference>;
  add(window, split, sums, reinterpret_cast<Floats*>(scratch));
}

}  // namespace
}  // namespace fedserve
