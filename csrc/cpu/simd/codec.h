// What uploads hold: float32, bfloat16, and the quantised blocks that fedserve/blocks.py defines.
// Every target gives the same bits.
#pragma once

#include "convert.h"

namespace fedserve {
namespace {

using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

constexpr size_t kBlockVectors = kBlock / kLanes;
constexpr std::uint16_t kSmallestScale = 0x0080, kLargestScale = 0x7bff;

struct Block {
  Floats part[kBlockVectors];
};

INLINE Ints load_codes(const std::uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

INLINE float from_bfloat16(std::uint32_t bits) {
  bits <<= 16;
  return load<float>(&bits);
}

template <int Bits>
INLINE Block decoded(const std::uint8_t* from) {
  const float scale = from_bfloat16(load<std::uint16_t>(from));
  auto scaled = [&](Ints codes) { return __builtin_convertvector(codes, Floats) * scale; };
  Block block;
  UNROLL for (size_t i = 0; i < kBlockVectors * Bits / 8; ++i) {
    const Ints codes = load_codes(from + 2 + i * kLanes);
    block.part[i] = scaled(Bits == 8 ? codes : ((codes & 15) ^ 8) - 8);
    if constexpr (Bits == 4) block.part[kBlockVectors / 2 + i] = scaled(codes >> 4);
  }
  return block;
}

// Compared as integers, so that NaN counts as the largest.
INLINE float largest_magnitude(const Block& block) {
  Ints most{};
  UNROLL for (Floats part : block.part) {
    const Ints magnitude = (Ints)part & 0x7fffffff;
    most = magnitude > most ? magnitude : most;
  }
  std::int32_t bits = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) bits = most[lane] > bits ? most[lane] : bits;
  return load<float>(&bits);
}

// To the nearest codes, whose values it returns.
template <int Bits>
INLINE Block encode(const Block& block, std::uint8_t* to) {
  constexpr float kMost = (1 << (Bits - 1)) - 1, kNoFraction = 0x1.8p23f;
  const float wanted = largest_magnitude(block) / kMost;
  const std::uint32_t above = (load<std::uint32_t>(&wanted) + 0xffff) >> 16;
  const std::uint16_t scale_bits = smaller(above < kSmallestScale ? kSmallestScale : above, 0x7fff);
  store(to, scale_bits);
  const float scale = from_bfloat16(scale_bits), inverse = 1 / scale;
  Block levels;
  UNROLL for (size_t i = 0; i < kBlockVectors; ++i) {
    const Floats level = block.part[i] * inverse;
    // The comparison takes out NaN, and keeps the product from fusing with the sum.
    levels.part[i] = ((level < kMost ? level : kMost) + kNoFraction) - kNoFraction;
  }
  auto codes = [&](size_t i) { return __builtin_convertvector(levels.part[i], Ints); };
  UNROLL for (size_t i = 0; i < kBlockVectors * Bits / 8; ++i) {
    Ints packed = codes(i);
    if constexpr (Bits == 4) packed = (packed & 15) | codes(kBlockVectors / 2 + i) * 16;
    store(to + 2 + i * kLanes, __builtin_convertvector(packed, Bytes));
  }
  UNROLL for (Floats& part : levels.part)
    part *= scale;
  return levels;
}

template <int Bits>
bool decode_blocks(const std::uint8_t* from, size_t count, float* out) {
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(out) % sizeof(Floats) == 0;
  bool is_good = true;
  for (size_t first = 0; first < count; first += kBlock, from += block_bytes(Bits)) {
    is_good &= load<std::uint16_t>(from) <= kLargestScale;
    const Block block = decoded<Bits>(from);
    if (is_aligned && count - first >= kBlock) {
      UNROLL for (size_t i = 0; i < kBlockVectors; ++i)
        emit(out + first + i * kLanes, block.part[i]);
    } else {
      __builtin_memcpy(out + first, &block, smaller(count - first, kBlock) * sizeof(float));
    }
  }
  return is_good;
}

template <int Bits>
bool decode_floats(const std::uint8_t* from, size_t count, float* out) {
  FiniteCheck check;
  size_t i = 0;
  auto one_by_one = [&](size_t stop) {
    for (; i < stop; ++i) {
      const std::uint8_t* at = from + i * Bits / 8;
      out[i] = Bits == 32 ? load<float>(at) : from_bfloat16(load<std::uint16_t>(at));
      check.add(Floats{out[i]});
    }
  };
  one_by_one(smaller(count, -reinterpret_cast<std::uintptr_t>(out) / sizeof(float) % kLine));
  for (; i + kLanes <= count; i += kLanes) {
    const Floats values = Bits == 32 ? load(from + 4 * i) : load_bfloat16(from + 2 * i);
    check.add(values);
    emit(out + i, values);
  }
  one_by_one(count);
  return check.passed();
}

bool decode(const std::uint8_t* from, size_t count, int bits, float* out) {
  const auto as_bits = bits == 32   ? decode_floats<32>
                       : bits == 16 ? decode_floats<16>
                       : bits == 8  ? decode_blocks<8>
                                    : decode_blocks<4>;
  const bool is_good = as_bits(from, count, out);
  finish_emitting();
  return is_good;
}

template <int Bits>
void quantise_as(QuantiseJob job) {
  for (size_t first = 0; first < job.count; first += kBlock) {
    const size_t index = first / kBlock, bytes = smaller(job.count - first, kBlock) * sizeof(float);
    Block wanted = decoded<8>(job.remainder + index * block_bytes(8)), step{};
    if (bytes == sizeof step) {
      UNROLL for (size_t i = 0; i < kBlockVectors; ++i)
        wanted.part[i] += load(job.step + first + i * kLanes);
    } else {
      __builtin_memcpy(&step, job.step + first, bytes);
      UNROLL for (size_t i = 0; i < kBlockVectors; ++i)
        wanted.part[i] += step.part[i];
    }
    const Block taken = encode<Bits>(wanted, job.codes + index * block_bytes(Bits));
    UNROLL for (size_t i = 0; i < kBlockVectors; ++i) {
      store(job.taken + first + i * kLanes, taken.part[i]);
      wanted.part[i] -= taken.part[i];
    }
    encode<8>(wanted, job.next_remainder + index * block_bytes(8));
  }
}

void quantise(QuantiseJob job, int bits) { bits == 8 ? quantise_as<8>(job) : quantise_as<4>(job); }

}  // namespace
}  // namespace fedserve
