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

// A load that the compiler may not repeat for each use: an unaligned one touches two lines.
template <class Vector = Floats>
INLINE Vector load_once(const void* from) {
  Vector value = load<Vector>(from);
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Keeps the compiler from hoisting dozens of derived addresses out of a loop, only to spill them.
template <class Value>
INLINE Value opaque(Value value) {
  asm volatile("" : "+r"(value));
  return value;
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
#if defined(__AVX512F__)
  return {widen(load<HalfFloats>(&value)), widen(_mm512_maskz_extractf32x8_ps(0xff, value, 1))};
#elif defined(__AVX2__)
  return {widen(_mm256_castps256_ps128(value)), widen(_mm256_extractf128_ps(value, 1))};
#else
  return {widen(HalfFloats{value[0], value[1]}), widen(HalfFloats{value[2], value[3]})};
#endif
}

INLINE Floats narrow(Wide value) {
  const auto low = __builtin_convertvector(value.low, HalfFloats);
  const auto high = __builtin_convertvector(value.high, HalfFloats);
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(high, low);
#else
  return Floats{low[0], low[1], high[0], high[1]};
#endif
}

template <size_t Unit, size_t Span, size_t Odd, size_t... Lane>
INLINE Floats unzip(Floats a, Floats b, std::index_sequence<Lane...>) {
  constexpr auto source = [](size_t lane) {
    const size_t place = lane % (Span / 2), from_b = lane % Span / (Span / 2);
    return int(from_b * kLanes + lane / Span * Span + (place / Unit * 2 + Odd) * Unit +
               place % Unit);
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(Lane)...});
#endif
}

// Within each run of `Span` lanes, the even or the odd units of a, then those of b. Shuffles inside
// runs of four lanes, and of whole such runs, are the cheap ones.
template <size_t Unit, size_t Span, size_t Odd>
INLINE Floats unzip(Floats a, Floats b) {
  return unzip<Unit, Span, Odd>(a, b, std::make_index_sequence<kLanes>{});
}

// Stores a result past the caches, which spares reading the line first and evicts no rows.
INLINE void emit(float* aligned, Floats value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(aligned, value);
#elif defined(__AVX2__)
  _mm256_stream_ps(aligned, value);
#else
  store(aligned, value);
#endif
}

// Makes what was emitted visible to other threads.
INLINE void finish_emitting() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

INLINE void emit(float* aligned, Wide value) { emit(aligned, narrow(value)); }
INLINE void emit(float* aligned, Doubles value) { emit(aligned, (Floats)value); }

INLINE double total(Wide value) {
  Doubles both = value.low + value.high;
  double sum = 0;
  UNROLL for (size_t lane = 0; lane < kLanes / 2; ++lane)
    sum += both[lane];
  return sum;
}

INLINE std::uint32_t any_bits(Ints value) {
  std::int32_t bits = 0;
  UNROLL for (size_t lane = 0; lane < kLanes; ++lane)
    bits |= value[lane];
  return bits;
}

INLINE bool all_zero(Ints value) {
#if defined(__AVX512F__)
  return !_mm512_test_epi32_mask((__m512i)value, (__m512i)value);
#else
  return !any_bits(value);
#endif
}

// Notes NaN and infinity, the only values for which x − x is not zero.
struct FiniteCheck {
  Ints seen{};
  INLINE void add(Floats value) { seen |= (Ints)(value - value); }
  INLINE void add(Doubles value) { seen |= (Ints)(value - value); }
  INLINE bool passed() const { return all_zero(seen); }
};

// How many columns ahead to fetch when n rows are read side by side: enough lines in flight to
// cover memory's latency, and few enough to stay in the first-level cache.
constexpr size_t columns_ahead(size_t n) {
  return n < 128 ? smaller(256 / n, 16) * kLine : 2 * kLine;
}

// The address may lie past the row's end, so it is never formed as a pointer into the row.
template <int Locality = 3, class Value>
INLINE void prefetch(const Value* row, size_t column) {
  auto address = reinterpret_cast<std::uintptr_t>(row) + column * sizeof(Value);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
  asm volatile("");  // or GCC deletes calls to a function that only prefetches
}

// Two halves take the room of a float.
INLINE size_t floats_before(size_t column, Format format) {
  return format == Format::kFloat32 ? column : column / 2;
}

// Fetches the next tile, row by row, a little at a time while this one is computed. Hardware
// prefetchers follow only a few rows at once, and rest while a kernel works from its cache.
class Lookahead {
 public:
  static constexpr size_t kLines = 4;  // fetched by one step

  Lookahead(Window window, size_t begin, size_t width)
      : row_(window.rows),
        last_(window.rows + window.n),
        begin_(floats_before(begin, window.format)),
        end_(floats_before(begin + width, window.format)),
        column_(begin_) {}

  INLINE void step(size_t times) {
    for (; times && row_ != last_; --times) {
      UNROLL for (size_t line = 0; line < kLines; ++line)
        prefetch<2>(*row_, column_ + (line + 1) * kLine - 1);  // where an unaligned load ends
      column_ += kLines * kLine;
      if (column_ >= end_) column_ = begin_, ++row_;
    }
  }

 private:
  const float *const *row_, *const *last_;
  size_t begin_, end_, column_;
};

}  // namespace
}  // namespace fedserve
