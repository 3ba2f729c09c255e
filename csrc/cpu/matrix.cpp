#include "matrix.h"

#include <cmath>
#include <stdexcept>

#include "parallel.h"
#include "sort_plan.h"

namespace fedserve {
namespace {

constexpr size_t kValuesPerThread = 1 << 19;
constexpr size_t kMostChunks = 64;

Chunks chunks_of(size_t n, size_t d) { return Chunks(d, kValuesPerThread / n, kMostChunks); }

// Calls visit(window, its first column, its chunk) over all columns; make_visit runs per thread.
template <class MakeVisit>
void sweep(const Matrix& matrix, const std::vector<Row>& rows, Chunks chunks,
           MakeVisit make_visit) {
  const size_t threads = matrix.threads_for(rows.size() * matrix.d);
  run_tasks(chunks.count, threads, [&] {
    return [&, reader = WindowReader(rows, threads), visit = make_visit()](size_t chunk) mutable {
      reader.for_each(chunks.begin(chunk), chunks.end(chunk),
                      [&](Window window, size_t column) { visit(window, column, chunk); });
    };
  });
}

}  // namespace

Chunks::Chunks(size_t d, size_t least, size_t most)
    : d(d),
      width(round_up(std::max({least, ceil_div(d, most), size_t{1}}), kTile)),
      count(std::max<size_t>(ceil_div(d, width), 1)) {}

size_t Matrix::threads_for(size_t values) const {
  return std::clamp<size_t>(values / kValuesPerThread, 1, threads);
}

std::uint32_t Matrix::read() const {
  std::atomic<std::uint32_t> bits{0};
  sweep(*this, rows, Chunks(d, 1, threads),
        [&] { return [&](Window window, size_t, size_t) { bits |= kernels->read(window); }; });
  return bits;
}

std::optional<size_t> Matrix::first_non_finite(size_t row) const {
  std::optional<size_t> found;
  WindowReader({rows[row]}, 1).for_each(0, d, [&](Window window, size_t column) {
    if (found || kernels->all_finite(window)) return;
    const float* values = window.rows[0];
    auto finite = [](float value) { return std::isfinite(value); };
    found = column + (std::find_if_not(values, values + window.columns, finite) - values);
  });
  return found;
}

void Matrix::require_finite(size_t row) const {
  if (first_non_finite(row)) throw NonFiniteRow{row};
}

void Matrix::weighted_sum(const double* weights, float* out) const {
  std::vector<Row> used;
  std::vector<double> used_weights;
  for (size_t i = 0; i < rows.size(); ++i)
    if (weights[i] != 0) used.push_back(rows[i]), used_weights.push_back(weights[i]);
  if (used.empty()) return void(std::fill_n(out, d, 0.0f));

  std::atomic<bool> finite{true};
  sweep(*this, used, chunks_of(used.size(), d), [&] {
    return [&](Window window, size_t column, size_t) {
      if (!kernels->weighted_sum(window, used_weights.data(), out + column)) finite = false;
    };
  });
  for (size_t i = 0; !finite && i < rows.size(); ++i)
    if (weights[i] != 0) require_finite(i);
}

void Matrix::row_products(std::optional<Row> other, Product product, double* out) const {
  const size_t n = rows.size();
  std::vector<Row> all = rows;
  if (other) all.push_back(*other);
  const Chunks chunks = chunks_of(n, d);
  const size_t stride = n + kLine;  // keeps threads off each other's cache lines
  std::vector<double> sums(chunks.count * stride);
  sweep(*this, all, chunks, [&] {
    return [&](Window window, size_t, size_t chunk) {
      kernels->row_products({window.rows, n, window.columns}, other ? window.rows[n] : nullptr,
                            product, &sums[chunk * stride]);
    };
  });
  for (size_t i = 0; i < n; ++i) {
    out[i] = 0;
    for (size_t chunk = 0; chunk < chunks.count; ++chunk) out[i] += sums[chunk * stride + i];
    if (!std::isfinite(out[i])) require_finite(i);
  }
}

void Matrix::order_statistics(const std::vector<RankRange>& ranges, size_t keep,
                              const double* weights, const std::vector<float*>& out,
                              double* distances) const {
  const size_t n = rows.size();
  for (RankRange range : ranges)
    if (range.start >= range.stop || range.stop > n)
      throw std::invalid_argument("a range of ranks is empty or reaches past the last row");
  if (keep > n) throw std::invalid_argument("cannot keep more values than there are rows");

  const auto steps = plan_sort(n, keep ? std::vector<RankRange>{{0, n}} : ranges);
  std::atomic<bool> finite{true};
  auto make_sorter = [&]() -> Rider {
    auto scratch = std::make_shared<Scratch>(n * kLine);
    return [&, scratch, to = out](Window window, size_t column) mutable {
      for (size_t i = 0; i < out.size(); ++i) to[i] = out[i] + column;
      const OrderJob job{steps.data(), steps.size(), ranges.data(), ranges.size(),
                         keep,         weights,      to.data()};
      if (!kernels->order_statistics(window, job, scratch->data())) finite = false;
    };
  };
  // With more rows, arithmetic outweighs the second read.
  if (distances && n <= kMostRowsWithRider)
    return pair_products(Product::kDifference, distances, make_sorter);

  sweep(*this, rows, chunks_of(n, d), [&] {
    return [sort = make_sorter()](Window window, size_t column, size_t) { sort(window, column); };
  });
  for (size_t i = 0; !finite && i < n; ++i) require_finite(i);
  if (distances) pair_products(Product::kDifference, distances);
}

}  // namespace fedserve
