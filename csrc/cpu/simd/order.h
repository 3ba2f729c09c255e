// Per-column order statistics: one column in each lane, sorted by a network.
#pragma once

#include "networks.h"

namespace fedserve {
namespace {

constexpr size_t kSortAhead = 128;  // columns

template <size_t Count>
void sort_block(const float* const* rows, size_t column, Ints* slots) {
  Ints keys[Count];
  UNROLL for (size_t i = 0; i < Count; ++i) {
    prefetch(rows[i], column + kSortAhead);
    keys[i] = flip_negative(load<Ints>(rows[i] + column));
  }
  apply_network<Task::kSort>(keys);
  UNROLL for (size_t i = 0; i < Count; ++i) slots[i] = keys[i];
}

template <Task What, size_t Count>
void run_step(SortStep step, Ints* slots) {
  constexpr size_t kHalf = kMergeRadix / 2;
  auto slot = [&](size_t i) -> Ints& {
    return slots[i < kHalf ? step.first + i * step.stride : step.second + (i - kHalf) * step.stride];
  };
  Ints keys[Count];
  UNROLL for (size_t i = 0; i < Count; ++i) keys[i] = slot(i);
  apply_network<What>(keys);
  UNROLL for (size_t i = 0; i < Count; ++i) slot(i) = keys[i];
}

// Indexed by the count less one.
template <size_t... I>
constexpr void (*kSortBlocks[])(const float* const*, size_t, Ints*) = {sort_block<I + 1>...};
template <size_t... I>
constexpr void (*kSteps[][kMergeRadix])(SortStep, Ints*) = {{run_step<Task::kMerge, I + 1>...},
                                                            {run_step<Task::kClean, I + 1>...}};
template <size_t... I>
constexpr auto sort_blocks(std::index_sequence<I...>) { return kSortBlocks<I...>; }
template <size_t... I>
constexpr auto steps(std::index_sequence<I...>) { return kSteps<I...>; }

INLINE Floats value(Ints key) { return (Floats)flip_negative(key); }

INLINE void store_mean(float* out, const Ints* sorted, RankRange range) {
  const size_t count = range.stop - range.start;
  if (count == 1) return store(out, value(sorted[range.start]));
  Wide sum = widen(value(sorted[range.start]));
  for (size_t i = range.start + 1; i < range.stop; ++i) sum = sum + widen(value(sorted[i]));
  store_narrow(out, sum * (1.0 / count));
}

// The nearest values are adjacent ranks. They start one rank later for each value that is farther
// from the median than the one `keep` ranks above it.
void store_mean_around_median(float* out, const Ints* sorted, size_t n, size_t keep) {
  auto at = [&](size_t rank) { return widen(value(sorted[rank])); };
  const Wide lower = at((n - 1) / 2), upper = at(n / 2);
  Wide start{}, sum{};
  for (size_t i = 0; i + keep < n; ++i) {
    const Wide below = lower - at(i), above = at(i + keep) - upper;
    start.low = below.low > above.low ? start.low + 1 : start.low;
    start.high = below.high > above.high ? start.high + 1 : start.high;
  }
  for (size_t i = 0; i < n; ++i) {
    const double last = i, first = last - keep;
    const Wide more = sum + at(i);
    sum.low = (start.low > first) & (start.low <= last) ? more.low : sum.low;
    sum.high = (start.high > first) & (start.high <= last) ? more.high : sum.high;
  }
  store_narrow(out, sum * (1.0 / keep));
}

bool order_statistics(Window window, const OrderJob& shared_job, float* scratch) {
  constexpr auto sort = sort_blocks(std::make_index_sequence<kSortBlock>{});
  constexpr auto run = steps(std::make_index_sequence<kMergeRadix>{});
  const OrderJob job = shared_job;
  const size_t n = window.n;
  Ints* slots = reinterpret_cast<Ints*>(scratch);
  FiniteCheck check;
  for (size_t column = 0; column < window.columns; column += kLanes) {
    for (size_t first = 0; first < n; first += kSortBlock) {
      const size_t count = smaller(kSortBlock, n - first);
      sort[count - 1](window.rows + first, column, slots + first);
      check.add(value(slots[first]));
      check.add(value(slots[first + count - 1]));
    }
    for (size_t i = 0; i < job.step_count; ++i)
      run[job.steps[i].kind][job.steps[i].count - 1](job.steps[i], slots);

    float* const* out = job.out;
    for (size_t i = 0; i < job.range_count; ++i) store_mean(*out++ + column, slots, job.ranges[i]);
    if (job.keep) store_mean_around_median(*out++ + column, slots, n, job.keep);
    if (job.weights) {
      Wide sum{};
      for (size_t i = 0; i < n; ++i) sum = sum + load_wide(window.rows[i] + column) * job.weights[i];
      store_narrow(*out + column, sum);
    }
  }
  return check.passed();
}

}  // namespace
}  // namespace fedserve
