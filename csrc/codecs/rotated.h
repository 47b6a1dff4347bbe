// Random signs and a Hadamard transform make a block look Gaussian. It is then quantized on an
// even grid, and scaled so that the decoded block is right on average (Vargaftik et al.'s DRIVE
// and EDEN). A block is its bit planes, then one word: the scale in the high half, as an fp32 cut
// to 8 bits of mantissa and no sign, and the seed of the signs in the low half.
//
// A Balanced block keeps 4 bits of mantissa. The other 20 bits of its word are the seed, and they
// include the first of the row codes that codecs/balanced.h describes.
#pragma once

#include <math.h>

#include <type_traits>

#include "codecs/balanced.h"
#include "codecs/cases.h"
#include "codecs/planes.h"
#include "core/random.h"

namespace scrimp::SCRIMP_TARGET::rotated {

// The random signs of one part, each as a float's sign bit.
SCRIMP_DEVICE Bits flips_of(uint32_t seed, int part) {
  const Bits mixed = element_numbers<0x9e3779b9u>(part) + (seed + 1) * 0x7feb352du;
  return (mixed ^ mixed >> 15) * 0x846ca68bu & 0x80000000u;
}

SCRIMP_DEVICE Vec flipped(Vec x, Bits flips) { return from_bits(bits_of(x) ^ flips); }
SCRIMP_DEVICE uint32_t seed_mask(bool is_balanced) { return is_balanced ? 0xfffffu : 0xffffu; }
SCRIMP_DEVICE float scale_in(uint32_t word, uint32_t seed_mask) {
  return __builtin_bit_cast(float, (word & ~seed_mask) >> 1);
}

// Whether a specialised kernel knows that `bits` is 1, which spares compiling the other widths.
template <Format kKnown>
constexpr bool kHasOnePlane = kKnown == rotated_format(1) || kKnown == kWideBalanced;

template <Format kKnown>
constexpr bool kHasOneQuad = kKnown != kAnyFormat;

struct OneScale {
  float scale;

  SCRIMP_DEVICE OneScale(const balanced::BlockRows&, uint32_t, const uint8_t*, float scale)
      : scale(scale) {}
  SCRIMP_DEVICE float operator[](Part) const { return scale; }
};

// What each element is multiplied by. The general kernel takes a Rotated block for a single row.
template <Format kKnown>
using Scales = std::conditional_t<kFamilyOf<kKnown> == Format::kRotated, OneScale,
                                  balanced::RowFactors<kHasOneQuad<kKnown>>>;

// Encodes the parts of_part(i). If wanted, it calls take(i, part) with the negative of what the
// packet decodes to.
template <Format kKnown, class OfPart, class Take>
SCRIMP_DEVICE void encode(OfPart of_part, Format format, const balanced::BlockRows& rows,
                          const Noise& noise, uint8_t* record, bool wants_decoded, Take take) {
  const bool is_balanced = SCRIMP_IS(kKnown, format, Format::kBalanced);
  const int bits = plane_count(format);
  uint8_t* const trailer = record + bits * kPlaneBytes;
  const auto square = [](Vec v) { return v * v; };
  Tile x;
  TileSum sum;
  SCRIMP_FOR_PARTS (i) sum.add(i, square(x.part[i] = of_part(i)));
  float squares = sum.total(), shrink = 1.f;
  // Far from 1 the squares overflow or vanish, so work on a multiple.
  if (is_rare(squares > 1e24f || squares < 1e-24f)) {
    const float boost = squares > 1.f ? 0x1p-80f : 0x1p80f;
    shrink = squares > 1.f ? 0x1p80f : 0x1p-80f;
    SCRIMP_FOR_PARTS (i) x.part[i] *= boost;
    squares = tile_sum(x, square);
  }
  const bool is_zero = squares < 1e-36f;
  const uint32_t mask = seed_mask(is_balanced);
  uint32_t seed = noise.word() & mask;
  if (is_balanced) {
    seed = balanced::level_rows<kHasOneQuad<kKnown>>(x, squares, rows, trailer, code_words(format),
                                                     seed);
  }

  // Max's least-squares spacing of an even grid, in standard deviations.
  const float spacing = bits == 4 ? 0.3352f : bits == 2 ? 0.9957f : 1.5958f;
  const float step = spacing * sqrtf(squares), inverse = is_zero ? 0.f : 1.f / step;
  Bits flips[kParts];
  hadamard(x, [&](Part i) { return flipped(x.part[i] * inverse, flips[i] = flips_of(seed, i)); });
  TileSum products;
  Plane signs = {};
  Tile levels;
  if (kHasOnePlane<kKnown> || bits == 1) {
    signs = store_plane(record, [&](Part i) {
      const Vec turned = x.part[i];
      products.add(i, magnitude(turned));
      return turned >= 0.f;
    });
  } else {
    planes::store(x, levels, bits, record);
    SCRIMP_FOR_PARTS (i) products.add(i, x.part[i] * levels.part[i]);
  }
  const float overlap = products.total() * (bits == 1 ? 0.5f : 1.f);
  const float scale = is_zero ? 0.f : step / (spacing * spacing * overlap) * shrink;
  const uint32_t rounded = (2 * __builtin_bit_cast(uint32_t, scale) + (mask + 1) / 2) & ~mask;
  const uint32_t word = (is_finite(scale) ? rounded : 0xff800000u) | seed;
  if (is_leader()) write(trailer, word);
  if (!wants_decoded) return;
  Scales<kKnown> scales(rows, word, trailer, -scale_in(word, mask));
  const auto finish = [&](Part i, Vec v) { take(i, flipped(v * scales[i], flips[i])); };
  if (kHasOnePlane<kKnown> || bits == 1) return hadamard_of_plane(signs, finish);
  hadamard_of_planes(record, bits, [&](Tile& unpacked) { unpacked = levels; }, finish);
}

// The transform of half-integers is exact, so every back end gets the same bits.
template <Format kKnown, class Take>
SCRIMP_DEVICE void decode(Format format, const balanced::BlockRows& rows, const uint8_t* record,
                          Take take) {
  const bool is_balanced = SCRIMP_IS(kKnown, format, Format::kBalanced);
  const int bits = plane_count(format);
  const uint8_t* const trailer = record + bits * kPlaneBytes;
  const uint32_t word = read<uint32_t>(trailer), mask = seed_mask(is_balanced);
  Scales<kKnown> scales(rows, word, trailer, scale_in(word, mask));
  const auto finish = [&](Part i, Vec v) {
    take(i, flipped(v * scales[i], flips_of(word & mask, i)));
  };
  if (kHasOnePlane<kKnown> || bits == 1) return hadamard_of_plane(load_plane(record), finish);
  issue_loads();
  hadamard_of_planes(record, bits, [&](Tile& x) { planes::load(x, bits, record); }, finish);
}

}  // namespace scrimp::SCRIMP_TARGET::rotated
