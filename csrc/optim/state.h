// Optimizer state in 32, 16, 8 or 4 bits. Everything below 32 is rounded stochastically, since a
// step changes a second moment by far less than the gap between two codes.
//
// A packed block is its codes, then an fp32 unit for each group, which puts the group's largest
// magnitude on the top level. Levels follow a mu-law: level k is the k-th float above 1 that has
// kMantissa mantissa bits, less 1. That is logarithmic for large values, linear down to zero, and
// takes only integer arithmetic on a float's bits. Between two levels those bits are linear in the
// value, so adding random bits and cutting rounds without bias.
#pragma once

#include "core/rounding.h"

namespace scrimp::SCRIMP_TARGET {

template <int kBits, bool kSigned>
struct PackedState {
  static constexpr int kCodeBytes = kBlock * kBits / 8;
  // Squares in 4 bits spend nothing on a mantissa: with one, an element whose gradient is a
  // twentieth of its neighbour's would already fall below the lowest level.
  static constexpr int kMantissa = kBits == 8 ? 4 : kSigned ? 1 : 0;
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kSignBit = kSigned ? 1u << (kBits - 1) : 0;
  static constexpr uint32_t kTopLevel = (1u << (kBits - kSigned)) - 1;
  static constexpr uint32_t kOne = 127u << 23;
  // What the top level stands for, in the group's units.
  static constexpr float kTop = float(1 << (kTopLevel >> kMantissa)) *
                                    (1 + float(kTopLevel % (1 << kMantissa)) / (1 << kMantissa)) -
                                1;

  SCRIMP_DEVICE static Vec decode(Bits code, Vec unit) {
    const Vec size = (from_bits(((code & kTopLevel) << kShift) + kOne) - 1.f) * unit;
    return kSigned ? with_sign_of(size, from_bits(code << (32 - kBits))) : size;
  }

  SCRIMP_DEVICE static Bits encode(Vec x, Vec inverse_unit, Bits random) {
    const Bits exact = bits_of(magnitude(x) * inverse_unit + 1.f) - kOne;
    const Bits rounded = (exact + (random >> (32 - kShift))) >> kShift;
    const Bits level = rounded < kTopLevel ? rounded : kTopLevel;
    if (kSigned) return level | (bits_of(x) >> (32 - kBits) & kSignBit);
    // A step divides by the root of this, so only zero may round to zero.
    const Bits least = bits_of(x) < 1u ? bits_of(x) : 1u;
    return level > least ? level : least;
  }

  // In 4 bits, byte j holds element j in its low half and element j + 128 in its high half.
  SCRIMP_DEVICE static void load(Tile& x, const uint8_t* record) {
    const GroupScales units = load_scales(record + kCodeBytes);
    const HalfTileBytes front = load_bytes(record);
    const HalfTileBytes back = kBits == 8 ? load_bytes(record + kBlock / 2) : front;
    SCRIMP_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      const int j = i + kParts / 2;
      x.part[i] = decode(front.part[i], units.of_part(i));
      x.part[j] = decode(kBits == 8 ? back.part[i] : front.part[i] >> 4, units.of_part(j));
    }
  }

  SCRIMP_DEVICE static void store(const Tile& x, uint8_t* record, const Noise& noise) {
    GroupScales units = largest_magnitudes(x), inverses;
    SCRIMP_UNROLL
    for (unsigned g = 0; g < sizeof units / sizeof(float); ++g) {
      const float unit = units.group[g] * (1 / kTop);
      // A denormal's inverse would overflow.
      units.group[g] = unit < FLT_MIN ? FLT_MIN : unit;
      inverses.group[g] = 1.f / units.group[g];
    }
    HalfTileBytes front, back;
    SCRIMP_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      const int j = i + kParts / 2;
      front.part[i] = encode(x.part[i], inverses.of_part(i), noise.bits(i));
      back.part[i] = encode(x.part[j], inverses.of_part(j), noise.bits(j));
      if (kBits == 4) front.part[i] |= back.part[i] << 4;
    }
    store_bytes(front, record);
    if (kBits == 8) store_bytes(back, record + kBlock / 2);
    store_scales(units, record + kCodeBytes);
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
  if (is_float(state.format)) return load_floats(x, state, block);
  with_packing(state.format, is_signed,
               [&](auto packing) { packing.load(x, block_data(state, block)); });
}

SCRIMP_DEVICE void store_state(Tile& x, Array state, bool is_signed, const Noise& noise,
                               Block block) {
  if (is_float(state.format)) {
    if (state.format == Format::kBFloat16) round_stochastically(x, Format::kBFloat16, noise);
    return store_floats(x, state, block);
  }
  zero_padding(x, block);
  with_packing(state.format, is_signed,
               [&](auto packing) { packing.store(x, block_data(state, block), noise); });
}

}  // namespace scrimp::SCRIMP_TARGET
