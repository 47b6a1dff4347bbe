// A block of whole numbers of any width, in 32 bytes for each bit. From the low bits up: whole
// bytes, then a nibble, then single planes, since the wider pieces are much faster to move.
#pragma once

#include "activations/jobs.h"
#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET::codes {

constexpr int kHalf = kParts / 2;

// Stores the low `bits` bits of each code, and spoils the codes.
SCRIMP_DEVICE void store(Bits (&codes)[kParts], int bits, uint8_t* data) {
  for (; bits >= 8; bits -= 8, data += kBlock) {
    HalfTileBytes halves[2];
    SCRIMP_FOR_PARTS (i) {
      halves[i / kHalf].part[i % kHalf] = codes[i] & 0xffu;
      codes[i] >>= 8;
    }
    store_bytes(halves[0], data);
    store_bytes(halves[1], data + kBlock / 2);
  }
  const int first_plane = bits & 4;
  if (first_plane) {
    HalfTileBytes pairs;
    SCRIMP_UNROLL
    for (int i = 0; i < kHalf; ++i)
      pairs.part[i] = (codes[i] & 15u) | (codes[i + kHalf] & 15u) << 4;
    store_bytes(pairs, data);
  }
  for (int bit = first_plane; bit < bits; ++bit) store_plane(codes, bit, data + bit * kPlaneBytes);
}

SCRIMP_DEVICE void load(Tile& codes, int bits, const uint8_t* data) {
  if (bits == 2) {
    // The width that most activations have, in one pass.
    SCRIMP_FOR_PARTS (i) {
      const Bits high = plane_flags(data + kPlaneBytes, i);
      codes.part[i] = to_float(Bits{} - plane_flags(data, i) - high - high);
    }
    return;
  }
  fill(codes, 0.f);
  float weight = 1.f;
  for (; bits >= 8; bits -= 8, data += kBlock, weight *= 256.f) {
    const HalfTileBytes halves[] = {load_bytes(data), load_bytes(data + kBlock / 2)};
    SCRIMP_FOR_PARTS (i) codes.part[i] += to_float(halves[i / kHalf].part[i % kHalf]) * weight;
  }
  const int first_plane = bits & 4;
  if (first_plane) {
    const HalfTileBytes pairs = load_bytes(data);
    SCRIMP_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      codes.part[i] += to_float(pairs.part[i] & 15u) * weight;
      codes.part[i + kHalf] += to_float(pairs.part[i] >> 4) * weight;
    }
    weight *= 16.f;
  }
  for (int bit = first_plane; bit < bits; ++bit, weight *= 2.f) {
    SCRIMP_FOR_PARTS (i) {
      codes.part[i] += from_bits(plane_flags(data + bit * kPlaneBytes, i) & bits_of(splat(weight)));
    }
  }
}

}  // namespace scrimp::SCRIMP_TARGET::codes
