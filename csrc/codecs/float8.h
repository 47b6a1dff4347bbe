// An element is a byte: its sign, then five bits of exponent and two of mantissa, rounded at
// random. The exponents count up from a base that puts the block's largest magnitude at the top.
// A block is that base as a word, then the bytes. A partial block ends after its last whole word.
#pragma once

#include "core/random.h"

namespace scrimp::SCRIMP_TARGET::float8 {

// A level is an fp32 with no sign, cut to two bits of mantissa.
constexpr uint32_t kCutBits = 21, kTopCode = 127, kInfinity = 0x7f800000u >> kCutBits;

SCRIMP_DEVICE Block bytes_of(Block block) { return {0, (block.count + 3) & ~3}; }

// Turns a tile of codes into what they stand for.
SCRIMP_DEVICE void expand(Tile& x, uint32_t base) {
  SCRIMP_FOR_PARTS (i) {
    const Bits code = to_integer(x.part[i]), size = code & kTopCode;
    x.part[i] = size == 0u ? splat(0.f) : from_bits((size + base) << kCutBits | code >> 7 << 31);
  }
}

SCRIMP_DEVICE void encode(const Tile& x, Tile& decoded, const Noise& noise, uint8_t* record,
                          Block block) {
  Bits levels[kParts];
  SCRIMP_FOR_PARTS (i) {
    const Vec size = magnitude(x.part[i]);
    const Bits rounded = (bits_of(size) + (noise.mixed_bits(i) >> (32 - kCutBits))) >> kCutBits;
    // Chance never makes an infinity, and the cut never makes one of a NaN.
    const Bits unusual = size == size ? Bits{} + kInfinity : Bits{} + (kInfinity + 2);
    levels[i] = size <= FLT_MAX ? smaller(rounded, Bits{} + (kInfinity - 1)) : unusual;
  }
  const uint32_t top = tile_max([&](Part i) { return levels[i]; });
  const uint32_t base = top > kTopCode ? top - kTopCode : 0;
  SCRIMP_FOR_PARTS (i) {
    const Bits size = larger(levels[i], Bits{} + base) - base;
    decoded.part[i] = to_float(size | bits_of(x.part[i]) >> 31 << 7);
  }
  if (is_leader()) write(record, base);
  store_integers(decoded, record + 4, bytes_of(block));
  expand(decoded, base);
}

SCRIMP_DEVICE void decode(Tile& x, const uint8_t* record, Block block) {
  load_integers(x, record + 4, bytes_of(block));
  expand(x, read<uint32_t>(record));
}

}  // namespace scrimp::SCRIMP_TARGET::float8
