// Kernels that do little work per value. Memory is their limit, so they can afford float64.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

constexpr size_t kStreamAhead = 256;  // columns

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
    for (size_t column = 0; column < window.columns; column += kLanes)
      UNROLL for (size_t i = 0; i < count; ++i) group |= load<Ints>(window.rows[first + i] + column);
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

bool weighted_sum(Window window, const double* weights, float* out) {
  constexpr size_t kWidth = 2048;
  Wide sums[kWidth / kLanes];
  FiniteCheck check;
  for (size_t begin = 0; begin < window.columns; begin += kWidth) {
    const size_t vectors = smaller(kWidth, window.columns - begin) / kLanes;
    in_groups<8>(0, window.n, [&](size_t first, auto size) {
      constexpr size_t count = size;
      const float* rows[count];
      double weight[count];
      UNROLL for (size_t i = 0; i < count; ++i)
        rows[i] = window.rows[first + i] + begin, weight[i] = weights[first + i];
      const bool last = first + count == window.n;
      for (size_t v = 0; v < vectors; ++v) {
        Wide sum = first ? sums[v] : Wide{};
        UNROLL for (size_t i = 0; i < count; ++i)
          sum = sum + load_wide(rows[i] + v * kLanes) * weight[i];
        if (last) {
          check.add(sum);
          store_narrow(out + begin + v * kLanes, sum);
        } else {
          sums[v] = sum;
        }
      }
    });
  }
  return check.passed();
}

template <class Term>
INLINE void add_row_terms(Window window, const float* other, double* sums, Term term) {
  in_groups<4>(0, window.n, [&](size_t first, auto size) {
      constexpr size_t count = size;
    for (size_t begin = 0; begin < window.columns; begin += kTile) {
      const size_t end = smaller(begin + kTile, window.columns);
      Wide lanes[count] = {};
      for (size_t column = begin; column < end; column += kLanes) {
        const Wide shared = load_wide(other + column);
        UNROLL for (size_t i = 0; i < count; ++i)
          lanes[i] = lanes[i] + term(load_wide(window.rows[first + i] + column), shared);
      }
      UNROLL for (size_t i = 0; i < count; ++i) sums[first + i] += total(lanes[i]);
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
