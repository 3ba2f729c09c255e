// Products of every pair of rows, or of their differences.
#pragma once

#include "networks.h"

namespace fedserve {
namespace {

constexpr size_t kFewRows = 16;
constexpr size_t kLongestBurst = 4;  // steps of a Lookahead
constexpr size_t kBlockPairs = kPairBlock * kPairBlock;
constexpr size_t kPackedBlock = kPairBlock * kTile / kLanes;  // vectors in one block's tile

// Lane i of the result is the sum of the lanes of vectors[i].
template <size_t Count>
INLINE Floats lane_totals(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr size_t kUnit = Count <= 4 ? 1 : 4, kSpan = Count <= 4 ? 4 : kLanes;
    const Floats a = lane_totals<Count / 2>(vectors),
                 b = lane_totals<Count / 2>(vectors + Count / 2);
    return unzip<kUnit, kSpan, 0>(a, b) + unzip<kUnit, kSpan, 1>(a, b);
  }
}

// The median of a few rows, which no single outlier can move.
INLINE void find_centre(const float* const* rows, size_t begin, size_t vectors, Floats* centre) {
  for (size_t v = 0; v < vectors; ++v) {
    Ints keys[kCentreRows];
    UNROLL for (size_t i = 0; i < kCentreRows; ++i)
      keys[i] = flip_negative(load<Ints>(rows[i] + begin + v * kLanes));
    apply_network<Task::kSort>(keys);
    centre[v] = value(keys[kCentreRows / 2]);
  }
}

// Copies a block's tile into one aligned stream. A short block repeats a row.
template <bool Centred>
INLINE void pack(Window block, size_t begin, size_t vectors, Floats* packed, const Floats* centre,
                 double* norms) {
  const float* rows[kPairBlock];
  Floats squares[kLanes] = {};
  UNROLL for (size_t i = 0; i < kPairBlock; ++i)
    rows[i] = block.rows[smaller(i, block.n - 1)] + begin;
  for (size_t v = 0; v < vectors; ++v) {
    UNROLL for (size_t i = 0; i < kPairBlock; ++i) {
      Floats x = load(rows[i] + v * kLanes);
      if (Centred) x -= centre[v], squares[i] += x * x;
      packed[v * kPairBlock + i] = x;
    }
  }
  const Floats totals = lane_totals<kLanes>(squares);
  UNROLL for (size_t i = 0; i < kPairBlock; ++i)
    if (Centred) norms[i] += totals[i];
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
    auto to = [&](size_t i, size_t j) { return sums + j * (j + kPairBlock) / 2 + i * kPairBlock; };
    for (size_t i = 0; i < last; i += kPairBlock) {
      add_block<Kind, true, kPairBlock, kPairBlock>(block(i), block(i), vectors, to(i, i),
                                                    fetch(i, 2));
      for (size_t j = i + kPairBlock; j < last; j += kPairBlock)
        add_block<Kind, false, kPairBlock, kPairBlock>(block(i), block(j), vectors, to(i, j), idle);
      add_block<Kind, false, kPairBlock, Last>(block(i), block(last), vectors, to(i, last),
                                               fetch(i + 2, 2));
    }
    add_block<Kind, true, Last, Last>(block(last), block(last), vectors, to(last, last),
                                      fetch(last, Last));
  }
}

struct PackedBlock {
  const Floats* vectors;
  INLINE Floats operator()(size_t i, size_t v) const { return vectors[v * kPairBlock + i]; }
};

// Each block of columns of the result meets its rows straight after it is packed, while it is in
// the first-level cache. Past the split, no block is needed again, so all share one place.
template <Product Kind, bool Centred>
void add_pairs(Window window, const PairJob& job, Floats* packed) {
  const size_t n = window.n - Centred * kCentreRows, blocks = (n + kPairBlock - 1) / kPairBlock;
  const size_t left = job.split ? job.split / kPairBlock : blocks;
  const size_t block_pairs = job.split ? left * (blocks - left) : blocks * (blocks + 1) / 2;
  // The rows up to the split are fetched a tile ahead, and those past it a block ahead.
  const size_t early = job.split ? smaller(n, job.split + kPairBlock) : n;
  constexpr size_t kStepsInRow = kTile / (Lookahead::kLines * kLine);
  const size_t steps = early * kStepsInRow / block_pairs + 1;
  const size_t block_steps = kPairBlock * kStepsInRow / left + 1;
  Floats centre[kTile / kLanes];
  for (size_t begin = 0; begin < window.columns; begin += kTile) {
    const size_t vectors = smaller(kTile, window.columns - begin) / kLanes;
    if (Centred) find_centre(window.rows + n, begin, vectors, centre);
    Lookahead ahead({window.rows, early, 0}, begin + kTile, kTile);
    double* to = job.sums;
    for (size_t j = 0; j < blocks; ++j) {
      const size_t first = j * kPairBlock;
      Floats* place = packed + smaller(j, left) * kPackedBlock;
      pack<Centred>({window.rows + first, n - first, 0}, begin, vectors, place, centre,
                    Centred ? job.norms + first : nullptr);
      if (job.split && j < left) continue;
      const size_t next = smaller(n, first + kPairBlock);
      Lookahead next_block({window.rows + next, job.split ? smaller(n - next, kPairBlock) : 0, 0},
                           begin, kTile);
      // A long burst of fetches would stall, so it is spread over the inner loop, at a small cost.
      auto meet = [&](auto diagonal, const Floats* other) __attribute__((always_inline)) {
        const PackedBlock a{other}, b{place};
        if (steps > kLongestBurst) {
          add_block<Kind, diagonal, kPairBlock, kPairBlock>(
              a, b, vectors, to, [&](size_t v) { ahead.step(v % 2 == 0 && v < 2 * steps); });
        } else {
          ahead.step(steps);
          add_block<Kind, diagonal, kPairBlock, kPairBlock>(a, b, vectors, to, [](size_t) {});
        }
        to += kBlockPairs;
      };
      for (size_t i = 0; i < smaller(j, left); ++i) {
        next_block.step(block_steps);
        meet(std::false_type{}, packed + i * kPackedBlock);
      }
      if (!job.split) meet(std::true_type{}, place);
    }
  }
}

template <Product Kind>
void add_plain_pairs(Window window, const PairJob& job, Floats* packed) {
  static constexpr decltype(&add_few_pairs<Kind, 1>) kFew[] = {
      add_few_pairs<Kind, 1>, add_few_pairs<Kind, 2>, add_few_pairs<Kind, 3>,
      add_few_pairs<Kind, 4>};
  if (job.split || window.n > kFewRows) return add_pairs<Kind, false>(window, job, packed);
  kFew[(window.n - 1) % kPairBlock](window, job.sums);
}

void pair_products(Window window, const PairJob& job, float* scratch) {
  auto* add = job.norms                      ? add_pairs<Product::kDot, true>
              : job.product == Product::kDot ? add_plain_pairs<Product::kDot>
                                             : add_plain_pairs<Product::kDifference>;
  add(window, job, reinterpret_cast<Floats*>(scratch));
}

}  // namespace
}  // namespace fedserve
