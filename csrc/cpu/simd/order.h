// Per-column order statistics: one column in each lane, sorted by a network. Rank r of the
// current columns ends up in slot r of the scratch space.
#pragma once

#include "order_few.h"

namespace fedserve {
namespace {

template <size_t Count>
void sort_block(const float* const* rows, size_t column, size_t ahead, Ints* slots,
                Extremes& extremes) {
  Ints keys[Count];
  load_sorted(rows, column, ahead, keys, extremes);
  UNROLL for (size_t i = 0; i < Count; ++i)
    slots[i] = keys[i];
}

template <Task What, size_t Count>
void run_step(const SortStep& shared_step, Ints* slots) {
  constexpr size_t kHalf = kMergeRadix / 2;
  const SortStep step = shared_step;
  for (std::ptrdiff_t repeat = 0; repeat < step.repeats; ++repeat) {
    Ints* first = slots + step.first + repeat * step.first_shift;
    Ints* second = slots + step.second + repeat * step.second_shift;
    first = opaque(first), second = opaque(second);
    auto slot = [&](size_t i) -> Ints& {
      Ints* half = i < kHalf ? first : second;
      return half[i % kHalf * step.stride];
    };
    Ints keys[Count];
    UNROLL for (size_t i = 0; i < Count; ++i)
      keys[i] = load_once<Ints>(&slot(i));
    apply_network<What>(keys);
    UNROLL for (size_t i = 0; i < Count; ++i)
      slot(i) = keys[i];
  }
}

template <size_t... I>
INLINE void merge_blocks(const OrderJob& job, Ints* slots, std::index_sequence<I...>) {
  static constexpr decltype(&run_step<Task::kMerge, 1>) kRun[][kMergeRadix] = {
      {run_step<Task::kMerge, I + 1>...}, {run_step<Task::kClean, I + 1>...}};
  for (const SortStep* step = job.steps; step != job.steps + job.step_count; ++step)
    kRun[step->kind][step->count - 1](*step, slots);
}

INLINE Floats mean_of_ranks(const Ints* sorted, RankRange range) {
  const Ints *low = sorted + range.start, *high = sorted + range.stop - 1;
  if (low == high) return value(*low);
  if (low + 1 == high) return midpoint(*low, *high);
  Wide sum{};
  while (low < high) sum = sum + widen(midpoint(*low++, *high--));
  if (low == high) sum = sum + widen(value(*low)) * 0.5;
  return narrow(sum * (2.0 / std::ptrdiff_t(range.stop - range.start)));
}

// The nearest values are adjacent ranks. They start one rank later for each value that is farther
// from the median than the one `keep` ranks above it.
Floats mean_around_median(const Ints* sorted, size_t n, size_t keep) {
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
    sum.low = ((start.low > first) & (start.low <= last)) ? more.low : sum.low;
    sum.high = ((start.high > first) & (start.high <= last)) ? more.high : sum.high;
  }
  return narrow(sum * (1.0 / keep));
}

template <size_t... I>
bool sort_in_blocks(Window window, const OrderJob& job, Ints* slots, std::index_sequence<I...>) {
  static constexpr decltype(&sort_block<1>) kSort[] = {sort_block<I + 1>...};
  const size_t n = window.n, ahead = columns_ahead(n);
  Extremes extremes;
  for (size_t column = 0; column < window.columns; column += kLanes) {
    for (size_t first = 0; first < n; first += kRowBlock)
      kSort[smaller(kRowBlock, n - first) - 1](window.rows + first, column, ahead, slots + first,
                                               extremes);
    merge_blocks(job, slots, std::make_index_sequence<kMergeRadix>{});

    float* const* out = job.out;
    for (size_t i = 0; i < job.range_count; ++i)
      emit(*out++ + column, mean_of_ranks(slots, job.ranges[i]));
    if (job.keep) emit(*out++ + column, mean_around_median(slots, n, job.keep));
    if (job.weights) {
      Wide sum{};
      size_t i = 0;
      for (; i + kRowBlock <= n; i += kRowBlock)
        sum = sum + weigh<kRowBlock, false>(window.rows + i, job.weights + i, column);
      for (; i < n; ++i) sum = sum + weigh<1, false>(window.rows + i, job.weights + i, column);
      emit(*out + column, sum);
    }
  }
  finish_emitting();
  return extremes.finite();
}

template <size_t... I>
bool sort_any(Window window, const OrderJob& job, Ints* slots, std::index_sequence<I...> counts) {
  static constexpr decltype(&trim_few<1>) kTrimFew[] = {trim_few<I + 1>...};
  float* by_trim[kRowBlock] = {};
  size_t least = window.n;
  bool few = window.n <= kRowBlock && !job.keep;
  for (size_t i = 0; few && i < job.range_count; ++i) {
    const RankRange range = job.ranges[i];
    few = range.start + range.stop == window.n && !by_trim[range.start];
    by_trim[range.start] = job.out[i];
    least = smaller(least, range.start);
  }
  if (!few) return sort_in_blocks(window, job, slots, counts);
  float* weighted = job.weights ? job.out[job.range_count] : nullptr;
  return kTrimFew[window.n - 1](window, by_trim, least, job.weights, weighted);
}

bool order_statistics(Window window, const OrderJob& job, float* scratch) {
  return sort_any(window, job, reinterpret_cast<Ints*>(scratch),
                  std::make_index_sequence<kRowBlock>{});
}

}  // namespace
}  // namespace fedserve
