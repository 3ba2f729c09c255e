// Trimmed means of up to kRowBlock rows, which never leave the registers.
#pragma once

#include "convert.h"
#include "linear.h"
#include "networks.h"

namespace fedserve {
namespace {

// With fewer registers, the choice of format would slow the sorting of float32.
constexpr bool kSortsHalves = kLanes == 16;

template <class Key>
constexpr bool kIsWide = std::is_same_v<Key, Doubles>;

// NaN and infinity sort to the ends, so the extremes of all keys show whether there were any.
struct Extremes {
  Ints low{}, high{};
  FiniteCheck wide;
  INLINE void add(Ints first, Ints last) { low = lower(first, low), high = higher(last, high); }
  // A float64 key would be lost if it were NaN. Scaled, it overflows beyond float32's range.
  INLINE void add(Doubles key) { wide.add(key * 0x1p896); }
  INLINE bool finite() const {
    FiniteCheck check = wide;
    check.add(value(low));
    check.add(value(high));
    return check.passed();
  }
};

// Opposite ranks are averaged in float32, which cannot overflow and halves what must be widened.
template <class Key>
INLINE auto midpoint(Key low, Key high) {
  return value(low) * 0.5f + value(high) * 0.5f;
}

template <class Key, size_t Count>
INLINE void load_sorted(const float* const* rows, Format format, size_t column, size_t ahead,
                        Key (&keys)[Count], Extremes& extremes) {
  rows = opaque(rows), column = opaque(floats_before(column, format));
  if (!kSortsHalves || kIsWide<Key> || format == Format::kFloat32) {
    UNROLL for (size_t i = 0; i < Count; ++i)
      keys[i] = load_once<Key>(rows[i] + column);
  } else if (format == Format::kFloat16) {
    UNROLL for (size_t i = 0; i < Count; ++i)
      keys[i] = (Key)load_float16(rows[i] + column);
  } else {
    UNROLL for (size_t i = 0; i < Count; ++i)
      keys[i] = (Key)load_bfloat16(rows[i] + column);
  }
  UNROLL for (Key& key : keys) {
    if constexpr (kIsWide<Key>)
      extremes.add(key);
    else
      key = flip_negative(key);
  }
  apply_network<Task::kSort>(keys, [&](size_t i) { prefetch(opaque(rows)[i], column + ahead); });
  if constexpr (!kIsWide<Key>) extremes.add(keys[0], keys[Count - 1]);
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
    load_sorted(window.rows, window.format, column, columns_ahead(N), keys, extremes);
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
