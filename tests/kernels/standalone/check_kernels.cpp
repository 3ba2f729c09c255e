// Checks every primitive on every target that this CPU can run against plain float64 loops, and
// prints the targets' names. Each row is an allocation of its own, so a sanitizer sees any overrun.
#include <unistd.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "cpu/matrix.h"
#include "cpu/targets.h"

using namespace fedserve;

namespace {

enum class Input { kNormal, kTies, kNearlyIdentical, kHugeRow, kTiny };

struct Case {
  std::vector<std::vector<float>> values;
  Matrix matrix;
  size_t n, d;

  Case(const Kernels* target, Input input, size_t n, size_t d)
      : values(n, std::vector<float>(d)), matrix{{}, d, target, 3}, n(n), d(d) {
    std::minstd_rand random(n + d);
    for (size_t i = 0; i < n; ++i) {
      for (float& value : values[i]) {
        value = random() / 1073741824.0f - 1;
        if (input == Input::kTies) value = std::round(2 * value);
        if (input == Input::kNearlyIdentical) value = 1000 + value / 100;
        if (input == Input::kHugeRow && i == n / 2) value *= FLT_MAX;
        if (input == Input::kTiny) value *= 1e-30f;
      }
      matrix.rows.push_back({values[i].data()});
    }
  }

  void require(bool holds, const char* what) const {
    if (holds) return;
    std::printf("%s is wrong on %s for n = %zu, d = %zu\n", what, matrix.kernels->name, n, d);
    std::exit(1);
  }

  // `actual` is the sum of term(0) to term(count − 1), within `error` of their total size.
  template <class Term>
  void require_sum(double actual, size_t count, double error, const char* what, Term term) const {
    double sum = 0, size = 0;
    for (size_t i = 0; i < count; ++i) sum += term(i), size += std::abs(term(i));
    require(std::abs(actual - sum) <= error * size, what);
  }

  void check_pairs(const std::vector<double>& actual, size_t rows, Product product) const {
    for (size_t i = 0; i < rows; ++i)
      for (size_t j = 0; j < n; ++j)
        require_sum(actual[i * n + j], d, 1e-4, "a product", [&](size_t column) {
          const double a = values[i][column], b = values[j][column];
          return product == Product::kDot ? a * b : (a - b) * (a - b);
        });
  }

  void check_products() const {
    std::vector<double> out(n * n);
    for (Product product : {Product::kDot, Product::kDifference}) {
      matrix.pair_products(product, out.data());
      check_pairs(out, n, product);
      matrix.row_products(matrix.rows[0], product, out.data());
      check_pairs(out, 1, product);
    }
    matrix.row_products({}, Product::kDot, out.data());
    for (size_t i = 0; i < n; ++i)
      require_sum(out[i], d, 1e-9, "a norm", [&](size_t c) { return std::pow(values[i][c], 2.0); });
  }

  void check_columns(bool with_distances) const {
    const size_t keep = (n + 1) / 2;
    const std::vector<RankRange> ranges{{(n - 1) / 2, n / 2 + 1}, {n / 5, n - n / 5}};
    const std::vector<double> weights(n, 1.0 / n);
    std::vector<double> distances(with_distances ? n * n : 0);
    Scratch median(d), trimmed(d), fused(d), mean(d), least(d), around(d);
    matrix.order_statistics(ranges, 0, weights.data(),
                            {median.data(), trimmed.data(), fused.data()},
                            with_distances ? distances.data() : nullptr);
    matrix.order_statistics({{0, 1}}, keep, nullptr, {least.data(), around.data()}, nullptr);
    matrix.weighted_sum(weights.data(), mean.data());
    if (with_distances) check_pairs(distances, n, Product::kDifference);

    std::vector<double> sorted(n);
    for (size_t column = 0; column < d; ++column) {
      for (size_t i = 0; i < n; ++i) sorted[i] = values[i][column];
      std::sort(sorted.begin(), sorted.end());
      auto require_mean = [&](const Scratch& out, RankRange range, const char* what) {
        const size_t count = range.stop - range.start;
        require_sum(out.data()[column], count, 1e-6, what,
                    [&](size_t i) { return sorted[range.start + i] / count; });
      };
      require_mean(median, ranges[0], "the median");
      require_mean(trimmed, ranges[1], "the trimmed mean");
      require_mean(fused, {0, n}, "the fused mean");
      require_mean(mean, {0, n}, "the mean");
      require_mean(least, {0, 1}, "the least value");
      RankRange near{0, n};
      while (near.stop - near.start > keep)
        sorted[(n - 1) / 2] - sorted[near.start] > sorted[near.stop - 1] - sorted[n / 2]
            ? ++near.start
            : --near.stop;
      require_mean(around, near, "the mean around the median");
    }
  }

  void require_same_rows(const Matrix& other, const char* what) const {
    std::vector<Scratch> copies;
    std::vector<float*> out;
    for (size_t i = 0; i < n; ++i) out.push_back(copies.emplace_back(d).data());
    other.copy_rows(out);
    for (size_t i = 0; i < n; ++i) require(std::equal(out[i], out[i] + d, values[i].data()), what);
    Scratch expected(d), actual(d);
    const RankRange middle{(n - 1) / 2, n / 2 + 1};
    matrix.order_statistics({middle}, 0, nullptr, {expected.data()}, nullptr);
    other.order_statistics({middle}, 0, nullptr, {actual.data()}, nullptr);
    require(std::equal(actual.data(), actual.data() + d, expected.data()), what);
  }

  // The values must be small whole numbers, which every format holds.
  void check_formats() const {
    Matrix other = matrix;
    std::vector<float> by_column(n * d);
    for (size_t i = 0; i < n; ++i) {
      for (size_t column = 0; column < d; ++column) by_column[column * n + i] = values[i][column];
      other.rows[i] = {&by_column[i], -1, 0, Format::kFloat32, n};
    }
    require_same_rows(other, "a column-major matrix");

    std::vector<std::vector<std::uint16_t>> halves(n);
    for (Format format : {Format::kFloat16, Format::kBfloat16}) {
      for (size_t i = 0; i < n; ++i) {
        std::vector<float> padded = values[i];
        padded.resize(round_up(d, kLine));
        std::vector<std::uint16_t> bits(padded.size());
        matrix.kernels->to_halves(padded.data(), format, padded.size(), bits.data());
        halves[i].assign(bits.begin(), bits.begin() + d);
        other.rows[i] = {halves[i].data(), -1, 0, format};
      }
      require_same_rows(other, "a matrix of halves");
    }

    std::vector<std::vector<double>> doubles;
    Matrix wide{{}, 2 * d, matrix.kernels, 1, true};
    for (size_t i = 0; i < n; ++i) {
      const double* row = doubles.emplace_back(values[i].begin(), values[i].end()).data();
      other.rows[i] = {row, -1, 0, Format::kFloat64};
      wide.rows.push_back({row});
    }
    require_same_rows(other, "a float64 matrix");
    Scratch median(d), wide_median(2 * d), sum(d), wide_sum(2 * d);
    const std::vector<double> ones(n, 1.0);
    matrix.order_statistics({{(n - 1) / 2, n / 2 + 1}}, 0, nullptr, {median.data()}, nullptr);
    wide.order_statistics({{(n - 1) / 2, n / 2 + 1}}, 0, nullptr, {wide_median.data()}, nullptr);
    wide.weighted_sum(ones.data(), wide_sum.data());
    const std::vector<float> zeros(d);
    require(matrix.means(ones.data(), {zeros.data()}, {sum.data()}), "the means' finite check");
    for (auto [narrow, twice] : {std::pair{&median, &wide_median}, {&sum, &wide_sum}})
      for (size_t column = 0; column < d; ++column) {
        double value;
        std::memcpy(&value, twice->data() + 2 * column, sizeof value);
        require(value == narrow->data()[column], "a float64 result");
      }
  }

  void check_refusal(float bad) {
    values[n / 2][d - 1] = bad;
    require(matrix.first_non_finite(n / 2) == d - 1, "the first non-finite column");
    Scratch vector(d);
    std::vector<double> out(n * n, 1.0);
    auto refuses = [&](auto primitive) {
      try {
        primitive();
      } catch (NonFiniteRow refused) {
        return require(refused.row == n / 2, "the refused row");
      }
      require(false, "the finite check");
    };
    refuses([&] { matrix.weighted_sum(out.data(), vector.data()); });
    refuses([&] { matrix.order_statistics({{0, n}}, 0, nullptr, {vector.data()}, nullptr); });
    refuses([&] { matrix.row_products({}, Product::kDot, out.data()); });
    refuses([&] { matrix.pair_products(Product::kDifference, out.data()); });
  }

  void spill_odd_rows(std::FILE* file) {
    for (size_t i = 1; i < n; i += 2) {
      const size_t bytes = d * sizeof(float);
      require(pwrite(fileno(file), values[i].data(), bytes, i * bytes) == ssize_t(bytes),
              "a write");
      matrix.rows[i] = {nullptr, fileno(file), std::int64_t(i * bytes)};
    }
  }

  void check_all() const {
    check_columns(true);
    check_products();
  }
};

void check_target(const Kernels* target) {
  for (size_t n = 1; n <= 70; ++n) Case(target, Input::kNormal, n, 16 + n % 19).check_all();
  for (size_t d : {1, 15, 16, 511, 513, 4111}) Case(target, Input::kNormal, 7, d).check_all();
  for (Input input : {Input::kTies, Input::kNearlyIdentical, Input::kHugeRow, Input::kTiny})
    for (size_t n : {10, 37, 197}) Case(target, input, n, n < 100 ? 531 : 17).check_all();
  for (size_t n : {257, 1000, 10000}) Case(target, Input::kNormal, n, 17).check_columns(false);
  for (size_t n : {2, 10, 37, 150})
    for (size_t d : {7, 32, 1043}) Case(target, Input::kTies, n, d).check_formats();
  for (float bad : {NAN, -NAN, INFINITY, -INFINITY})
    for (size_t n : {1, 9, 70}) Case(target, Input::kNormal, n, 20 + n).check_refusal(bad);

  Case threaded(target, Input::kNormal, 3, 360'001);
  std::FILE* file = std::tmpfile();
  threaded.spill_odd_rows(file);
  threaded.check_all();
  std::fclose(file);
}

}  // namespace

int main() {
  for (const Kernels* target : available_targets()) {
    check_target(target);
    std::puts(target->name);
  }
}
