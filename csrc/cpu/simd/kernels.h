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

constexpr size_t kCentreRows = 9;   // rows whose median is taken off all others before products
constexpr size_t kMeansAtOnce = 6;  // means that share a pass over a strip of columns
constexpr size_t kStrip = 4 * kLine;

enum class Format { kFloat32, kFloat16, kBfloat16, kFloat64 };

// A whole number of lines from each of n rows.
struct Window {
  const float* const* rows;
  size_t n;
  size_t columns;
  Format format = Format::kFloat32;  // or halves, for a kernel that says so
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

struct SortPlan {
  const SortStep* steps;
  size_t count;
};

struct RankRange {
  size_t start, stop;
};

// One pass of per-column order statistics. `out` holds a vector for each range, then one for
// `keep` if that is not zero, then one for `weights` if they are given.
struct OrderJob {
  SortPlan plan;  // what is left to do once each kRowBlock rows are sorted
  const RankRange* ranges;
  size_t range_count;
  size_t keep;
  const double* weights;
  float* const* out;
  // For the median alone, of shuffled rows: the groups in each half of them, and the plan that
  // sorts a block from each group. Zero otherwise.
  size_t groups;
  SortPlan half_plan;
  // Each two floats of a row or a result are one float64. Only `ranges` can be asked for.
  bool wide;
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

// Float32 products are added to 4 × 4 blocks of sums, stored block after block, down each column of
// blocks. With split = 0 the blocks are the upper triangle of all rows; otherwise rows before split
// against the rest.
struct PairJob {
  size_t split;
  Product product;
  double* sums;
  // If given, the window ends with kCentreRows more rows. Their median is taken off the others,
  // whose squared norms are then added here, in whole blocks.
  double* norms;
};

// out[k] is the window's last row, plus a weighted sum of the others' differences from it.
struct MeansJob {
  const float* weights;  // by batch of kMeansAtOnce results, then by row, then by result
  size_t count;
  float* const* out;
};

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
  // Each two floats of a row or the result are one float64.
  bool (*wide_weighted_sum)(Window, const double* weights, float* out);
  // Adds each row's product with `other` (with itself if that is null) to sums, in float64.
  void (*row_products)(Window, const float* other, Product, double* sums);
  // Scratch: kTile floats for each row in whole blocks; past a split, for one block only.
  void (*pair_products)(Window, const PairJob&, float* scratch);
  // Scratch: kStrip floats for each row.
  bool (*means)(Window, const MeansJob&, float* scratch);
  // Scratch: a line for each row, and for two more blocks of them.
  bool (*order_statistics)(Window, const OrderJob&, float* scratch);
  bool sorts_halves;  // whether it can read them, in a job without weights
  // These three take whole lines of columns. A `centre`, if given, is taken off float64 values.
  void (*to_float32)(const void* from, Format, const double* centre, size_t columns, float* to);
  void (*to_halves)(const float* from, Format, size_t columns, std::uint16_t* to);
  // Rows from columns of n adjacent values. Reads up to a line past each column's end.
  void (*transpose)(const float* from, size_t stride, size_t n, size_t columns, float* to,
                    size_t to_stride);
};

}  // namespace fedserve
