// Rows of other types and layouts to float32, and results back.
#pragma once

#include "vector.h"

namespace fedserve {
namespace {

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

INLINE Words load_halves(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

INLINE Floats load_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#else
  const Ints half = (Ints)load_halves(from), size = half & 0x7fff;
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Ints finite = size < 0x0400 ? subnormal : normal;
  return (Floats)((Words)(size < 0x7c00 ? finite : normal | 0x7f800000) | (Words)(half ^ size)
                                                                              << 16);
#endif
}

INLINE Floats load_bfloat16(const void* from) { return (Floats)(load_halves(from) << 16); }

// Drops the low `Dropped` bits, rounding to the nearest and ties to even.
template <int Dropped>
INLINE Words rounded(Words bits) {
  return (bits + ((1 << (Dropped - 1)) - 1) + (bits >> Dropped & 1)) >> Dropped;
}

INLINE Halves to_float16(Floats value) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words size = (Words)value & 0x7fffffff, normal = rounded<13>(size - ((127 - 15) << 23));
  // Beside a half, float32's last place is float16's smallest value.
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
  const Words half = (Floats)size < 0x1p-14f ? subnormal
                     : normal < 0x7c00       ? normal
                                             : Words{} + 0x7c00;
  const Words nan = (Words)(value != value) & 0x0200;
  return __builtin_convertvector(half | nan | ((Words)value ^ size) >> 16, Halves);
#endif
}

INLINE Halves to_bfloat16(Floats value) {
  return __builtin_convertvector(value == value ? rounded<16>((Words)value) : Words{} + 0x7fc0,
                                 Halves);
}

// Fetches the run of columns that will be asked for next.
template <class Value, class Read>
INLINE void convert(const void* values, size_t columns, float* to, Read read) {
  const Value* from = static_cast<const Value*>(values);
  constexpr size_t kInLine = kLine * sizeof(float) / sizeof(Value);
  _Pragma("GCC unroll 2") for (size_t column = 0; column < columns; column += kLanes) {
    UNROLL for (size_t i = 0; i < kLanes; i += kInLine)
      if (column % kInLine == 0) prefetch<2>(from, columns + column + i + kInLine - 1);
    store(to + column, read(from + column, column));
  }
}

void to_float32(const void* from, Format format, const double* centre, size_t columns, float* to) {
  auto wide = [](const double* at) {
    return Wide{load<Doubles>(at), load<Doubles>(at + kLanes / 2)};
  };
  if (format == Format::kFloat16)
    convert<std::uint16_t>(from, columns, to, [](auto at, size_t) { return load_float16(at); });
  else if (format == Format::kBfloat16)
    convert<std::uint16_t>(from, columns, to, [](auto at, size_t) { return load_bfloat16(at); });
  else if (!centre)
    convert<double>(from, columns, to, [&](auto at, size_t) { return narrow(wide(at)); });
  else
    convert<double>(from, columns, to, [&](auto at, size_t column) {
      return narrow(wide(at) - wide(centre + column));
    });
}

void to_halves(const float* from, Format format, size_t columns, std::uint16_t* to) {
  for (size_t column = 0; column < columns; column += kLanes) {
    const Floats value = load(from + column);
    store(to + column, format == Format::kFloat16 ? to_float16(value) : to_bfloat16(value));
  }
}

// One round of a transposition: it trades a bit of the lane for the bit `Gap` of the vector.
template <size_t Unit, size_t Span, size_t Gap>
INLINE void unzip_all(Floats (&square)[kLanes]) {
  UNROLL for (size_t i = 0; i < kLanes; ++i) {
    if (i & Gap) continue;
    const Floats a = square[i], b = square[i + Gap];
    square[i] = unzip<Unit, Span, 0>(a, b), square[i + Gap] = unzip<Unit, Span, 1>(a, b);
  }
}

void transpose(const float* from, size_t stride, size_t n, size_t columns, float* to,
               size_t to_stride) {
  const size_t ahead = smaller(columns, 4 * kLine) * stride;
  for (size_t column = 0; column < columns; column += kLanes)
    for (size_t first = 0; first < n; first += kLanes) {
      const float* corner = opaque(from + column * stride + first);
      Floats square[kLanes];
      UNROLL for (size_t i = 0; i < kLanes; ++i) {
        prefetch<2>(corner, i * stride + ahead);
        square[i] = load(corner + i * stride);
      }
      unzip_all<1, 4, 1>(square), unzip_all<1, 4, 2>(square);
      if constexpr (kLanes > 4) unzip_all<4, kLanes, 4>(square);
      if constexpr (kLanes > 8) unzip_all<4, kLanes, 8>(square);
      float* row = opaque(to + first * to_stride + column);
      UNROLL for (size_t i = 0; i < kLanes; ++i)
        if (first + i < n) store(row + i * to_stride, square[i]);
    }
}

}  // namespace
}  // namespace fedserve
