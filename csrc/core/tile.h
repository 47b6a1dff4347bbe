// What the maths is written in. Include cpu_tile.h or cuda_tile.cuh first; each defines:
//
//   Vec, Bits           floats and uint32s with C's operators: a vector, or one lane's scalar
//   Tile                a block of fp32 values, as kParts Vecs
//   element_numbers(i)  where in the block the elements of part i lie
//   is_leader()         true for one of the threads that share a tile
//   Lookahead           fetch(i), called for each part, asks memory for a later block of an array
//   load_floats         fp32, bf16 or fp16 to a tile; elements past the block's count are zero
//   Loaded              the same for reading only, which can save a copy: loaded[i] is part i
//   store_floats        the reverse, rounding to nearest; writes only the block's count
//   tile_sum(x, term)   the sum of term(element), in an order fixed for each back end
//   tile_max(of_part)   the largest of the integers of_part(i)
//   hadamard(x, of_part)   the Walsh-Hadamard transform of of_part(i), unscaled, in natural order
//   hadamard_of_planes(x, planes, bits, fill, finish)   finish(i, part) of the transform of the
//                       half-integers in codecs/planes.h. fill() puts those in x, and is called
//                       only by a back end that cannot go faster from the planes themselves
//   store_signs         one bit for each element >= 0, little-endian; returns how many are set
//   store_plane         the same for one bit of each element's integer
//   load_signs          one of two values for each bit
//   load_bytes, store_bytes   128 bytes, as the integers of half a tile
//   largest_magnitudes  of each group of kGroup elements; a NaN counts as the largest
//   load_scales, store_scales   one fp32 for each group
//   plane_flags(plane, i)   all ones for each element of part i whose bit is set, else zero
//   rounded_to          what a value becomes when it is stored in a float format
//   load_integers, store_integers   bools (as uint8) or int64s in [0, 2^24], as a tile
#pragma once

#include <cfloat>

#include "core/chunks.h"

#define SCRIMP_FOR_PARTS(i) \
  SCRIMP_UNROLL_PARTS       \
  for (int i = 0; i < kParts; ++i)

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE Vec magnitude(Vec x) { return from_bits(bits_of(x) & 0x7fffffffu); }
SCRIMP_DEVICE Vec with_sign_of(Vec positive, Vec sign) {
  return from_bits(bits_of(positive) | (bits_of(sign) & 0x80000000u));
}
// Both give `b` when either is NaN.
SCRIMP_DEVICE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
SCRIMP_DEVICE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

SCRIMP_DEVICE bool is_finite(float x) { return x >= -FLT_MAX && x <= FLT_MAX; }

SCRIMP_DEVICE void fill(Tile& x, float value) {
  SCRIMP_FOR_PARTS (i) x.part[i] = splat(value);
}

// Packed formats decode whole blocks. This keeps the padding out of later sums and scales.
SCRIMP_DEVICE void zero_padding(Tile& x, Block block) {
  if (block.count == kBlock) return;
  const uint32_t count = block.count;
  SCRIMP_FOR_PARTS (i) x.part[i] = element_numbers(i) < count ? x.part[i] : splat(0.f);
}

}  // namespace scrimp::SCRIMP_TARGET
