// Sorts more rows than the registers hold: each block by one network, then merged by a plan.
#pragma once

#include "order_few.h"

namespace fedserve {
namespace {

template <class Key, size_t Count>
void sort_block(const float* const* rows, Format format, size_t column, size_t ahead, Key* slots,
                Extremes& extremes) {
  Key keys[Count];
  load_sorted(rows, format, column, ahead, keys, extremes);
  UNROLL for (size_t i = 0; i < Count; ++i)
    slots[i] = keys[i];
}

template <class Key, Task What, size_t Count>
void run_step(const SortStep& shared_step, Key* slots) {
  constexpr size_t kHalf = kMergeRadix / 2;
  const SortStep step = shared_step;
  for (std::ptrdiff_t repeat = 0; repeat < step.repeats; ++repeat) {
    Key* first = slots + step.first + repeat * step.first_shift;
    Key* second = slots + step.second + repeat * step.second_shift;
    first = opaque(first), second = opaque(second);
    auto slot = [&](size_t i) -> Key& {
      Key* half = i < kHalf ? first : second;
      return half[i % kHalf * step.stride];
    };
    Key keys[Count];
    UNROLL for (size_t i = 0; i < Count; ++i)
      keys[i] = load_once<Key>(&slot(i));
    apply_network<What>(keys);
    UNROLL for (size_t i = 0; i < Count; ++i)
      slot(i) = keys[i];
  }
}

// Fewer rows are best fetched a line from each in turn. More leave no room for a second tile.
constexpr size_t kFewestRowsToTile = 144, kMostRowsToTile = 2048;
constexpr size_t kTileFloats = 1 << 15;

// Works on one vector of columns at a time. With many rows it also fetches the next tile, spread
// evenly over the `calls` (blocks and steps) that a vector is expected to take.
template <class Key>
class BlockSorter {
 public:
  BlockSorter(Window window, size_t calls) : window_(window), ahead_(window, 0, 0) {
    if (window.n < kFewestRowsToTile || window.n > kMostRowsToTile) return;
    const size_t per_float = window.format == Format::kFloat32 ? 1 : 2;
    tile_ = (kTileFloats / window.n / kStrip + 1) * kStrip * per_float;
    fetches_ = window.n * kLanes / per_float / kStrip / calls + 1;
    near_ = kLine;
  }

  INLINE void move_to(size_t column) {
    column_ = column;
    if (column == tile_end_) ahead_ = Lookahead(window_, tile_end_ += tile_, tile_);
  }

  INLINE void fetch() { ahead_.step(fetches_); }

  INLINE void sort(size_t first, size_t count, Key* slots) {
    fetch();
    sorter(count, std::make_index_sequence<kRowBlock>{})(window_.rows + first, window_.format,
                                                         column_, near_, slots, extremes_);
  }

  INLINE void merge(SortPlan plan, Key* slots) {
    for (const SortStep* step = plan.steps; step != plan.steps + plan.count; ++step) {
      fetch();
      runner(*step, std::make_index_sequence<kMergeRadix>{})(*step, slots);
    }
  }

  bool saw_only_finite() const { return extremes_.finite(); }

 private:
  template <size_t... I>
  static INLINE auto sorter(size_t count, std::index_sequence<I...>) {
    static constexpr decltype(&sort_block<Key, 1>) kSort[] = {sort_block<Key, I + 1>...};
    return kSort[count - 1];
  }

  template <size_t... I>
  static INLINE auto runner(const SortStep& step, std::index_sequence<I...>) {
    static constexpr decltype(&run_step<Key, Task::kMerge, 1>) kRun[][kMergeRadix] = {
        {run_step<Key, Task::kMerge, I + 1>...}, {run_step<Key, Task::kClean, I + 1>...}};
    return kRun[step.kind][step.count - 1];
  }

  Window window_;
  size_t tile_ = 0, fetches_ = 0, near_ = columns_ahead(window_.n), column_ = 0, tile_end_ = 0;
  Lookahead ahead_;
  Extremes extremes_;
};

}  // namespace
}  // namespace fedserve
