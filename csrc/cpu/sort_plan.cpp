// A bitonic merge sort, cut into steps that each do up to four of its stages in registers.
#include "sort_plan.h"

#include <algorithm>

namespace fedserve {
namespace {

constexpr size_t kHalf = kMergeRadix / 2;

size_t slot(const SortStep& step, size_t i) {
  return i < kHalf ? step.first + i * step.stride : step.second + (i - kHalf) * step.stride;
}

struct Planner {
  size_t n;
  std::vector<SortStep> steps;

  void add(SortStep::Kind kind, size_t radix, size_t first, size_t second, size_t stride) {
    SortStep step{kind, 0, std::uint32_t(first), std::uint32_t(second), std::uint32_t(stride)};
    while (step.count < radix && slot(step, step.count) < n) ++step.count;
    if (step.count > (kind == SortStep::kMerge ? kHalf : 1)) steps.push_back(step);
  }

  // Sorts the bitonic sequence in [first, first + span).
  void clean(size_t first, size_t span) {
    if (span == 1 || first >= n) return;
    size_t radix = span;
    while (radix > kMergeRadix) radix /= kMergeRadix;
    const size_t stride = span / radix;
    for (size_t i = first; i < first + stride; ++i)
      add(SortStep::kClean, radix, i, i + kHalf * stride, stride);
    for (size_t part = 0; part < radix; ++part) clean(first + part * stride, stride);
  }

  // Depth first, so that a large n does most of its work inside the first-level cache.
  void sort(size_t first, size_t span) {
    if (span <= kRowBlock) return;
    const size_t middle = first + span / 2, stride = span / kMergeRadix;
    sort(first, span / 2);
    if (middle >= n) return;
    sort(middle, span / 2);
    for (size_t i = 0; i < stride; ++i)
      add(SortStep::kMerge, kMergeRadix, first + i, middle + stride - 1 - i, stride);
    for (size_t part = 0; part < kMergeRadix; ++part) clean(first + part * stride, stride);
  }
};

// Extends `run` if `step` is its next repeat.
bool absorb(SortStep& run, const SortStep& step) {
  if (run.kind != step.kind || run.count != step.count || run.stride != step.stride) return false;
  const std::int32_t first = step.first - run.first, second = step.second - run.second;
  if (run.repeats == 1) run.first_shift = first, run.second_shift = second;
  if (first != run.repeats * run.first_shift || second != run.repeats * run.second_shift)
    return false;
  ++run.repeats;
  return true;
}

}  // namespace

std::vector<SortStep> plan_sort(size_t n, const std::vector<RankRange>& wanted) {
  Planner planner{n, {}};
  size_t span = 1;
  while (span < n) span *= 2;
  planner.sort(0, span);

  // Working backwards, keep only the steps that feed a wanted rank.
  std::vector<bool> needed(n);
  for (RankRange range : wanted)
    std::fill(needed.begin() + range.start, needed.begin() + range.stop, true);
  std::vector<SortStep> kept;
  for (auto step = planner.steps.rbegin(); step != planner.steps.rend(); ++step) {
    bool feeds = false;
    for (size_t i = 0; i < step->count; ++i) feeds = feeds || needed[slot(*step, i)];
    if (!feeds) continue;
    for (size_t i = 0; i < step->count; ++i) needed[slot(*step, i)] = true;
    kept.push_back(*step);
  }

  std::vector<SortStep> runs;
  for (auto step = kept.rbegin(); step != kept.rend(); ++step)
    if (runs.empty() || !absorb(runs.back(), *step)) runs.push_back(*step);
  return runs;
}

size_t median_groups(size_t n, const std::vector<RankRange>& wanted) {
  const bool is_median =
      wanted.size() == 1 && wanted[0].start == (n - 1) / 2 && wanted[0].stop == n / 2 + 1;
  // Fewer rows have nothing to drop. Among more, some group too often drops the median.
  if (!is_median || n <= 2 * kRowBlock || n > 16384) return 0;
  return (n + 4 * kRowBlock - 1) / (4 * kRowBlock);
}

}  // namespace fedserve
