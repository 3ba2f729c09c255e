// Many weighted means of the same rows: a matrix product, one strip of columns at a time.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

constexpr size_t kStripVectors = kRegisters / 8;  // so that most registers hold sums
static_assert(kStripVectors * kLanes <= kStrip);

bool means(Window window, const MeansJob& job, float* scratch) {
  const size_t n = window.n - 1, batches = (job.count + kMeansAtOnce - 1) / kMeansAtOnce;
  auto* packed = reinterpret_cast<Floats(*)[kStripVectors]>(scratch);
  FiniteCheck check;
  for (size_t begin = 0; begin < window.columns; begin += kStripVectors * kLanes) {
    size_t columns[kStripVectors];  // a short strip repeats its last vector
    Floats centre[kStripVectors];
    UNROLL for (size_t v = 0; v < kStripVectors; ++v) {
      columns[v] = smaller(begin + v * kLanes, window.columns - kLanes);
      centre[v] = load(window.rows[n] + columns[v]);
    }
    for (size_t i = 0; i < n; ++i) {
      UNROLL for (size_t v = 0; v < kStripVectors; ++v)
        packed[i][v] = load(window.rows[i] + columns[v]) - centre[v];
    }

    Lookahead ahead(window, begin + kStrip, kStrip);
    const float* weights = job.weights;
    for (size_t first = 0; first < job.count; first += kMeansAtOnce) {
      ahead.step(n / batches + 1);
      Floats sums[kMeansAtOnce][kStripVectors] = {};
      for (size_t i = 0; i < n; ++i, weights += kMeansAtOnce) {
        UNROLL for (size_t k = 0; k < kMeansAtOnce; ++k) {
          UNROLL for (size_t v = 0; v < kStripVectors; ++v)
            sums[k][v] += packed[i][v] * weights[k];
        }
      }
      UNROLL for (size_t k = 0; k < kMeansAtOnce; ++k) {
        if (first + k >= job.count) continue;
        UNROLL for (size_t v = 0; v < kStripVectors; ++v) {
          check.add(centre[v] + sums[k][v]);
          emit(job.out[first + k] + columns[v], centre[v] + sums[k][v]);
        }
      }
    }
  }
  finish_emitting();
  return check.passed();
}

}  // namespace
}  // namespace fedserve
