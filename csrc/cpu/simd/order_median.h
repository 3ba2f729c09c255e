// A shortcut to the median of many rows. Of a random group of up to 64, the median of all rows
// almost always lies within the middle 32, so only those are merged further. Whether it did is
// checked, so the result is exact or there is none.
#pragma once

#include "order_blocks.h"

namespace fedserve {
namespace {

// The middle block of the merge of two sorted blocks: Batcher's, from the even and the odd ranks.
template <class Key>
__attribute__((noinline)) void merge_middle(const Key* a, const Key* b, Key* middle) {
  constexpr size_t kHalf = kRowBlock / 2, kDropped = kHalf / 2;
  Key merged[2][kRowBlock];
  UNROLL for (size_t odd = 0; odd < 2; ++odd) {
    UNROLL for (size_t i = 0; i < kHalf; ++i)
      merged[odd][i] = a[2 * i + odd], merged[odd][kHalf + i] = b[2 * i + odd];
    apply_network<Task::kMergeBlock>(merged[odd]);
  }
  UNROLL for (size_t i = kDropped; i < kDropped + kHalf; ++i) {
    *middle++ = higher(merged[1][i - 1], merged[0][i]);
    *middle++ = lower(merged[1][i], merged[0][i + 1]);
  }
}

// The key at `rank` among two sorted lists of `count` each. Each is preceded by the least key.
template <class Key>
INLINE Key ranked_among(const Key* a, const Key* b, std::ptrdiff_t count, std::ptrdiff_t rank) {
  const std::ptrdiff_t fewest = rank < count ? 0 : rank + 1 - count, most = rank + 1 - fewest;
  Key found = higher(a[most - 1], b[rank - most]);
  _Pragma("GCC unroll 4") for (std::ptrdiff_t from_a = fewest; from_a < most; ++from_a) found =
      lower(found, higher(a[from_a - 1], b[rank - from_a]));
  return found;
}

template <class Key>
class MedianShortcut {
 public:
  static size_t calls(const OrderJob& job) { return 6 * job.groups + 2 * job.half_plan.count; }

  MedianShortcut(const OrderJob& job, size_t n) : job_(job) {
    if (!job.groups) return;
    const size_t blocks = 4 * job.groups;
    size_ = n / blocks, longer_ = n % blocks;
    const size_t padding = longer_ * margin(size_ + 1) + (blocks - longer_) * margin(size_);
    rank_ = (n - 1) / 2 + padding - blocks * kRowBlock / 4;
    for (auto& pair : padded_)
      for (auto& block : pair)
        for (size_t i = 0; i < kRowBlock; ++i) block[i] = extreme(i >= kRowBlock / 2);
  }

  // The keys at ranks (n − 1) / 2 and the next, unless one of them was dropped in some lane.
  INLINE bool find(BlockSorter<Key>& sorter, Key* slots, Key (&middle)[2]) {
    const size_t count = job_.groups * kRowBlock;
    Key* const halves[] = {slots + 1, slots + count + 2};
    Key floor = extreme(false), ceiling = extreme(true);
    size_t row = 0, block = 0;
    for (Key* half : halves) {
      half[-1] = extreme(false);
      for (Key* kept = half; kept != half + count; kept += kRowBlock) {
        Key* sorted[2];
        for (size_t side = 0; side < 2; ++side) {
          const size_t longer = block++ < longer_, size = size_ + longer;
          sorted[side] = padded_[longer][side];
          sorter.sort(row, size, sorted[side] + margin(size));
          row += size;
        }
        sorter.fetch();
        merge_middle(sorted[0], sorted[1], kept);
        floor = higher(floor, kept[0]), ceiling = lower(ceiling, kept[kRowBlock - 1]);
      }
      sorter.merge(job_.half_plan, half);
    }
    for (size_t i = 0; i < 2; ++i) middle[i] = ranked_among(halves[0], halves[1], count, rank_ + i);
    return all_zero((Ints)((middle[0] < floor) | (middle[1] > ceiling)));
  }

 private:
  // A short block lies between as many least keys as greatest, give or take one.
  static size_t margin(size_t size) { return (kRowBlock - size) / 2; }

  static INLINE Key extreme(bool greatest) {
    if constexpr (kIsWide<Key>)
      return Key{} + (greatest ? __builtin_inf() : -__builtin_inf());
    else
      return Key{} + (greatest ? INT32_MAX : INT32_MIN);
  }

  const OrderJob& job_;
  size_t size_ = 0, longer_ = 0, rank_ = 0;  // `longer_` blocks have one more row than `size_`
  Key padded_[2][2][kRowBlock];
};

}  // namespace
}  // namespace fedserve
