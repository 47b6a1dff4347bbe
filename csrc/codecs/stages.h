// Encoding and decoding a tile, with the codec chosen at run time.
#pragma once

#include "codecs/exact.h"
#include "codecs/onebit.h"

namespace scrimp::SCRIMP_TARGET {

// Encodes x + residual. A block with an inf or NaN decodes to one, so that the receiver sees it,
// and leaves its residual as it was: one bad gradient would otherwise stay there for ever.
SCRIMP_DEVICE void encode_tile(Tile& x, Array residual, Array packet, Block block) {
  if (residual.data) {
    Tile carried;
    load_floats(carried, residual, block);
    SCRIMP_FOR_PARTS (i) x.part[i] += carried.part[i];
  }
  bool is_clean;
  if (packet.format == Format::kOneBit) {
    is_clean = onebit::encode(x, block_data(packet, block), block);
  } else {
    store_floats(x, packet, block);
    is_clean = residual.data && exact::take_loss(x, packet, block);
  }
  if (residual.data && is_clean) store_floats(x, residual, block);
}

SCRIMP_DEVICE void decode_tile(Tile& x, Array packet, Block block) {
  if (packet.format == Format::kOneBit) {
    onebit::decode(x, block_data(packet, block));
  } else {
    load_floats(x, packet, block);
  }
}

// Adds in rank order with no fused multiply-add, so every back end gets the same bits. Dividing
// each term first keeps the mean of huge values finite. The padding is left undefined.
SCRIMP_DEVICE void decode_mean(Tile& mean, const Packets& packets, Block block) {
  Array packet = packets.first;
  decode_tile(mean, packet, block);
  if (packets.count == 1) return;
  const float share = 1.f / static_cast<float>(packets.count);
  SCRIMP_FOR_PARTS (i) mean.part[i] *= share;
  for (int k = 1; k < packets.count; ++k) {
    packet.data += packets.stride;
    Tile x;
    decode_tile(x, packet, block);
    SCRIMP_FOR_PARTS (i) mean.part[i] += x.part[i] * share;
  }
}

}  // namespace scrimp::SCRIMP_TARGET
