// Seide et al.'s quantizer. A block is 256 sign bits, then the mean of its negative elements and
// the mean of the others, both fp32.
#pragma once

#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET::onebit {

constexpr int kSignBytes = kBlock / 8;

// The mean of `count` elements, which `side` passes while turning the others to zero.
template <class Side>
SCRIMP_DEVICE float side_mean(const Tile& x, int count, Side side) {
  const float divisor = count > 0 ? static_cast<float>(count) : 1.f;
  const float sum = tile_sum(x, side);
  if (is_finite(sum)) return sum / divisor;
  // Finite elements can overflow their sum. Scaled down they cannot; an inf or NaN stays one.
  const float scaled = tile_sum(x, [=](Vec v) { return side(v) * (0.5f / kBlock); }) / divisor;
  if (!is_finite(scaled)) return scaled;
  const float mean = scaled * (2.f * kBlock);
  return mean > FLT_MAX ? FLT_MAX : mean < -FLT_MAX ? -FLT_MAX : mean;
}

struct Means {
  float low, high;

  SCRIMP_DEVICE Vec decoded(Vec x) const { return x >= 0.f ? splat(high) : splat(low); }
};

SCRIMP_DEVICE Means encode(const Tile& x, uint8_t* record, Block block) {
  const int negatives = kBlock - store_signs(x, record);
  const float low = side_mean(x, negatives, [](Vec v) { return v >= 0.f ? splat(0.f) : v; });
  const float high =
      side_mean(x, block.count - negatives, [](Vec v) { return v >= 0.f ? v : splat(0.f); });
  if (is_leader()) {
    write(record + kSignBytes, low);
    write(record + kSignBytes + 4, high);
  }
  return {low, high};
}

SCRIMP_DEVICE void decode(Tile& x, const uint8_t* record) {
  load_signs(x, record, read<float>(record + kSignBytes), read<float>(record + kSignBytes + 4));
}

}  // namespace scrimp::SCRIMP_TARGET::onebit
