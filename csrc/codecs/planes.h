// Integers of any width as bit planes: 32 bytes for each bit, the most significant first. Each bit
// adds or takes away its weight, so `bits` planes hold the half-integers within +-2^(bits-1).
#pragma once

#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET::planes {

constexpr int kPlaneBytes = kBlock / 8;

// Stores the half-integer nearest to each element of x, and leaves it in `stored`.
SCRIMP_DEVICE void store(const Tile& x, Tile& stored, int bits, uint8_t* data) {
  Tile rest;
  float weight = static_cast<float>(1 << bits) / 4;
  store_signs(x, data);
  SCRIMP_FOR_PARTS (i) stored.part[i] = x.part[i] >= 0.f ? splat(weight) : splat(-weight);
  for (int plane = 1; plane < bits; ++plane) {
    weight /= 2;
    SCRIMP_FOR_PARTS (i) {
      rest.part[i] = x.part[i] - stored.part[i];
      stored.part[i] += rest.part[i] >= 0.f ? splat(weight) : splat(-weight);
    }
    store_signs(rest, data + plane * kPlaneBytes);
  }
}

SCRIMP_DEVICE void load(Tile& x, int bits, const uint8_t* data) {
  float weight = static_cast<float>(1 << bits) / 4;
  load_signs(x, data, -weight, weight);
  for (int plane = 1; plane < bits; ++plane) {
    weight /= 2;
    Tile term;
    load_signs(term, data + plane * kPlaneBytes, -weight, weight);
    SCRIMP_FOR_PARTS (i) x.part[i] += term.part[i];
  }
}

}  // namespace scrimp::SCRIMP_TARGET::planes
