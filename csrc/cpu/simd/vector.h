// Vectors as wide as the target's registers. Everything here has internal linkage.
#pragma once

#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace fedserve {
namespace {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t kRegisters = 32;
#else
constexpr size_t kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using HalfFloats = float __attribute__((vector_size(2 * kLanes)));

constexpr size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The lanes of one Floats, in float64.
struct Wide {
  Doubles low, high;
};

INLINE Wide operator+(Wide a, Wide b) { return {a.low + b.low, a.high + b.high}; }
INLINE Wide operator-(Wide a, Wide b) { return {a.low - b.low, a.high - b.high}; }
INLINE Wide operator*(Wide a, Wide b) { return {a.low * b.low, a.high * b.high}; }
INLINE Wide operator*(Wide a, double b) { return {a.low * b, a.high * b}; }

// GCC splits the generic conversion into narrower ones.
INLINE Doubles widen(HalfFloats value) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, value);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(value);
#else
  return __builtin_convertvector(value, Doubles);
#endif
}

INLINE Wide load_wide(const float* from) {
  return {widen(load<HalfFloats>(from)), widen(load<HalfFloats>(from + kLanes / 2))};
}

INLINE Wide widen(Floats value) {
  float lanes[kLanes];
  store(lanes, value);
  return load_wide(lanes);
}

INLINE void store_narrow(float* to, Wide value) {
  store(to, __builtin_convertvector(value.low, HalfFloats));
  store(to + kLanes / 2, __builtin_convertvector(value.high, HalfFloats));
}

INLINE double total(Wide value) {
  Doubles both = value.low + value.high;
  double sum = 0;
  UNROLL for (size_t lane = 0; lane < kLanes / 2; ++lane) sum += both[lane];
  return sum;
}

INLINE std::uint32_t any_bits(Ints value) {
  std::int32_t bits = 0;
  UNROLL for (size_t lane = 0; lane < kLanes; ++lane) bits |= value[lane];
  return bits;
}

// Notes NaN and infinity, the only values for which x − x is not zero.
struct FiniteCheck {
  Ints seen{};
  INLINE void add(Floats value) { seen |= (Ints)(value - value); }
  INLINE void add(Wide value) {
    seen |= (Ints)(value.low - value.low) | (Ints)(value.high - value.high);
  }
  INLINE bool passed() const { return any_bits(seen) == 0; }
};

// The address may lie past the row's end, so it is never formed as a pointer into the row.
template <int Locality = 3>
INLINE void prefetch(const float* row, size_t column) {
  auto address = reinterpret_cast<std::uintptr_t>(row) + column * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

// Fetches the next tile, row by row, a little at a time while this one is computed. Hardware
// prefetchers follow only a few rows at once, and rest while a kernel works from its cache.
class Lookahead {
 public:
  static constexpr size_t kLines = 4;  // fetched by one step

  Lookahead(Window window, size_t begin, size_t width)
      : row_(window.rows), last_(window.rows + window.n), begin_(begin), end_(begin + width),
        column_(begin) {}

  INLINE void step() {
    if (row_ == last_) return;
    UNROLL for (size_t line = 0; line < kLines; ++line) prefetch<2>(*row_, column_ + line * kLine);
    column_ += kLines * kLine;
    if (column_ >= end_) column_ = begin_, ++row_;
  }

 private:
  const float *const *row_, *const *last_;
  size_t begin_, end_, column_;
};

}  // namespace
}  // namespace fedserve
