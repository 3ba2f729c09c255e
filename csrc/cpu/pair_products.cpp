// Gram matrix and pairwise distances. A task is a run of columns of one or two panels of rows.
#include <cfenv>
#include <cmath>
#include <numeric>

#include "matrix.h"
#include "parallel.h"

namespace fedserve {
namespace {

constexpr size_t kPanel = 192;                 // rows; a panel's tile fits a second-level cache
constexpr size_t kRiderValues = 1 << 16;       // in a window that a rider shares through the cache
constexpr size_t kPartialSums = 1 << 19;       // doubles that the chunks' own results may take
constexpr double kUnderflowPerColumn = 1e-32;  // a million times what float32 can lose on a term
constexpr size_t kFewestRowsToCentre = 48;
// Of ‖a‖² + ‖b‖². A distance above this share is within 1e-4, even if every rounding adds up.
constexpr double kLeastShare = 0.125;

struct Span {
  size_t begin, end;
  size_t size() const { return end - begin; }
};

using Indices = std::vector<size_t>;

// Distances among many rows are ‖a‖² + ‖b‖² − 2a·b about a common centre, which is half the
// arithmetic. Pairs for which that cancels are done again from direct differences, and those that
// leave float32's range in float64. Each choice rests on the pair alone, so equal rows still tie.
class PairWorker {
 public:
  PairWorker(const Matrix& matrix, Product product, size_t threads, Rider rider)
      : matrix_(matrix),
        n_(matrix.rows.size()),
        product_(product),
        threads_(threads),
        rider_(std::move(rider)),
        scratch_(round_up(std::min(n_, kPanel + 1), kPairBlock) * kTile) {}

  // Fills the pairs i ≤ j of the n × n `out` for i in `left` and j in `right`.
  void run(Span left, Span right, Span columns, double* out) {
    std::feclearexcept(FE_UNDERFLOW);
    Indices rows(left.size());
    std::iota(rows.begin(), rows.end(), left.begin);
    if (right.begin != left.begin)
      for (size_t j = right.begin; j < right.end; ++j) rows.push_back(j);
    const size_t split = right.begin == left.begin ? 0 : left.size();
    if (product_ == Product::kDifference && n_ >= kFewestRowsToCentre) {
      centred_distances(rows, split, columns, out);
    } else {
      in_float32(rows, split, columns, false,
                 [&](size_t i, size_t j, double sum) { out[rows[i] * n_ + rows[j]] = sum; });
    }
    const double least = std::fetestexcept(FE_UNDERFLOW) ? kUnderflowPerColumn * columns.size() : 0;

    for (size_t i = left.begin; i < left.end; ++i) {
      Indices others;
      for (size_t j = std::max(i + skips_diagonal(), right.begin); j < right.end; ++j)
        if (!std::isfinite(out[i * n_ + j]) || std::abs(out[i * n_ + j]) < least)
          others.push_back(j);
      if (!others.empty()) in_float64(i, others, columns, out + i * n_);
    }
  }

 private:
  bool skips_diagonal() const { return product_ == Product::kDifference; }

  void centred_distances(const Indices& rows, size_t split, Span columns, double* out) {
    constexpr double kCancelled = -1;
    std::vector<char> is_close(rows.size());
    in_float32(rows, split, columns, true, [&](size_t i, size_t j, double product) {
      const double norms = norms_[i] + norms_[j];
      double distance = i == j ? 0 : norms - 2 * product;
      if (i != j && distance < kLeastShare * norms)
        distance = kCancelled, is_close[i] = is_close[j] = true;
      out[rows[i] * n_ + rows[j]] = distance;
    });

    Indices close;
    for (size_t i = 0; i < split; ++i)
      if (is_close[i]) close.push_back(rows[i]);
    while (close.size() % kPairBlock) close.push_back(close.back());
    const size_t close_split = close.size();
    for (size_t j = split; j < rows.size(); ++j)
      if (is_close[j]) close.push_back(rows[j]);
    if (close.empty()) return;
    in_float32(close, close_split, columns, false, [&](size_t i, size_t j, double distance) {
      double& pair = out[close[i] * n_ + close[j]];
      if (pair == kCancelled) pair = distance;
    });
  }

  // Calls take(i, j, sum) for the places i ≤ j in `indices` that are on either side of `split`.
  template <class Take>
  void in_float32(const Indices& indices, size_t split, Span columns, bool centred, Take take) {
    const size_t count = indices.size(), left = split ? split : count;
    std::vector<Row> rows;
    for (size_t i : indices) rows.push_back(matrix_.rows[i]);
    for (size_t k = 0; centred && k < kCentreRows; ++k)
      rows.push_back(matrix_.rows[(2 * k + 1) * n_ / (2 * kCentreRows)]);
    sums_.assign(round_up(left, kPairBlock) * round_up(count - split, kPairBlock), 0.0);
    norms_.assign(round_up(count, kPairBlock), 0.0);
    const PairJob job{split, product_, sums_.data(), centred ? norms_.data() : nullptr};
    const size_t widest = rider_ ? round_up(kRiderValues / count, kTile) : SIZE_MAX;
    WindowReader reader(matrix_.kernels, std::move(rows), threads_, widest);
    reader.for_each(columns.begin, columns.end, [&](Window window, size_t column) {
      if (rider_) rider_(window, column);
      matrix_.kernels->pair_products(window, job, scratch_.data());
    });

    const double* sum = sums_.data();
    for (size_t side = split; side < count; side += kPairBlock)
      for (size_t top = 0; top < left && top <= side; top += kPairBlock)
        for (size_t i = top; i < top + kPairBlock; ++i)
          for (size_t j = side; j < side + kPairBlock; ++j, ++sum)
            if (i <= j && j < count) take(i, j, *sum);
  }

  void in_float64(size_t row, const Indices& others, Span columns, double* out) {
    std::vector<Row> rows{matrix_.rows[row]};
    for (size_t other : others) rows.push_back(matrix_.rows[other]);
    sums_.assign(others.size(), 0.0);
    WindowReader(matrix_.kernels, std::move(rows), threads_)
        .for_each(columns.begin, columns.end, [&](Window window, size_t) {
          matrix_.kernels->row_products({window.rows + 1, others.size(), window.columns},
                                        window.rows[0], product_, sums_.data());
        });
    for (size_t k = 0; k < others.size(); ++k) out[others[k]] = sums_[k];
  }

  const Matrix& matrix_;
  size_t n_;
  Product product_;
  size_t threads_;
  Rider rider_;
  Scratch scratch_;
  std::vector<double> sums_, norms_;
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
