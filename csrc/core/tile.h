// What the maths is written in. Include cpu_tile.h or cuda_tile.cuh first; each defines the
// following. All the threads that share a tile must call each primitive together.
//
// Tiles
//   Vec, Bits           floats and uint32s with C's operators: a vector, or one lane's scalar
//   Tile                a block of fp32 values, as kParts Vecs
//   kTileIsInRegisters  whether working values out again is cheaper than keeping a tile of them
//   Part                the number of a Vec in a tile; see next_in_group(i) and in_second_half(i)
//   SCRIMP_FOR_PARTS(i), SCRIMP_FOR_PARTS_BY(i, end, step)   loops over the parts
//   element_numbers<k>(i)   where in the block the elements of part i lie, times k
//   add_exact_product(a, b, c)   a + b * c, where the product is exact, so fusing changes no bit
//   is_leader()         true for one of the threads that share a tile
//   TileSum             add(i, term) for each part in turn, then total(), in a fixed order
//   sum_between(x, begin, end)   of a tile's elements in that range, in a fixed order
//   FourFloats          made from of_numbers(n), for n from 0 to 3; [n] picks one by n's low bits
//   largest_lane(x)     the largest of the integers in a Bits, over all the threads
//   is_rare(condition)  marks a branch that is seldom taken, and on which all the threads agree
//   is_true_everywhere  whether a comparison of Vecs holds in all lanes of all the threads
//
// Arrays
//   Lookahead           fetch(i), called for each part, asks memory for a later block of an array
//   request_packets     asks memory for one block of every packet
//   fetch_floats, fetch_packed   start to read a block of floats or of packed state, and do not
//                       wait. A kernel fetches all its arrays first, so that it waits only once
//   issue_loads()       stops the compiler from putting off the loads above it until their use,
//                       and lets all the threads read what one has written
//   unpack_floats       fetched fp32, bf16 or fp16 to a tile; elements past the count are zero
//   store_floats        the reverse, rounding to nearest; writes only the block's count
//   store_high_halves   cuts each integer to a bf16; needs allows_wide_access(array, block)
//   Window              a block as fp32, through [i] and set(i, v). It is the array's own memory
//                       where that is faster, and otherwise `copy`, which the caller moves.
//                       After switch_to_copy() it reads what the caller has put there
//   rounded_to          what a value becomes when it is stored in a float format
//   load_integers, store_integers   bools (as uint8) or int64s in [0, 2^24], as a tile
//
// Planes, which have one bit for each element, little-endian
//   store_plane(data, is_set), load_plane(data)   both return a Plane. is_set(i) is a comparison
//                       or has_bit(integers, bit), and is called once for each part, in order
//   Plane               choose(i, clear, set); flags(i), all ones or zero; count() of set bits
//
// Bytes
//   load_bytes(data, parts)   a byte for each element of the first `parts` parts, read by [i],
//                       by masked(i, mask, shift), or by with_sign(i, bit), whose top bit is that
//                       bit
//   saturated_quad<most>(i, of_part)   parts i to i + 3, each under 2^15, as bytes in one Bits
//   sign_quad(i, x)     the same with 0x80 for each float whose sign bit is set
//   store_quad(data, i, quad)   writes those bytes where their elements lie
//   OfGroups            a float for each group of kGroup elements, with C's operators
//   largest_magnitudes  an OfGroups, in which a NaN counts as the largest
//   spread(x).of_part(i), store_scales(x, data)   an OfGroups for arithmetic, and for memory
//
// The Walsh-Hadamard transform, unscaled and in natural order
//   hadamard(x, of_part)   of the tile whose parts are of_part(i)
//   hadamard_of_plane(plane, take)   take(i, part) of the transform of +-0.5 for each bit
//   hadamard_of_planes(data, bits, fill, take)   the same for the half-integers of codecs/planes.h.
//                       fill(x) puts those in a tile, for a back end that needs them unpacked
#pragma once

#include <cfloat>

#include "core/chunks.h"

namespace scrimp::SCRIMP_TARGET {

// One block at a time: a warp has no registers for two, and a CPU gains nothing.
#define SCRIMP_FOR_BLOCKS(b, chunk) \
  SCRIMP_NO_UNROLL                  \
  for (int b = 0; b < (chunk).block_count; ++b)

SCRIMP_DEVICE Vec with_sign_of(Vec positive, Vec sign) {
  return from_bits(bits_of(positive) | (bits_of(sign) & 0x80000000u));
}
// Both give `b` when either is NaN.
SCRIMP_DEVICE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
SCRIMP_DEVICE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

SCRIMP_DEVICE bool is_finite(float x) { return __builtin_fabsf(x) <= FLT_MAX; }

// The largest finite value that a float format holds.
SCRIMP_DEVICE float largest_finite(Format format) {
  return format == Format::kFloat16 ? 65504.f : format == Format::kBFloat16 ? 0x1.fep127f : FLT_MAX;
}

SCRIMP_DEVICE void fill(Tile& x, float value) {
  SCRIMP_FOR_PARTS (i) x.part[i] = splat(value);
}

// Packed formats decode whole blocks. This keeps the padding out of later sums and scales.
SCRIMP_DEVICE void zero_padding(Tile& x, Block block) {
  if (block.count == kBlock) return;
  const uint32_t count = block.count;
  SCRIMP_FOR_PARTS (i) x.part[i] = element_numbers(i) < count ? x.part[i] : splat(0.f);
}

template <class Term>
SCRIMP_DEVICE float tile_sum(const Tile& x, Term term) {
  TileSum sum;
  SCRIMP_FOR_PARTS (i) sum.add(i, term(x.part[i]));
  return sum.total();
}

// The largest of the integers of_part(i).
template <class OfPart>
SCRIMP_DEVICE uint32_t tile_max(OfPart of_part) {
  Bits largest = {};
  SCRIMP_FOR_PARTS_BY (i, kParts, 2)
    largest = larger(largest, larger(of_part(i), of_part(next_in_group(i))));
  return largest_lane(largest);
}

SCRIMP_DEVICE void load_floats(Tile& x, Array array, Block block) {
  unpack_floats(x, fetch_floats(array, block));
}

// A window on fetched floats, which uses `copy` if it needs one.
SCRIMP_DEVICE Window open_floats(Tile& copy, const Fetched& fetched) {
  Window window(copy, fetched.array, fetched.block);
  if (window.is_copy) unpack_floats(copy, fetched);
  return window;
}

// Stores what has been set in a window, rounding to nearest.
SCRIMP_DEVICE void close_floats(const Window& window, Array array, Block block) {
  if (window.is_copy) store_floats(window.copy, array, block);
}

}  // namespace scrimp::SCRIMP_TARGET
