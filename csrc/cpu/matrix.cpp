#include "matrix.h"

#include <cmath>
#include <numeric>
#include <random>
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
void sweep(const Matrix& matrix, const std::vector<Row>& rows, Chunks chunks, MakeVisit make_visit,
           bool halves = false) {
  const size_t threads = matrix.threads_for(rows.size() * matrix.d);
  run_tasks(chunks.count, threads, [&] {
    return [&, reader = WindowReader(matrix.kernels, rows, threads, SIZE_MAX, halves),
            visit = make_visit()](size_t chunk) mutable {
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
  Row values_of = rows[row];
  if (wide) values_of.format = Format::kFloat64;
  WindowReader(kernels, {values_of}, 1)
      .for_each(0, wide ? d / 2 : d, [&](Window window, size_t column) {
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

void Matrix::copy_rows(const std::vector<float*>& out) const {
  sweep(*this, rows, chunks_of(rows.size(), d), [&] {
    return [&](Window window, size_t column, size_t) {
      for (size_t i = 0; i < window.n; ++i)
        std::copy_n(window.rows[i], window.columns, out[i] + column);
    };
  });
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
      const auto sum = wide ? kernels->wide_weighted_sum : kernels->weighted_sum;
      if (!sum(window, used_weights.data(), out + column)) finite = false;
    };
  });
  for (size_t i = 0; !finite && i < rows.size(); ++i)
    if (weights[i] != 0) require_finite(i);
}

bool Matrix::means(const double* weights, Row centre, const std::vector<float*>& out) const {
  const size_t n = rows.size(), count = out.size();
  std::vector<float> packed(round_up(count, kMeansAtOnce) * n);
  for (size_t k = 0; k < count; ++k)
    for (size_t i = 0; i < n; ++i)
      packed[(k / kMeansAtOnce * n + i) * kMeansAtOnce + k % kMeansAtOnce] = weights[k * n + i];
  std::vector<Row> all = rows;
  all.push_back(centre);

  std::atomic<bool> finite{true};
  sweep(*this, all, chunks_of(n, d), [&] {
    return [&, scratch = Scratch(all.size() * kStrip), to = out](Window window, size_t column,
                                                                 size_t) mutable {
      for (size_t k = 0; k < count; ++k) to[k] = out[k] + column;
      if (!kernels->means(window, {packed.data(), count, to.data()}, scratch.data()))
        finite = false;
    };
  });
  return finite;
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
  const size_t groups = keep || weights ? 0 : median_groups(n, ranges);
  const auto half_steps = plan_sort(groups * kRowBlock, {{0, groups * kRowBlock}});
  std::vector<size_t> order(n);
  std::iota(order.begin(), order.end(), 0);
  // A group must be a fair sample, whatever the order of the rows means.
  if (groups) std::shuffle(order.begin(), order.end(), std::minstd_rand());
  std::atomic<bool> finite{true};
  auto make_sorter = [&]() -> Rider {
    auto scratch = std::make_shared<Scratch>((n + 2 * kRowBlock) * kLine);
    return [&, scratch, to = out, shuffled = std::vector<const float*>(n)](Window window,
                                                                           size_t column) mutable {
      for (size_t i = 0; i < n; ++i) shuffled[i] = window.rows[order[i]];
      window.rows = shuffled.data();
      for (size_t i = 0; i < out.size(); ++i) to[i] = out[i] + column;
      const OrderJob job{{steps.data(), steps.size()},
                         ranges.data(),
                         ranges.size(),
                         keep,
                         weights,
                         to.data(),
                         groups,
                         {half_steps.data(), half_steps.size()},
                         wide};
      if (!kernels->order_statistics(window, job, scratch->data())) finite = false;
    };
  };
  // With more rows, arithmetic outweighs the second read.
  if (distances && n <= kMostRowsWithRider)
    return pair_products(Product::kDifference, distances, make_sorter);

  sweep(
      *this, rows, chunks_of(n, d),
      [&] {
        return
            [sort = make_sorter()](Window window, size_t column, size_t) { sort(window, column); };
      },
      kernels->sorts_halves && !weights);
  for (size_t i = 0; !finite && i < n; ++i) require_finite(i);
  if (distances) pair_products(Product::kDifference, distances);
}

}  // namespace fedserve
