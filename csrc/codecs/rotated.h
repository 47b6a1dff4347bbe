// Random signs and a Hadamard transform make a block look Gaussian. It is then quantized on an
// even grid, and scaled so that the decoded block is right on average (Vargaftik et al.'s DRIVE
// and EDEN). A block is its bit planes, then one word: the scale in the high half, as an fp32 cut
// to 8 bits of mantissa and no sign, and the seed of the signs in the low half.
#pragma once

#include <math.h>

#include "codecs/planes.h"
#include "core/random.h"

namespace scrimp::SCRIMP_TARGET::rotated {

// The random signs, each as a float's sign bit.
struct Flips {
  Bits part[kParts];

  SCRIMP_DEVICE explicit Flips(uint32_t seed) {
    SCRIMP_FOR_PARTS (i) {
      const Bits mixed = element_numbers(i) * 0x9e3779b9u + (seed + 1) * 0x7feb352du;
      part[i] = (mixed ^ mixed >> 15) * 0x846ca68bu & 0x80000000u;
    }
  }

  SCRIMP_DEVICE Vec apply(Vec x, int i) const { return from_bits(bits_of(x) ^ part[i]); }
};

// The transform of half-integers is exact, so every back end gets the same bits.
template <class Fill>
SCRIMP_DEVICE void rotate_back(Tile& x, const uint8_t* record, int bits, Fill fill_levels,
                               const Flips& flips, uint32_t word) {
  const float scale = __builtin_bit_cast(float, word >> 16 << 15);
  hadamard_of_planes(x, record, bits, fill_levels,
                     [&](int i, Vec v) { return flips.apply(v * scale, i); });
}

SCRIMP_DEVICE void encode(const Tile& x, Tile& decoded, bool wants_decoded, int bits,
                          const Noise& noise, uint8_t* record) {
  float squares = tile_sum(x, [](Vec v) { return v * v; });
  const uint32_t seed = noise.word() & 0xffffu;
  const Flips flips(seed);
  // Far from 1 the squares overflow or vanish, so work on a multiple.
  const float boost = squares > 1e24f ? 0x1p-80f : squares < 1e-24f ? 0x1p80f : 1.f;
  if (boost != 1.f) squares = tile_sum(x, [=](Vec v) { return (v * boost) * (v * boost); });
  const bool is_zero = squares < 1e-36f;

  // Max's least-squares spacing of an even grid, in standard deviations.
  const float spacing = bits == 4 ? 0.3352f : bits == 2 ? 0.9957f : 1.5958f;
  const float step = spacing * sqrtf(squares), inverse = is_zero ? 0.f : 1.f / step;
  Tile turned;
  hadamard(turned, [&](int i) { return flips.apply(x.part[i] * boost * inverse, i); });
  float overlap;
  if (bits == 1) {
    store_signs(turned, record);
    overlap = 0.5f * tile_sum(turned, [](Vec v) { return magnitude(v); });
  } else {
    planes::store(turned, decoded, bits, record);
    SCRIMP_FOR_PARTS (i) turned.part[i] *= decoded.part[i];
    overlap = tile_sum(turned, [](Vec v) { return v; });
  }
  const float scale = is_zero ? 0.f : step / (spacing * spacing * overlap) / boost;
  const uint32_t rounded = (__builtin_bit_cast(uint32_t, scale) + 0x4000u) >> 15 << 16;
  const uint32_t word = (is_finite(scale) ? rounded : 0xff800000u) | seed;
  if (is_leader()) write(record + bits * planes::kPlaneBytes, word);
  const auto fill_levels = [&] {
    if (bits > 1) return;
    SCRIMP_FOR_PARTS (i) decoded.part[i] = turned.part[i] >= 0.f ? splat(0.5f) : splat(-0.5f);
  };
  if (wants_decoded) rotate_back(decoded, record, bits, fill_levels, flips, word);
}

SCRIMP_DEVICE void decode(Tile& x, int bits, const uint8_t* record) {
  const uint32_t word = read<uint32_t>(record + bits * planes::kPlaneBytes);
  rotate_back(x, record, bits, [&] { planes::load(x, bits, record); }, Flips(word & 0xffffu), word);
}

}  // namespace scrimp::SCRIMP_TARGET::rotated
