// Where rows live, and how kernels get to see them.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "simd/kernels.h"

namespace fedserve {

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t unit) { return ceil_div(a, unit) * unit; }

// The first address at or after `from` that starts a cache line.
inline float* next_line(float* from) {
  return from + -reinterpret_cast<std::uintptr_t>(from) / sizeof(float) % kLine;
}

// A row that has spilled to disk is read from its file, so that it never becomes resident.
struct Row {
  const void* data;
  int file = -1;
  std::int64_t file_offset = 0;
  Format format = Format::kFloat32;
  size_t stride = 1;               // between the values of a float32 row
  const double* centre = nullptr;  // taken off a float64 row before it is rounded

  bool is_converted() const { return format != Format::kFloat32 || stride != 1; }
  bool is_staged() const { return file >= 0 || is_converted(); }
};

// Uninitialised floats that start on a cache line and have room to end on one. Aligned here
// because glibc's aligned allocations fragment the heap when they are made over and over.
class Scratch {
 public:
  explicit Scratch(size_t floats) : room_(new float[round_up(floats, kLine) + kLine]) {}
  float* data() const { return next_line(room_.get()); }

 private:
  std::unique_ptr<float[]> room_;
};

// One thread's view of some rows as windows. Contiguous float32 rows in memory are used in place.
// Others are staged in a bounded buffer, and so is a last partial line, padded with zeros.
class WindowReader {
 public:
  // `widest` is a whole number of tiles. With `halves`, rows of one half type stay in place.
  WindowReader(const Kernels* kernels, std::vector<Row> rows, size_t threads,
               size_t widest = SIZE_MAX, bool halves = false);

  // Calls visit(window, its first column) over [begin, end). Windows break only at whole tiles
  // from `begin` and before a partial line, so sums do not depend on where the rows live.
  template <class Visit>
  void for_each(size_t begin, size_t end, Visit visit) {
    const size_t whole = end - (end - begin) % kLine;
    while (begin < whole) {
      const size_t columns = whole - begin < width_ ? whole - begin : width_;
      visit(open(begin, columns, begin + columns == whole), begin);
      begin += columns;
    }
    if (whole < end) visit(open_padded(whole, end - whole), whole);
  }

 private:
  Window open(size_t begin, size_t columns, bool is_last);
  Window open_padded(size_t begin, size_t columns);
  void stage(const Row& row, size_t begin, size_t columns, float* to) const;

  const Kernels* kernels_;
  std::vector<Row> rows_;
  std::vector<const float*> pointers_;
  Format format_;
  size_t staged_, width_;
  Scratch staging_;
};

}  // namespace fedserve
