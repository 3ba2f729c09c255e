// Gram matrix and pairwise distances. A task is a run of columns of one or two panels of rows.
#include <cfenv>
#include <cmath>

#include "matrix.h"
#include "parallel.h"

namespace fedserve {
namespace {

constexpr size_t kPanel = 128;            // rows; the tiles of two panels fit a second-level cache
constexpr size_t kRiderValues = 1 << 16;  // in a window that a rider shares through the cache
constexpr size_t kPartialSums = 1 << 19;  // doubles that the chunks' own results may take
constexpr double kUnderflowPerColumn = 1e-32;  // a million times what float32 can lose on a term

struct Span {
  size_t begin, end;
  size_t size() const { return end - begin; }
};

class PairWorker {
 public:
  PairWorker(const Matrix& matrix, Product product, size_t threads, Rider rider)
      : matrix_(matrix),
        product_(product),
        threads_(threads),
        rider_(std::move(rider)),
        scratch_(round_up(std::min(matrix.rows.size(), 2 * kPanel), kPairBlock) * kTile) {}

  // Fills the pairs i ≤ j of the n × n `out` for i in `left` and j in `right`.
  void run(Span left, Span right, Span columns, double* out) {
    const size_t n = matrix_.rows.size();
    std::feclearexcept(FE_UNDERFLOW);
    in_float32(left, right, columns, out);
    const double least = std::fetestexcept(FE_UNDERFLOW) ? kUnderflowPerColumn * columns.size() : 0;

    // Only the pairs that left float32's range are done again, in float64.
    for (size_t i = left.begin; i < left.end; ++i) {
      std::vector<size_t> others;
      for (size_t j = std::max(i + skips_diagonal(), right.begin); j < right.end; ++j)
        if (!std::isfinite(out[i * n + j]) || std::abs(out[i * n + j]) < least) others.push_back(j);
      if (!others.empty()) in_float64(i, others, columns, out + i * n);
    }
  }

 private:
  bool skips_diagonal() const { return product_ == Product::kDifference; }

  void in_float32(Span left, Span right, Span columns, double* out) {
    const bool same = left.begin == right.begin;
    const auto all = matrix_.rows.begin();
    std::vector<Row> rows(all + left.begin, all + left.end);
    if (!same) rows.insert(rows.end(), all + right.begin, all + right.end);
    sums_.assign(round_up(left.size(), kPairBlock) * round_up(right.size(), kPairBlock), 0.0);
    const size_t widest = rider_ ? round_up(kRiderValues / rows.size(), kTile) : SIZE_MAX;
    WindowReader reader(std::move(rows), threads_, widest);
    reader.for_each(columns.begin, columns.end, [&](Window window, size_t column) {
      if (rider_) rider_(window, column);
      matrix_.kernels->pair_products(window, same ? 0 : left.size(), product_, sums_.data(),
                                     scratch_.data());
    });

    const double* sum = sums_.data();
    for (size_t top = left.begin; top < left.end; top += kPairBlock)
      for (size_t side = same ? top : right.begin; side < right.end; side += kPairBlock)
        for (size_t i = top; i < top + kPairBlock; ++i)
          for (size_t j = side; j < side + kPairBlock; ++j, ++sum)
            if (i <= j && j < right.end) out[i * matrix_.rows.size() + j] = *sum;
  }

  void in_float64(size_t row, const std::vector<size_t>& others, Span columns, double* out) {
    std::vector<Row> rows{matrix_.rows[row]};
    for (size_t other : others) rows.push_back(matrix_.rows[other]);
    sums_.assign(others.size(), 0.0);
    WindowReader(std::move(rows), threads_)
        .for_each(columns.begin, columns.end, [&](Window window, size_t) {
          matrix_.kernels->row_products({window.rows + 1, others.size(), window.columns},
                                        window.rows[0], product_, sums_.data());
        });
    for (size_t k = 0; k < others.size(); ++k) out[others[k]] = sums_[k];
  }

  const Matrix& matrix_;
  Product product_;
  size_t threads_;
  Rider rider_;
  Scratch scratch_;
  std::vector<double> sums_;
};

}  // namespace

void Matrix::pair_products(Product product, double* out,
                           const std::function<Rider()>& make_rider) const {
  const size_t n = rows.size();
  std::vector<std::pair<Span, Span>> panels;
  for (size_t left = 0; left < n; left += kPanel)
    for (size_t right = left; right < n; right += kPanel)
      panels.push_back({{left, std::min(left + kPanel, n)}, {right, std::min(right + kPanel, n)}});

  // The first chunk writes to `out`, and the others to partial sums that are added in order.
  const Chunks chunks(d, 32 * kTile, std::clamp<size_t>(kPartialSums / (n * n), 1, 64));
  const std::unique_ptr<double[]> partial(new double[(chunks.count - 1) * n * n]);
  const size_t used = threads_for(n * d * ceil_div(n, 16));
  run_tasks(chunks.count * panels.size(), used, [&] {
    PairWorker made(*this, product, used, make_rider ? make_rider() : nullptr);
    return [&, worker = std::move(made)](size_t task) mutable {
      const size_t chunk = task / panels.size();
      const auto [left, right] = panels[task % panels.size()];
      worker.run(left, right, {chunks.begin(chunk), chunks.end(chunk)},
                 chunk ? &partial[(chunk - 1) * n * n] : out);
    };
  });

  bool finite = true;
  for (const auto& [left, right] : panels)
    for (size_t i = left.begin; i < left.end; ++i)
      for (size_t j = std::max(i, right.begin); j < right.end; ++j) {
        double sum = out[i * n + j];
        for (size_t chunk = 1; chunk < chunks.count; ++chunk)
          sum += partial[((chunk - 1) * n + i) * n + j];
        out[i * n + j] = out[j * n + i] = sum;
        finite = finite && std::isfinite(sum);
      }
  // A single row is in no pair that could show a fault.
  for (size_t i = 0; (!finite || n == 1) && i < n; ++i) require_finite(i);
}

}  // namespace fedserve
