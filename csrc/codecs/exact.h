// No compression: the packet is the elements themselves, as fp32, bf16 or fp16.
#pragma once

#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET::exact {

// Replaces x with what the stored packet lost: nothing, unless a residual was added to 16-bit
// input. Returns false if the block holds an inf or NaN.
SCRIMP_DEVICE bool take_loss(Tile& x, Array packet, Block block) {
  Tile sent;
  load_floats(sent, packet, block);
  SCRIMP_FOR_PARTS (i) x.part[i] -= sent.part[i];
  return is_finite(tile_sum(x, [](Vec v) { return v * 0.f; }));
}

}  // namespace scrimp::SCRIMP_TARGET::exact
