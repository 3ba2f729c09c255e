// Trimmed means of up to kRowBlock rows, which never leave the registers.
#pragma once

#include "linear.h"
#include "networks.h"

namespace fedserve {
namespace {

INLINE Floats value(Ints key) { return (Floats)flip_negative(key); }

// NaN and infinity sort to the ends, so the extremes of all keys show whether there were any.
struct Extremes {
  Ints low{}, high{};
  INLINE void add(Ints first, Ints last) {
    low = first < low ? first : low;
    high = last > high ? last : high;
  }
  INLINE bool finite() const {
    FiniteCheck check;
    check.add(value(low));
    check.add(value(high));
    return check.passed();
  }
};

// Opposite ranks are averaged in float32, which cannot overflow and halves what must be widened.
INLINE Floats midpoint(Ints low, Ints high) { return value(low) * 0.5f + value(high) * 0.5f; }

template <size_t Count>
INLINE void load_sorted(const float* const* rows, size_t column, size_t ahead, Ints (&keys)[Count],
                        Extremes& extremes) {
  rows = opaque(rows), column = opaque(column);
  UNROLL for (size_t i = 0; i < Count; ++i) {
    prefetch(rows[i], column + ahead);
    keys[i] = flip_negative(load_once<Ints>(rows[i] + column));
  }
  apply_network<Task::kSort>(keys);
  extremes.add(keys[0], keys[Count - 1]);
}

// A sum that starts at the median of N values and takes in the midpoints of opposite ranks.
template <size_t N, bool Short = (N <= 16)>
struct MiddleSum {
  Wide halves;
  INLINE explicit MiddleSum(Floats median) : halves(widen(median) * (N % 2 ? 0.5 : 1.0)) {}
  INLINE void add(Floats midpoint) { halves = halves + widen(midpoint); }
  INLINE Floats mean(size_t count) const { return narrow(halves * (2.0 / count)); }
};

// Up to seven terms do without float64, which here would cost more than the memory. They are
// offsets from the median, so equal values stay exact, and eighths, so the sum cannot overflow.
template <size_t N>
struct MiddleSum<N, true> {
  Floats median, eighths{};
  INLINE explicit MiddleSum(Floats median) : median(median) {}
  INLINE void add(Floats midpoint) { eighths += (midpoint - median) * 0.125f; }
  INLINE Floats mean(size_t count) const { return median + eighths / (count / 16.0f); }
};

// Summing from the middle outwards passes through every trimmed mean. out[trim] takes that one,
// unless it is null; `least` is the smallest trim that is wanted.
template <size_t N>
bool trim_few(Window window, float* const* out, size_t least, const double* weights,
              float* weighted) {
  constexpr size_t kMedian = (N - 1) / 2;
  Extremes extremes;
  for (size_t column = 0; column < window.columns; column += kLanes) {
    Ints keys[N];
    load_sorted(window.rows, column, columns_ahead(N), keys, extremes);
    out = opaque(out), least = opaque(least);
    const Floats median = N % 2 ? value(keys[kMedian]) : midpoint(keys[kMedian], keys[N / 2]);
    if (out[kMedian]) emit(out[kMedian] + column, median);
    if (least < kMedian) {
      MiddleSum<N> sum(median);
      UNROLL for (size_t step = 1; step != kMedian + 1; ++step) {
        const size_t trim = kMedian - step;
        sum.add(midpoint(keys[trim], keys[N - 1 - trim]));
        if (__builtin_expect(!out[trim], true)) continue;
        emit(out[trim] + column, sum.mean(N - 2 * trim));
        if (trim == least) break;
      }
    }
    if (weights) emit(weighted + column, weigh<N, false>(window.rows, weights, column));
  }
  finish_emitting();
  return extremes.finite();
}

}  // namespace
}  // namespace fedserve
