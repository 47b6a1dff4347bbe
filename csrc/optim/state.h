// Optimizer state in 32, 16, 8 or 4 bits. Everything below 32 is rounded stochastically, since a
// step changes a second moment by far less than the gap between two codes.
//
// A packed block is its codes, then the largest magnitude of each group as an fp32 scale. Of L
// levels, level k stands for scale * (k/L)^2 in signed state and scale * (k/L)^4 in squares, so a
// moment and the root of its second moment span the same range.
#pragma once

#include "core/rounding.h"

namespace scrimp::SCRIMP_TARGET {

template <int kBits, bool kSigned>
struct PackedState {
  static constexpr int kCodeBytes = kBlock * kBits / 8;
  static constexpr float kLevels = (1 << (kSigned ? kBits - 1 : kBits)) - 1;
  static constexpr float kTop = kSigned ? kLevels * kLevels : kLevels * kLevels * kLevels * kLevels;
  static constexpr uint32_t kSignBit = 1u << (kBits - 1);

  SCRIMP_DEVICE static Vec expand(Vec level) {
    const Vec square = level * level;
    return kSigned ? square : square * square;
  }

  SCRIMP_DEVICE static Vec decode(Bits code, Vec scale) {
    if (!kSigned) return expand(to_float(code)) * (1.f / kTop) * scale;
    const Vec size = expand(to_float(code & (kSignBit - 1))) * (1.f / kTop) * scale;
    return with_sign_of(size, from_bits(code << (32 - kBits)));
  }

  // The odds follow the values, not their roots: only then is the expected value x itself.
  SCRIMP_DEVICE static Bits encode(Vec x, Vec inverse_scale, Vec uniform) {
    const Vec target = smaller(magnitude(x) * inverse_scale * kTop, splat(kTop));
    const Vec exact_level = kSigned ? root(target) : root(root(target));
    const Vec below = to_float(to_integer(smaller(exact_level, splat(kLevels - 1))));
    const Vec low = expand(below), high = expand(below + 1.f);
    const Vec level = uniform * (high - low) < target - low ? below + 1.f : below;
    if (kSigned) return to_integer(level) | (bits_of(x) >> (32 - kBits) & kSignBit);
    // A step divides by the root of this, so it never rounds to zero.
    return to_integer(x > 0.f ? larger(level, splat(1.f)) : splat(0.f));
  }

  // In 4 bits, byte j holds element j in its low half and element j + 128 in its high half.
  SCRIMP_DEVICE static void load(Tile& x, const uint8_t* record) {
    const GroupScales scales = load_scales(record + kCodeBytes);
    const HalfTileBytes front = load_bytes(record);
    const HalfTileBytes back = kBits == 8 ? load_bytes(record + kBlock / 2) : front;
    SCRIMP_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      const int j = i + kParts / 2;
      x.part[i] = decode(kBits == 8 ? front.part[i] : front.part[i] & 15u, scales.of_part(i));
      x.part[j] = decode(kBits == 8 ? back.part[i] : front.part[i] >> 4, scales.of_part(j));
    }
  }

  SCRIMP_DEVICE static void store(const Tile& x, uint8_t* record, const Noise& noise) {
    GroupScales scales = largest_magnitudes(x), inverses;
    SCRIMP_UNROLL
    for (unsigned g = 0; g < sizeof scales / sizeof(float); ++g) {
      // A denormal's inverse would overflow.
      if (scales.group[g] < FLT_MIN) scales.group[g] = FLT_MIN;
      inverses.group[g] = 1.f / scales.group[g];
    }
    HalfTileBytes front, back;
    SCRIMP_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      const int j = i + kParts / 2;
      front.part[i] = encode(x.part[i], inverses.of_part(i), noise.uniform(i));
      back.part[i] = encode(x.part[j], inverses.of_part(j), noise.uniform(j));
      if (kBits == 4) front.part[i] |= back.part[i] << 4;
    }
    store_bytes(front, record);
    if (kBits == 8) store_bytes(back, record + kBlock / 2);
    store_scales(scales, record + kCodeBytes);
  }
};

// Calls visit() with the PackedState for a packed format.
template <class Visit>
SCRIMP_DEVICE void with_packing(Format format, bool is_signed, Visit visit) {
  if (format == Format::kState8) {
    is_signed ? visit(PackedState<8, true>{}) : visit(PackedState<8, false>{});
  } else {
    is_signed ? visit(PackedState<4, true>{}) : visit(PackedState<4, false>{});
  }
}

SCRIMP_DEVICE void load_state(Tile& x, Array state, bool is_signed, Block block) {
  if (!state.data) return fill(x, 0.f);
  if (is_float(state.format)) return load_floats(x, state, block);
  with_packing(state.format, is_signed,
               [&](auto packing) { packing.load(x, block_data(state, block)); });
}

SCRIMP_DEVICE void store_state(Tile& x, Array state, bool is_signed, const Noise& noise,
                               Block block) {
  if (!state.data) return;
  if (is_float(state.format)) {
    if (state.format == Format::kBFloat16) round_stochastically(x, Format::kBFloat16, noise);
    return store_floats(x, state, block);
  }
  zero_padding(x, block);
  with_packing(state.format, is_signed,
               [&](auto packing) { packing.store(x, block_data(state, block), noise); });
}

}  // namespace scrimp::SCRIMP_TARGET
