// The boundary between portable code and the kernels, which are compiled once per SIMD target.
// Only plain data crosses it: an inline function shared between the two sides could be linked as
// its AVX-512 copy and crash an older CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fedserve {

using std::size_t;

constexpr size_t kLine = 16;        // floats in a cache line; a multiple of every vector width
constexpr size_t kTile = 512;       // columns that are summed in lanes before a float64 total
constexpr size_t kPairBlock = 4;    // pairs are computed in blocks of 4 × 4 rows
constexpr size_t kRowBlock = 32;    // rows that one unrolled network sorts
constexpr size_t kMergeRadix = 16;  // rows that a merging step holds in registers
constexpr size_t kBlock = 64;       // quantised values that share a scale

static constexpr size_t block_bytes(int bits) { return 2 + kBlock * bits / 8; }

// A whole number of lines from each of n rows.
struct Window {
  const float* const* rows;
  size_t n;
  size_t columns;
};

// Part of a sorting network: the `count` slots first + i·stride. A merging step joins two sorted
// halves, and the slots of its second half start at `second`. The step is repeated, each time with
// `first` and `second` moved on by their shifts.
struct SortStep {
  enum Kind : std::uint16_t { kMerge, kClean } kind;
  std::uint16_t count;
  std::uint32_t first, second, stride;
  std::int32_t repeats = 1, first_shift = 0, second_shift = 0;
};

struct RankRange {
  size_t start, stop;
};

// One pass of per-column order statistics. `out` holds a vector for each range, then one for
// `keep` if that is not zero, then one for `weights` if they are given.
struct OrderJob {
  const SortStep* steps;  // what is left to do once each kRowBlock rows are sorted
  size_t step_count;
  const RankRange* ranges;
  size_t range_count;
  size_t keep;
  const double* weights;
  float* const* out;
};

// Rounds a step plus the last remainder to the nearest codes. Remainders are blocks of 8 bits.
struct QuantiseJob {
  const float* step;
  size_t count;
  const std::uint8_t* remainder;
  float* taken;  // the codes' values, in whole blocks
  std::uint8_t *codes, *next_remainder;
};

enum class Product { kDot, kDifference };  // Σ a·b or Σ (a − b)²

// A kernel that returns bool says whether all it read was finite. `scratch` is line-aligned.
struct Kernels {
  const char* name;
  void (*quantise)(QuantiseJob, int bits);
  // Of floats of 32 or 16 bits, or of blocks, whose scales must also be in range.
  bool (*decode)(const std::uint8_t* from, size_t count, int bits, float* out);
  // Reads every value and does next to nothing: the bitwise OR of them all.
  std::uint32_t (*read)(Window);
  bool (*all_finite)(Window);
  bool (*weighted_sum)(Window, const double* weights, float* out);
  // Adds each row's product with `other` (with itself if that is null) to sums, in float64.
  void (*row_products)(Window, const float* other, Product, double* sums);
  // Adds float32 products to 4 × 4 blocks of sums, stored block after block. With split = 0 the
  // blocks are the upper triangle of all rows; otherwise rows before split against the rest.
  // Scratch: kTile floats for each row, the rows rounded up to whole blocks.
  void (*pair_products)(Window, size_t split, Product, double* sums, float* scratch);
  // Scratch: a line for each row.
  bool (*order_statistics)(Window, const OrderJob&, float* scratch);
};

}  // namespace fedserve
