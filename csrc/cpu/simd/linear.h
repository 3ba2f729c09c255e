// Kernels that do little work per value. Memory is their limit, so they can afford float64.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

// Calls visit(first row, count as a type) on groups of rows: several streams at once keep more
// memory requests in flight than one does.
template <size_t Rows, class Visit>
INLINE void in_groups(size_t first, size_t n, Visit visit) {
  for (; first + Rows <= n; first += Rows) visit(first, std::integral_constant<size_t, Rows>{});
  if constexpr (Rows > 1) in_groups<Rows / 2>(first, n, visit);
}

std::uint32_t read(Window window) {
  Ints bits{};
  in_groups<4>(0, window.n, [&](size_t first, auto size) {
    constexpr size_t count = size;
    Ints group{};
    for (size_t column = 0; column < window.columns; column += kLanes) {
      UNROLL for (size_t i = 0; i < count; ++i)
        group |= load<Ints>(window.rows[first + i] + column);
    }
    bits |= group;
  });
  return any_bits(bits);
}

bool all_finite(Window window) {
  FiniteCheck check;
  for (size_t i = 0; i < window.n; ++i)
    for (size_t column = 0; column < window.columns; column += kLanes)
      check.add(load(window.rows[i] + column));
  return check.passed();
}

// One vector of a block's weighted sum, added in a few short chains instead of one long one.
template <size_t Count, bool Fetch>
INLINE Wide weigh(const float* const* rows, const double* weights, size_t column) {
  constexpr size_t kChains = Count < 6 ? 1 : Count < 16 ? 2 : kRegisters / 8;
  rows = opaque(rows), weights = opaque(weights);
  Wide sums[kChains] = {};
  UNROLL for (size_t i = 0; i < Count; ++i) {
    if (Fetch) prefetch(rows[i], column + columns_ahead(Count));
    sums[i % kChains] = sums[i % kChains] + load_wide(rows[i] + column) * weights[i];
  }
  UNROLL for (size_t i = 1; i < kChains; ++i)
    sums[0] = sums[0] + sums[i];
  return sums[0];
}

// Adds a block of rows to the `earlier` sums, if any. Without `sums`, it emits the result.
template <size_t Count>
bool weigh_block(Window block, const double* weights, size_t begin, const Wide* earlier, Wide* sums,
                 float* out) {
  FiniteCheck check;
  for (size_t column = begin, v = 0; column < block.columns; column += kLanes, ++v) {
    Wide sum = weigh<Count, true>(block.rows, weights, column);
    if (earlier) sum = earlier[v] + sum;
    if (sums) {
      sums[v] = sum;
    } else {
      const Floats result = narrow(sum);
      check.add(result);
      emit(out + column, result);
    }
  }
  return check.passed();
}

template <size_t... I>
bool weigh_blocks(Window window, const double* weights, float* out, std::index_sequence<I...>) {
  static constexpr decltype(&weigh_block<1>) kWeigh[] = {weigh_block<I + 1>...};
  constexpr size_t kWidth = 4096;
  Wide sums[kWidth / kLanes];
  bool finite = true;
  for (size_t begin = 0; begin < window.columns; begin += kWidth)
    for (size_t first = 0; first < window.n; first += kRowBlock) {
      const Window block{window.rows + first, smaller(kRowBlock, window.n - first),
                         smaller(begin + kWidth, window.columns)};
      const bool last = first + block.n == window.n;
      finite &= kWeigh[block.n - 1](block, weights + first, begin, first ? sums : nullptr,
                                    last ? nullptr : sums, out);
    }
  finish_emitting();
  return finite;
}

bool weighted_sum(Window window, const double* weights, float* out) {
  return weigh_blocks(window, weights, out, std::make_index_sequence<kRowBlock>{});
}

bool wide_weighted_sum(Window window, const double* weights, float* out) {
  constexpr size_t kWidth = 4096;
  FiniteCheck check;
  for (size_t begin = 0; begin < window.columns; begin += kWidth) {
    const size_t vectors = smaller(kWidth, window.columns - begin) / kLanes;
    Doubles sums[kWidth / kLanes] = {};
    in_groups<8>(0, window.n, [&](size_t first, auto size) {
      constexpr size_t count = size;
      for (size_t v = 0, column = begin; v < vectors; ++v, column += kLanes) {
        UNROLL for (size_t i = 0; i < count; ++i) {
          prefetch(window.rows[first + i], column + columns_ahead(count));
          sums[v] += load<Doubles>(window.rows[first + i] + column) * weights[first + i];
        }
      }
    });
    for (size_t v = 0; v < vectors; ++v)
      check.add(sums[v]), emit(out + begin + v * kLanes, sums[v]);
  }
  finish_emitting();
  return check.passed();
}

template <class Term>
INLINE void add_row_terms(Window window, const float* other, double* sums, Term term) {
  in_groups<kRegisters / 4>(0, window.n, [&](size_t first, auto size) {
    constexpr size_t count = size;
    for (size_t begin = 0; begin < window.columns; begin += kTile) {
      const size_t end = smaller(begin + kTile, window.columns);
      Wide lanes[count] = {};
      for (size_t column = begin; column < end; column += kLanes) {
        const Wide shared = load_wide(other + column);
        UNROLL for (size_t i = 0; i < count; ++i) {
          prefetch(window.rows[first + i], column + columns_ahead(count));
          lanes[i] = lanes[i] + term(load_wide(window.rows[first + i] + column), shared);
        }
      }
      UNROLL for (size_t i = 0; i < count; ++i)
        sums[first + i] += total(lanes[i]);
    }
  });
}

void row_products(Window window, const float* other, Product product, double* sums) {
  if (!other)
    add_row_terms(window, window.rows[0], sums, [](Wide a, Wide) { return a * a; });
  else if (product == Product::kDot)
    add_row_terms(window, other, sums, [](Wide a, Wide b) { return a * b; });
  else
    add_row_terms(window, other, sums, [](Wide a, Wide b) { return (a - b) * (a - b); });
}

}  // namespace
}  // namespace fedserve
