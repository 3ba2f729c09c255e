// Per-column order statistics: one column in each lane, sorted by a network. Rank r of the
// current columns ends up in slot r of the scratch space.
#pragma once

#include "order_median.h"

namespace fedserve {
namespace {

INLINE Floats mean_of_ranks(const Ints* sorted, RankRange range) {
  const Ints *low = sorted + range.start, *high = sorted + range.stop - 1;
  if (low == high) return value(*low);
  if (low + 1 == high) return midpoint(*low, *high);
  Wide sum{};
  while (low < high) sum = sum + widen(midpoint(*low++, *high--));
  if (low == high) sum = sum + widen(value(*low)) * 0.5;
  return narrow(sum * (2.0 / std::ptrdiff_t(range.stop - range.start)));
}

INLINE Doubles mean_of_ranks(const Doubles* sorted, RankRange range) {
  const Doubles middle = sorted[(range.start + range.stop) / 2];
  Doubles offsets{};  // from the middle, so that equal values stay exact
  for (size_t rank = range.start; rank < range.stop; ++rank) offsets += sorted[rank] - middle;
  return middle + offsets * (1.0 / std::ptrdiff_t(range.stop - range.start));
}

// The nearest values are adjacent ranks. They start one rank later for each value that is farther
// from the median than the one `keep` ranks above it.
Floats mean_around_median(const Ints* sorted, size_t n, size_t keep) {
  auto at = [&](size_t rank) { return widen(value(sorted[rank])); };
  const Wide first_middle = at((n - 1) / 2), last_middle = at(n / 2);
  Wide start{}, sum{};
  for (size_t i = 0; i + keep < n; ++i) {
    const Wide below = first_middle - at(i), above = at(i + keep) - last_middle;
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

INLINE Wide weigh_all(Window window, const double* weights, size_t column) {
  Wide sum{};
  size_t i = 0;
  for (; i + kRowBlock <= window.n; i += kRowBlock)
    sum = sum + weigh<kRowBlock, false>(window.rows + i, weights + i, column);
  for (; i < window.n; ++i) sum = sum + weigh<1, false>(window.rows + i, weights + i, column);
  return sum;
}

template <class Key>
bool sort_in_blocks(Window window, const OrderJob& job, float* scratch) {
  Key* slots = reinterpret_cast<Key*>(scratch);
  const size_t n = window.n, blocks = (n + kRowBlock - 1) / kRowBlock;
  BlockSorter<Key> sorter(window,
                          job.groups ? MedianShortcut<Key>::calls(job) : blocks + job.plan.count);
  MedianShortcut<Key> shortcut(job, n);
  for (size_t column = 0; column < window.columns; column += kLanes) {
    sorter.move_to(column);
    float* const* out = job.out;
    if (Key middle[2]; job.groups && shortcut.find(sorter, slots, middle)) {
      emit(*out + column, mean_of_ranks(middle, {0, 2 - n % 2}));
      continue;
    }
    for (size_t first = 0; first < n; first += kRowBlock)
      sorter.sort(first, smaller(kRowBlock, n - first), slots + first);
    sorter.merge(job.plan, slots);
    for (size_t i = 0; i < job.range_count; ++i)
      emit(*out++ + column, mean_of_ranks(slots, job.ranges[i]));
    if constexpr (!kIsWide<Key>) {
      if (job.keep) emit(*out++ + column, mean_around_median(slots, n, job.keep));
      if (job.weights) emit(*out + column, weigh_all(window, job.weights, column));
    }
  }
  finish_emitting();
  return sorter.saw_only_finite();
}

template <size_t... I>
bool sort_any(Window window, const OrderJob& job, float* scratch, std::index_sequence<I...>) {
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
  if (!few) return sort_in_blocks<Ints>(window, job, scratch);
  float* weighted = job.weights ? job.out[job.range_count] : nullptr;
  return kTrimFew[window.n - 1](window, by_trim, least, job.weights, weighted);
}

bool order_statistics(Window window, const OrderJob& job, float* scratch) {
  if (job.wide) return sort_in_blocks<Doubles>(window, job, scratch);
  return sort_any(window, job, scratch, std::make_index_sequence<kRowBlock>{});
}

}  // namespace
}  // namespace fedserve
