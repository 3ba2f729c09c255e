// The primitives over an update matrix: cut into tasks, threaded and checked.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "rows.h"

namespace fedserve {

struct NonFiniteRow {
  size_t row;
};

// Other work on a window, given with its first column, while the window is in the cache.
using Rider = std::function<void(Window, size_t)>;
constexpr size_t kMostRowsWithRider = 32;

// Tasks and the order of every sum depend only on n and d, never on the thread count.
// A primitive throws NonFiniteRow for the first row it reads that holds NaN or infinity.
// A float output starts on a cache line and has room for d rounded up to a whole line.
struct Matrix {
  std::vector<Row> rows;
  size_t d;
  const Kernels* kernels;
  size_t threads;
  // Each two floats of a row or a result are one float64, and d counts floats. Such a matrix
  // serves only `weighted_sum` and the ranges of `order_statistics`.
  bool wide = false;

  std::uint32_t read() const;
  std::optional<size_t> first_non_finite(size_t row) const;
  void copy_rows(const std::vector<float*>& out) const;
  void weighted_sum(const double* weights, float* out) const;
  // A weighted mean for each of `out`, with n weights each, summed in float32 as differences from
  // `centre`. Says whether all came out finite, and throws for no row.
  bool means(const double* weights, Row centre, const std::vector<float*>& out) const;
  // Each row's product with `other`, or without one its squared norm.
  void row_products(std::optional<Row> other, Product product, double* out) const;
  // `out` is n × n. Each thread's rider, if asked for, sees every column once, just before the
  // pairs do; that needs n ≤ kMostRowsWithRider.
  void pair_products(Product product, double* out,
                     const std::function<Rider()>& make_rider = {}) const;
  // As in OrderJob. Pairwise `distances` too, unless null, in the same read of the matrix.
  void order_statistics(const std::vector<RankRange>& ranges, size_t keep, const double* weights,
                        const std::vector<float*>& out, double* distances) const;

  void require_finite(size_t row) const;
  // Fewer than `threads` when starting one would cost more than it saves.
  size_t threads_for(size_t values) const;
};

// Columns cut into at most `most` runs of whole tiles, each at least `least` wide.
struct Chunks {
  Chunks(size_t d, size_t least, size_t most);
  size_t begin(size_t chunk) const { return chunk * width; }
  size_t end(size_t chunk) const { return chunk + 1 < count ? (chunk + 1) * width : d; }

  size_t d, width, count;
};

}  // namespace fedserve
