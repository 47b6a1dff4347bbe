// The CPU's vectors, for the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SCRIMP_DEVICE inline __attribute__((always_inline))
#define SCRIMP_UNROLL _Pragma("GCC unroll 16")
// Unrolling keeps a tile in registers where it fits. Elsewhere it only adds spills.
#if defined(__AVX512F__)
#define SCRIMP_UNROLL_PARTS SCRIMP_UNROLL
#else
#define SCRIMP_UNROLL_PARTS _Pragma("GCC unroll 4")
#endif

namespace scrimp::SCRIMP_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Chars = uint8_t __attribute__((vector_size(kLanes)));

template <class T>
SCRIMP_DEVICE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
SCRIMP_DEVICE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting keeps the sign of a zero, which adding would lose.
SCRIMP_DEVICE Vec splat(float x) { return x - Vec{}; }
SCRIMP_DEVICE Bits bits_of(Vec x) { return (Bits)x; }
SCRIMP_DEVICE Vec from_bits(Bits x) { return (Vec)x; }
// Both conversions need values in [0, 2^31).
SCRIMP_DEVICE Vec to_float(Bits x) { return __builtin_convertvector((Ints)x, Vec); }
SCRIMP_DEVICE Bits to_integer(Vec x) { return (Bits) __builtin_convertvector(x, Ints); }

SCRIMP_DEVICE Bits lane_numbers() {
  alignas(64) static constexpr uint32_t kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                      8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits>(kNumbers);
}

SCRIMP_DEVICE Vec root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// a + b * sign. The product is exact, so here a fused multiply-add changes no bit.
SCRIMP_DEVICE Vec add_signed(Vec a, Vec b, Vec sign) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(b, sign, a);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(b, sign, a);
#else
  return a + b * sign;
#endif
}

// Bit i is set where lane i is >= 0.
SCRIMP_DEVICE uint32_t non_negative_lanes(Vec x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Vec{}, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(x >= 0.f));
#elif defined(__x86_64__)
  return _mm_movemask_ps((Vec)(x >= 0.f));
#else
  const Bits weights = (Bits)(x >= 0.f) & (1u << lane_numbers());
  return weights[0] | weights[1] | weights[2] | weights[3];
#endif
}

// Bit i is set where lane i has this bit.
SCRIMP_DEVICE uint32_t lanes_with(Bits x, int bit) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)x, _mm512_set1_epi32(1 << bit));
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(x << (31 - bit)));
#else
  return non_negative_lanes((Vec)((x & 1u << bit) == 0));
#endif
}

// Lane i takes `set` where bit i of the mask is set.
SCRIMP_DEVICE Vec choose_by_mask(uint32_t mask, Vec set, Vec clear) {
#if defined(__AVX512F__)
  return _mm512_mask_blend_ps(static_cast<__mmask16>(mask), clear, set);
#else
  return (mask & (1u << lane_numbers())) != 0 ? set : clear;
#endif
}

// GCC widens and narrows generic vectors piecemeal, so x86 names the one instruction.
SCRIMP_DEVICE Bits widen(Shorts x) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

SCRIMP_DEVICE Bits widen(Chars x) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)x);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(&x)));
#else
  return widen(__builtin_convertvector(x, Shorts));
#endif
}

// Both need values that fit the narrower type.
SCRIMP_DEVICE Shorts to_shorts(Bits x) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)x);
#elif defined(__AVX2__)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

SCRIMP_DEVICE Chars to_chars(Bits x) {
#if defined(__AVX512F__)
  return (Chars)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x);
#elif defined(__AVX2__)
  const __m128i packed = _mm_packus_epi16((__m128i)to_shorts(x), _mm_setzero_si128());
  return read<Chars>(&packed);
#else
  return __builtin_convertvector(to_shorts(x), Chars);
#endif
}

// Lane i of the result is lane i ^ kDistance of x.
template <int kDistance, class V>
SCRIMP_DEVICE V swap_lanes(V x) {
#if defined(__clang__)
  V swapped;
  for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ kDistance];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ kDistance);
#endif
}

// Leaves the combination of all lanes in every lane.
template <int kDistance = kLanes / 2, class V, class Combine>
SCRIMP_DEVICE V across_lanes(V x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    return across_lanes<kDistance / 2>(combine(x, swap_lanes<kDistance>(x)), combine);
  }
}

}  // namespace scrimp::SCRIMP_TARGET
