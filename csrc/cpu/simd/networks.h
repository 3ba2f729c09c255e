// Comparator networks, generated at compile time and unrolled over registers. Each lane is sorted
// on its own. A network for fewer than 2^k values is the full one without the comparators that
// touch the missing values, which behave as +infinity.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

struct Network {
  size_t size = 0;
  unsigned char low[192] = {}, high[192] = {};  // sorting kRowBlock values takes 191

  constexpr void add(size_t a, size_t b, size_t count) {
    if (b < count) low[size] = a, high[size++] = b;
  }

  // Batcher's odd-even merge of the two sorted halves of [first, first + span).
  constexpr void merge(size_t first, size_t span, size_t count, size_t stride = 1) {
    if (2 * stride >= span) return add(first, first + stride, count);
    merge(first, span, count, 2 * stride);
    merge(first + stride, span, count, 2 * stride);
    for (size_t i = first + stride; i + stride < first + span; i += 2 * stride)
      add(i, i + stride, count);
  }

  constexpr void sort(size_t first, size_t span, size_t count) {
    if (first + 1 >= count || span == 1) return;
    sort(first, span / 2, count);
    sort(first + span / 2, span / 2, count);
    if (first + span / 2 < count) merge(first, span, count);
  }

  // The half-cleaners that sort a bitonic sequence.
  constexpr void clean(size_t span, size_t count) {
    for (size_t gap = span / 2; gap; gap /= 2)
      for (size_t i = 0; i < span; ++i)
        if (!(i & gap)) add(i, i + gap, count);
  }

  // The same network with independent comparators side by side, which keeps every port busy.
  constexpr Network in_layers() const {
    size_t layer[192] = {}, depth[kRowBlock] = {};
    for (size_t i = 0; i < size; ++i) {
      layer[i] = depth[low[i]] > depth[high[i]] ? depth[low[i]] : depth[high[i]];
      depth[low[i]] = depth[high[i]] = layer[i] + 1;
    }
    Network ordered;
    for (size_t next = 0; ordered.size < size; ++next)
      for (size_t i = 0; i < size; ++i)
        if (layer[i] == next) ordered.add(low[i], high[i], kRowBlock);
    return ordered;
  }
};

enum class Task { kSort, kMerge, kClean, kMergeBlock };

constexpr Network make_network(Task task, size_t count) {
  Network network;
  if (task == Task::kSort) network.sort(0, kRowBlock, count);
  if (task == Task::kMerge) network.merge(0, kMergeRadix, count);
  if (task == Task::kClean) network.clean(kMergeRadix, count);
  if (task == Task::kMergeBlock) network.merge(0, kRowBlock, count);
  return network.in_layers();
}

template <Task What, size_t Count>
constexpr Network kNetwork = make_network(What, Count);

// Maps floats to integers of the same order, and back. Integer comparisons are faster, order −0
// before +0, and carry NaN to the ends instead of losing it.
INLINE Ints flip_negative(Ints bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

INLINE Floats value(Ints key) { return (Floats)flip_negative(key); }

// Float64 values are their own keys, since few targets have a minimum of 64-bit integers.
INLINE Doubles value(Doubles key) { return key; }

template <class Key>
INLINE Key lower(Key a, Key b) {
  return a < b ? a : b;
}

template <class Key>
INLINE Key higher(Key a, Key b) {
  return a > b ? a : b;
}

INLINE void exchange(Doubles& a, Doubles& b) {
  const Doubles low = lower(a, b);
  b = higher(a, b);
  a = low;
}

INLINE void exchange(Ints& a, Ints& b) {
  const Ints low = lower(a, b);
#if defined(FEDSERVE_XOR_MAXIMUM)
  // a ^ b ^ low. Intel has one port for 512-bit minimum and maximum but two for logic; on AMD,
  // which has more for both, the longer chain only costs time.
  b = (Ints)_mm512_ternarylogic_epi32((__m512i)b, (__m512i)a, (__m512i)low, 0x96);
#else
  b = higher(a, b);
#endif
  a = low;
}

// Calls tick(0) to tick(Count − 1) at even intervals: prefetches in a burst would stall.
template <Task What, class Key, size_t Count, class Tick>
INLINE void apply_network(Key (&keys)[Count], Tick tick) {
  constexpr const Network& network = kNetwork<What, Count>;
  constexpr size_t kSize = network.size;
  tick(0);
  _Pragma("GCC unroll 192") for (size_t i = 0; i != kSize; ++i) {
    exchange(keys[network.low[i]], keys[network.high[i]]);
    const size_t due = (i + 1) * (Count - 1) / kSize;
    if (due != i * (Count - 1) / kSize) tick(due);
  }
}

template <Task What, class Key, size_t Count>
INLINE void apply_network(Key (&keys)[Count]) {
  apply_network<What>(keys, [](size_t) {});
}

}  // namespace
}  // namespace fedserve
