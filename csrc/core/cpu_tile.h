// A block of fp32 values on the CPU: consecutive vectors that stay in the L1 cache.
// core/tile.h states what each primitive does.
#pragma once

#include "core/cpu_hadamard.h"
#include "core/cpu_half.h"
#include "core/formats.h"

namespace scrimp::SCRIMP_TARGET {

constexpr int kParts = kBlock / kLanes;

struct Tile {
  Vec part[kParts];
};

struct HalfTileBytes {
  Bits part[kParts / 2];
};

struct GroupScales {
  float group[kGroups];

  SCRIMP_DEVICE Vec of_part(int part) const { return splat(group[part * kLanes / kGroup]); }
};

SCRIMP_DEVICE bool is_leader() { return true; }

SCRIMP_DEVICE Bits element_numbers(int part) {
  return lane_numbers() + static_cast<uint32_t>(part * kLanes);
}

constexpr int kBlocksAhead = 2;

// Harmless past the end of an array.
SCRIMP_DEVICE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*for writing*/ 1);
}

// Stages read one array at a time, but memory is fastest when all arrays advance together, a cache
// line at a time, while arithmetic runs.
class Lookahead {
 public:
  SCRIMP_DEVICE Lookahead(Array array, Block block)
      : step_(array.data ? block_bytes(array.format) / kLines : 0),
        later_(reinterpret_cast<uintptr_t>(array.data) +
               (block.index + kBlocksAhead) * block_bytes(array.format)) {}

  SCRIMP_DEVICE void fetch(int part) const {
    if (step_ == 0 || part % (kParts / kLines) != 0) return;
    prefetch(later_ + part / (kParts / kLines) * step_);
  }

 private:
  static constexpr int kLines = sizeof(Tile) / 64;
  int step_;
  uintptr_t later_;
};

SCRIMP_DEVICE void load_floats(Tile& x, Array array, Block block) {
  const uint8_t* data = block_data(array, block);
  alignas(64) uint8_t padded[sizeof(Tile)];
  if (__builtin_expect(block.count < kBlock, 0)) {
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, data, array_bytes(array.format, block.count));
    data = padded;
  }
  if (array.format == Format::kFloat32) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) x.part[i] = read<Vec>(data + i * sizeof(Vec));
    return;
  }
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const Shorts narrow = read<Shorts>(data + i * sizeof(Shorts));
    x.part[i] = array.format == Format::kBFloat16 ? from_bfloat16(narrow) : from_float16(narrow);
  }
}

// A whole fp32 block is read where it lies.
class Loaded {
 public:
  SCRIMP_DEVICE Loaded(Array array, Block block) : data_(block_data(array, block)) {
    if (array.format == Format::kFloat32 && block.count == kBlock) return;
    load_floats(converted_, array, block);
    data_ = reinterpret_cast<const uint8_t*>(&converted_);
  }
  Loaded(const Loaded&) = delete;

  SCRIMP_DEVICE Vec operator[](int part) const { return read<Vec>(data_ + part * sizeof(Vec)); }

 private:
  const uint8_t* data_;
  Tile converted_;
};

SCRIMP_DEVICE void store_floats(const Tile& x, Array array, Block block) {
  alignas(64) uint8_t padded[sizeof(Tile)];
  const bool is_partial = __builtin_expect(block.count < kBlock, 0);
  uint8_t* data = is_partial ? padded : block_data(array, block);
  if (array.format == Format::kFloat32) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) write(data + i * sizeof(Vec), x.part[i]);
  } else {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      write(data + i * sizeof(Shorts),
            array.format == Format::kBFloat16 ? to_bfloat16(x.part[i]) : to_float16(x.part[i]));
    }
  }
  if (is_partial) {
    std::memcpy(block_data(array, block), padded, array_bytes(array.format, block.count));
  }
}

// Sixteen running sums whatever the vector width, so every instruction set adds in one order.
template <class Term>
SCRIMP_DEVICE float tile_sum(const Tile& x, Term term) {
  constexpr int kSums = 16 / kLanes;
  Vec sums[kSums] = {};
  SCRIMP_UNROLL_PARTS
  for (int i = 0; i < kParts; i += kSums) {
    for (int k = 0; k < kSums; ++k) sums[k] += term(x.part[i + k]);
  }
  for (int width = kSums / 2; width > 0; width /= 2) {
    for (int k = 0; k < width; ++k) sums[k] += sums[k + width];
  }
  return across_lanes(sums[0], [](Vec a, Vec b) { return a + b; })[0];
}

template <class OfPart>
SCRIMP_DEVICE uint32_t tile_max(OfPart of_part) {
  const auto larger = [](Bits a, Bits b) { return a > b ? a : b; };
  Bits even = {}, odd = {};
  SCRIMP_UNROLL_PARTS
  for (int i = 0; i < kParts; i += 2) {
    even = larger(even, of_part(i));
    odd = larger(odd, of_part(i + 1));
  }
  return across_lanes(larger(even, odd), larger)[0];
}

template <class OfPart>
SCRIMP_DEVICE void hadamard(Tile& x, OfPart of_part) {
  hadamard_across_vectors(
      x.part, [&](int i) { return hadamard_within_vector(of_part(i)); },
      [](int, Vec v) { return v; });
}

// A table lookup stands for the unpacking and the first stages. All the sums are exact.
template <class Fill, class Finish>
SCRIMP_DEVICE void hadamard_of_planes(Tile& x, const uint8_t* planes, int bits, Fill,
                                      Finish finish) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) x.part[i] = hadamard_of_signs(planes, i);
  for (int plane = 1; plane < bits; ++plane) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      x.part[i] = x.part[i] * 2.f + hadamard_of_signs(planes + plane * (kBlock / 8), i);
    }
  }
  hadamard_across_vectors(x.part, [&](int i) { return x.part[i]; }, finish);
}

template <class OfPart>
SCRIMP_DEVICE int store_masks(uint8_t* plane, OfPart of_part) {
  constexpr int kPartsPerWord = 16 / kLanes;
  int count = 0;
  SCRIMP_UNROLL_PARTS
  for (int w = 0; w < kBlock / 16; ++w) {
    uint32_t word = 0;
    for (int k = 0; k < kPartsPerWord; ++k) word |= of_part(w * kPartsPerWord + k) << (k * kLanes);
    write(plane + 2 * w, static_cast<uint16_t>(word));
    count += __builtin_popcount(word);
  }
  return count;
}

SCRIMP_DEVICE int store_signs(const Tile& x, uint8_t* signs) {
  return store_masks(signs, [&](int i) { return non_negative_lanes(x.part[i]); });
}

SCRIMP_DEVICE void store_plane(const Bits (&codes)[kParts], int bit, uint8_t* plane) {
  store_masks(plane, [&](int i) { return lanes_with(codes[i], bit); });
}

SCRIMP_DEVICE void load_signs(Tile& x, const uint8_t* signs, float negative, float non_negative) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const uint32_t mask = read<uint16_t>(signs + i * kLanes / 16 * 2) >> (i * kLanes % 16);
    x.part[i] = choose_by_mask(mask, splat(non_negative), splat(negative));
  }
}

SCRIMP_DEVICE HalfTileBytes load_bytes(const uint8_t* data) {
  HalfTileBytes bytes;
  SCRIMP_UNROLL
  for (int i = 0; i < kParts / 2; ++i) bytes.part[i] = widen(read<Chars>(data + i * kLanes));
  return bytes;
}

SCRIMP_DEVICE void store_bytes(const HalfTileBytes& bytes, uint8_t* data) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts / 2; ++i) write(data + i * kLanes, to_chars(bytes.part[i]));
}

SCRIMP_DEVICE GroupScales largest_magnitudes(const Tile& x) {
  constexpr int kPartsPerGroup = kGroup / kLanes;
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  GroupScales scales;
  SCRIMP_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    Ints largest = {};
    SCRIMP_UNROLL
    for (int k = 0; k < kPartsPerGroup; ++k) {
      largest = larger(largest, (Ints)x.part[g * kPartsPerGroup + k] & 0x7fffffff);
    }
    scales.group[g] = ((Vec)across_lanes(largest, larger))[0];
  }
  return scales;
}

SCRIMP_DEVICE GroupScales load_scales(const uint8_t* data) { return read<GroupScales>(data); }
SCRIMP_DEVICE void store_scales(const GroupScales& scales, uint8_t* data) { write(data, scales); }

SCRIMP_DEVICE Bits plane_flags(const uint8_t* plane, int part) {
  const Bits own = 1u << (lane_numbers() + static_cast<uint32_t>(part * kLanes % 32));
  return (Bits)((read<uint32_t>(plane + part * kLanes / 32 * 4) & own) == own);
}

SCRIMP_DEVICE Vec rounded_to(Format format, Vec x) {
  if (format == Format::kFloat32) return x;
  return format == Format::kBFloat16 ? from_bfloat16(to_bfloat16(x)) : from_float16(to_float16(x));
}

using Longs = int64_t __attribute__((vector_size(8 * kLanes)));

template <class Integer>
SCRIMP_DEVICE void load_integers(Tile& x, const Integer* array, Block block) {
  const Integer* data = array + block.index * kBlock;
  Integer padded[kBlock];
  if (__builtin_expect(block.count < kBlock, 0)) {
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, data, block.count * sizeof(Integer));
    data = padded;
  }
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    if constexpr (sizeof(Integer) == 1) {
      x.part[i] = to_float(widen(read<Chars>(data + i * kLanes)));
    } else {
      Longs wide;
      std::memcpy(&wide, data + i * kLanes, sizeof wide);
      x.part[i] = to_float(__builtin_convertvector(wide, Bits));
    }
  }
}

template <class Integer>
SCRIMP_DEVICE void store_integers(const Tile& x, Integer* array, Block block) {
  Integer padded[kBlock];
  const bool is_partial = __builtin_expect(block.count < kBlock, 0);
  Integer* const data = is_partial ? padded : array + block.index * kBlock;
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    if constexpr (sizeof(Integer) == 1) {
      write(data + i * kLanes, to_chars(to_integer(x.part[i])));
    } else {
      const Longs wide = __builtin_convertvector(to_integer(x.part[i]), Longs);
      std::memcpy(data + i * kLanes, &wide, sizeof wide);
    }
  }
  if (is_partial) std::memcpy(array + block.index * kBlock, padded, block.count * sizeof(Integer));
}

}  // namespace scrimp::SCRIMP_TARGET
