// Encoding and decoding a tile, in any packet format. kKnown is that format in a specialised
// kernel, and kAnyFormat in the general one.
#pragma once

#include "codecs/float8.h"
#include "codecs/onebit.h"
#include "codecs/qsgd.h"
#include "codecs/rotated.h"
#include "codecs/topk.h"

namespace scrimp::SCRIMP_TARGET {

#define SCRIMP_IS_ROTATED(kKnown, format) \
  (SCRIMP_IS(kKnown, format, Format::kRotated) || SCRIMP_IS(kKnown, format, Format::kBalanced))

// Whether a kernel may be given scales for its columns.
template <Format kKnown>
constexpr bool kMayHaveColumns = kKnown == kAnyFormat || kFamilyOf<kKnown> == Format::kBalanced;

// The owner's step has rows if either of its formats is Balanced, and the other must not see them.
template <Format kKnown>
SCRIMP_DEVICE Rows rows_for(Array packet, const Rows& rows) {
  return SCRIMP_IS(kKnown, packet.format, Format::kBalanced) ? rows : Rows{};
}

// Writes the packet for the parts of_part(i), whose padding must be zero. If wanted, it calls
// take(i, part) with the negative of what the packet decodes to, which is cheaper to add.
template <Format kKnown, bool kHasColumns, class OfPart, class Take>
SCRIMP_DEVICE void write_packet(OfPart of_part, Array packet, const Rows& rows, const Noise& noise,
                                Block block, bool wants_decoded, Take take) {
  uint8_t* const record = block_data(packet, block);
  const int size = width(packet.format);
  if (SCRIMP_IS_ROTATED(kKnown, packet.format)) {
    balanced::BlockRows in_block(rows_for<kKnown>(packet, rows), block);
    if constexpr (kHasColumns) {
      Tile inverses_copy, scales_copy;
      Window inverses = balanced::open_columns(inverses_copy, rows, in_block.column(), true);
      Window scales = balanced::open_columns(scales_copy, rows, in_block.column(), false);
      return rotated::encode<kKnown>([&](Part i) { return of_part(i) * inverses[i]; },
                                     packet.format, in_block, noise, record, wants_decoded,
                                     [&](Part i, Vec v) { take(i, v * scales[i]); });
    } else {
      return rotated::encode<kKnown>(of_part, packet.format, in_block, noise, record, wants_decoded,
                                     take);
    }
  }
  Tile x, decoded;
  SCRIMP_FOR_PARTS (i) x.part[i] = of_part(i);
  switch (family(packet.format)) {
    case Format::kOneBit: {
      onebit::Means means = onebit::encode(x, [&](Part i) { return x.part[i]; }, record, block);
      SCRIMP_FOR_PARTS (i) decoded.part[i] = means.decoded(x.part[i]);
      break;
    }
    case Format::kFloat8: float8::encode(x, decoded, noise, record, block); break;
    case Format::kQsgd: qsgd::encode(x, decoded, size, noise, record); break;
    case Format::kTopK: topk::encode(x, decoded, size, record); break;
    default:
      store_floats(x, packet, block);
      if (!wants_decoded) return;
      SCRIMP_FOR_PARTS (i) decoded.part[i] = rounded_to(packet.format, x.part[i]);
  }
  if (!wants_decoded) return;
  SCRIMP_FOR_PARTS (i) take(i, -decoded.part[i]);
}

// encode_tile for the paper's recipe. It takes two passes, since the means rule out an overflow.
template <class Input>
SCRIMP_DEVICE void encode_paper_tile(Input input, const Fetched& residual, Array packet) {
  Block block = residual.block;
  Lookahead ahead(residual.array, block);
  Tile x, copy;
  Window carried = open_floats(copy, residual);
  onebit::Means means = onebit::encode(
      x, [&](Part i) { return input(i) + carried[i]; }, block_data(packet, block), block);
  if (is_rare(!is_finite(means.low) || !is_finite(means.high))) return;
  SCRIMP_FOR_PARTS (i) {
    ahead.fetch(i);
    carried.set(i, x.part[i] - means.decoded(x.part[i]));
  }
  close_floats(carried, residual.array, block);
}

// Encodes input(i), for each part i, plus a share of the residual. The residual keeps the rest, and
// gains what the packet lost. A block with an inf or NaN decodes to one, so that the receiver sees
// it, and leaves its residual as it was: one bad gradient would otherwise stay there for ever.
// Without kHasColumns it leaves out the columns' scales that `rows` may have.
template <Format kKnown, bool kHasColumns, class Input>
SCRIMP_DEVICE void encode_tile(Input input, const Fetched& residual, float share, Array packet,
                               const Rows& rows, const Noise& noise) {
  Block block = residual.block;
  const Format format = residual.array.format;
  // OneBit's common case is the paper's recipe.
  if (kKnown == Format::kOneBit || (kKnown == kAnyFormat && packet.format == Format::kOneBit &&
                                    format == Format::kFloat32 && share == 1.f)) {
    return encode_paper_tile(input, residual, packet);
  }
  const bool carries = residual.array.exists();
  Tile owed;
  Window carried(owed, residual.array, block);
  if (carries && carried.is_copy) unpack_floats(owed, residual);
  const auto to_send = [&](Part i) {
    const Vec value = input(i);
    if (!carries) return value;
    const Vec before = carried[i];
    owed.part[i] = before + value;
    return value + before * share;
  };
  Lookahead ahead(residual.array, block);
  // It stays zero unless an element is an inf or NaN.
  Vec probe = {};
  write_packet<kKnown, kHasColumns>(
      to_send, packet, rows, noise, block, carries, [&](Part i, Vec minus_sent) {
        ahead.fetch(i);
        probe = add_exact_product(probe, owed.part[i] += minus_sent, splat(0.f));
      });
  if (!carries || !is_true_everywhere(probe == 0.f)) return;
  if (format != Format::kFloat32) {
    const uint32_t largest = tile_max([&](Part i) { return bits_of(magnitude(owed.part[i])); });
    if (__builtin_bit_cast(float, largest) > largest_finite(format)) return;
  }
  store_floats(owed, residual.array, block);
}

// Calls take(i, part) with the decoded block times `factor`. The columns are yet to be scaled.
template <Format kKnown, class Take>
SCRIMP_DEVICE void decode_tile(Array packet, const balanced::BlockRows& rows, Block block,
                               float factor, Take take) {
  const uint8_t* const record = block_data(packet, block);
  const int size = width(packet.format);
  if (SCRIMP_IS(kKnown, packet.format, Format::kOneBit))
    return onebit::decode(record, factor, take);
  if (SCRIMP_IS_ROTATED(kKnown, packet.format)) {
    return rotated::decode<kKnown>(packet.format, rows, record,
                                   [&](Part i, Vec v) { take(i, v * factor); });
  }
  Tile x;
  switch (family(packet.format)) {
    case Format::kFloat8: float8::decode(x, record, block); break;
    case Format::kQsgd: qsgd::decode(x, size, record); break;
    case Format::kTopK: topk::decode(x, size, record); break;
    default: load_floats(x, packet, block);
  }
  SCRIMP_FOR_PARTS (i) take(i, x.part[i] * factor);
}

template <class Visit>
SCRIMP_DEVICE void for_each_packet(const Packets& packets, Block block, Visit visit) {
  if (packets.count > 1) request_packets(packets, block);
  Array packet = packets.first;
  int left = packets.count;
  SCRIMP_NO_UNROLL
  do {
    visit(packet);
    packet.data += packets.stride;
  } while (--left > 0);
}

// Adds in rank order with no fused multiply-add, so every back end gets the same bits. Dividing
// each term first keeps the mean of huge values finite. The padding is left undefined.
template <Format kKnown>
SCRIMP_DEVICE void decode_mean(const Window& mean, const Packets& packets, const Rows& rows,
                               Block block) {
  balanced::BlockRows in_block(rows_for<kKnown>(packets.first, rows), block);
  const float share = 1.f / static_cast<float>(packets.count);
  // Adding to -0 changes nothing, not even the sign of a zero.
  SCRIMP_FOR_PARTS (i) mean.set(i, splat(-0.f));
  for_each_packet(packets, block, [&](Array packet) {
    decode_tile<kKnown>(packet, in_block, block, share,
                        [&](Part i, Vec term) { mean.set(i, mean[i] + term); });
  });
  if constexpr (kMayHaveColumns<kKnown>) balanced::scale_columns(mean, rows, block);
}

template <Format kKnown>
SCRIMP_DEVICE void decode_mean(Tile& mean, const Packets& packets, const Rows& rows, Block block) {
  decode_mean<kKnown>(Window(mean, Array{}, block), packets, rows, block);
}

}  // namespace scrimp::SCRIMP_TARGET
