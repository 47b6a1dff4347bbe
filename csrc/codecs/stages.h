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
    case Format::kOneBit: {
      const onebit::Means means = onebit::encode(x, record, block);
      SCRIMP_FOR_PARTS (i) decoded.part[i] = means.decoded(x.part[i]);
      return;
    }
    case Format::kRotated: return rotated::encode(x, decoded, wants_decoded, size, noise, record);
    case Format::kQsgd: return qsgd::encode(x, decoded, size, noise, record);
    case Format::kTopK: return topk::encode(x, decoded, size, record);
    default:
      store_floats(x, packet, block);
      // 16-bit packets round.
      wants_decoded ? load_floats(decoded, packet, block) : fill(decoded, 0.f);
  }
}

// encode_tile for the paper's recipe. With one tile and no search for an overflow, which the means
// rule out, it stays in registers and keeps up with memory.
template <class Input>
SCRIMP_DEVICE void encode_paper_tile(Input input, Array residual, Array packet, Block block) {
  const Loaded carried(residual, block);
  const Lookahead ahead(residual, block);
  Tile x;
  SCRIMP_FOR_PARTS (i) x.part[i] = input(i) + carried[i];
  const onebit::Means means = onebit::encode(x, block_data(packet, block), block);
  SCRIMP_FOR_PARTS (i) {
    ahead.fetch(i);
    x.part[i] -= means.decoded(x.part[i]);
  }
  if (is_finite(means.low) && is_finite(means.high)) store_floats(x, residual, block);
}

// Encodes input(i), for each part i, plus a share of the residual. The residual keeps the rest, and
// gains what the packet lost. A block with an inf or NaN decodes to one, so that the receiver sees
// it, and leaves its residual as it was: one bad gradient would otherwise stay there for ever.
template <class Input>
SCRIMP_DEVICE void encode_tile(Input input, Array residual, float share, Array packet,
                               const Noise& noise, Block block) {
  if (residual.data && residual.format == Format::kFloat32 && share == 1.f &&
      packet.format == Format::kOneBit) {
    return encode_paper_tile(input, residual, packet, block);
  }
  Tile x, owed, decoded;
  if (residual.data) {
    const Loaded carried(residual, block);
    SCRIMP_FOR_PARTS (i) {
      const Vec value = input(i);
      owed.part[i] = carried[i] + value;
      x.part[i] = value + carried[i] * share;
    }
  } else {
    SCRIMP_FOR_PARTS (i) owed.part[i] = x.part[i] = input(i);
  }
  write_packet(x, decoded, residual.data, packet, noise, block);
  if (!residual.data) return;
  const Lookahead ahead(residual, block);
  const uint32_t largest = tile_max([&](int i) {
    ahead.fetch(i);
    return bits_of(magnitude(owed.part[i] -= decoded.part[i]));
  });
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
