// Encoding and decoding a tile, with the codec chosen at run time.
#pragma once

#include "codecs/onebit.h"
#include "codecs/qsgd.h"
#include "codecs/rotated.h"
#include "codecs/topk.h"

namespace scrimp::SCRIMP_TARGET {

// Writes the packet for x, whose padding must be zero, and if wanted what it decodes to.
SCRIMP_DEVICE void write_packet(const Tile& x, Tile& decoded, bool wants_decoded, Array packet,
                                const Noise& noise, Block block) {
  uint8_t* const record = block_data(packet, block);
  const int size = width(packet.format);
  switch (family(packet.format)) {
    case Format::kOneBit: return onebit::encode(x, decoded, record, block);
    case Format::kRotated: return rotated::encode(x, decoded, wants_decoded, size, noise, record);
    case Format::kQsgd: return qsgd::encode(x, decoded, size, noise, record);
    case Format::kTopK: return topk::encode(x, decoded, size, record);
    default:
      store_floats(x, packet, block);
      // 16-bit packets round.
      if (wants_decoded) load_floats(decoded, packet, block);
  }
}

// Encodes x plus a share of the residual. The residual keeps the rest, and gains what the packet
// lost. A block with an inf or NaN decodes to one, so that the receiver sees it, and leaves its
// residual as it was: one bad gradient would otherwise stay there for ever.
SCRIMP_DEVICE void encode_tile(Tile& x, Array residual, float share, Array packet,
                               const Noise& noise, Block block) {
  Tile owed, decoded;
  if (residual.data) {
    load_floats(owed, residual, block);
    SCRIMP_FOR_PARTS (i) {
      const Vec released = owed.part[i] * share;
      owed.part[i] += x.part[i];
      x.part[i] += released;
    }
  }
  write_packet(x, decoded, residual.data, packet, noise, block);
  if (!residual.data) return;
  SCRIMP_FOR_PARTS (i) owed.part[i] -= decoded.part[i];
  const uint32_t largest = tile_max([&](int i) { return bits_of(magnitude(owed.part[i])); });
  const float limit = residual.format == Format::kFloat16    ? 65504.f
                      : residual.format == Format::kBFloat16 ? 0x1.fep127f
                                                             : FLT_MAX;
  if (__builtin_bit_cast(float, largest) <= limit) store_floats(owed, residual, block);
}

SCRIMP_DEVICE void decode_tile(Tile& x, Array packet, Block block) {
  const uint8_t* const record = block_data(packet, block);
  switch (family(packet.format)) {
    case Format::kOneBit: return onebit::decode(x, record);
    case Format::kRotated: return rotated::decode(x, width(packet.format), record);
    case Format::kQsgd: return qsgd::decode(x, width(packet.format), record);
    case Format::kTopK: return topk::decode(x, width(packet.format), record);
    default: return load_floats(x, packet, block);
  }
}

// Adds in rank order with no fused multiply-add, so every back end gets the same bits. Dividing
// each term first keeps the mean of huge values finite. The padding is left undefined.
SCRIMP_DEVICE void decode_mean(Tile& mean, const Packets& packets, Block block) {
  const float share = 1.f / static_cast<float>(packets.count);
  Array packet = packets.first;
  // Adding to -0 changes nothing, not even the sign of a zero.
  fill(mean, -0.f);
  for (int k = 0; k < packets.count; ++k, packet.data += packets.stride) {
    Tile x;
    decode_tile(x, packet, block);
    SCRIMP_FOR_PARTS (i) mean.part[i] += x.part[i] * share;
  }
}

}  // namespace scrimp::SCRIMP_TARGET
