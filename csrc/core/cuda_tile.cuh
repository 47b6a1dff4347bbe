// A block of fp32 values on a GPU: eight registers in each lane of one warp. Lane l holds
// elements 4l..4l+3 of each half of the block, so a warp's 16-byte accesses are contiguous.
// core/tile.h states what each primitive does. All 32 lanes must call each one together.
#pragma once

#include <cuda_runtime.h>
// The runtime comes first: the headers below use its qualifiers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/formats.h"

#define SCRIMP_TARGET cuda
#define SCRIMP_DEVICE __device__ __forceinline__
// Registers have no addresses: a tile indexed by a loop that is not unrolled spills to memory.
#define SCRIMP_UNROLL _Pragma("unroll")
#define SCRIMP_UNROLL_PARTS SCRIMP_UNROLL

namespace scrimp::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kParts = kBlock / kWarp;

using Vec = float;
using Bits = uint32_t;

struct Tile {
  Vec part[kParts];
};

struct HalfTileBytes {
  Bits part[kParts / 2];
};

// The scales of the two groups that this lane has elements of.
struct GroupScales {
  float group[2];

  SCRIMP_DEVICE Vec of_part(int part) const { return group[part / 4]; }
};

// Other warps hide the wait for memory.
struct Lookahead {
  SCRIMP_DEVICE Lookahead(Array, Block) {}
  SCRIMP_DEVICE void fetch(int) const {}
};

SCRIMP_DEVICE Vec splat(float x) { return x; }
SCRIMP_DEVICE Bits bits_of(Vec x) { return __float_as_uint(x); }
SCRIMP_DEVICE Vec from_bits(Bits x) { return __uint_as_float(x); }
SCRIMP_DEVICE Vec to_float(Bits x) { return static_cast<float>(x); }
SCRIMP_DEVICE Bits to_integer(Vec x) { return static_cast<Bits>(x); }
SCRIMP_DEVICE Vec root(Vec x) { return sqrtf(x); }

template <class T>
SCRIMP_DEVICE T read(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
SCRIMP_DEVICE void write(void* to, T value) {
  *static_cast<T*>(to) = value;
}

SCRIMP_DEVICE int lane() { return threadIdx.x % kWarp; }
SCRIMP_DEVICE bool is_leader() { return lane() == 0; }
SCRIMP_DEVICE Bits element_numbers(int part) {
  return part / 4 * (kBlock / 2) + lane() * 4 + part % 4;
}

template <class T>
SCRIMP_DEVICE T warp_sum(T x) {
  SCRIMP_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

SCRIMP_DEVICE float from_16_bits(uint32_t bits, Format format) {
  return format == Format::kBFloat16 ? from_bits(bits << 16)
                                     : __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

SCRIMP_DEVICE uint32_t to_16_bits(float x, Format format) {
  return format == Format::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(x))
                                     : __half_as_ushort(__float2half_rn(x));
}

SCRIMP_DEVICE bool allows_wide_access(const uint8_t* data, Block block) {
  return block.count == kBlock && reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

// Sixteen bytes of a 16-bit type are eight neighbours, and a lane owns two runs of four. So even
// lanes access the first half of the block, odd lanes the second, and each pair trades a run.
SCRIMP_DEVICE int paired_offset() { return lane() % 2 * kBlock + lane() / 2 * 16; }

SCRIMP_DEVICE uint4 trade_with_neighbour(uint4 words) {
  const bool is_odd = lane() % 2;
  const uint32_t a = __shfl_xor_sync(kAllLanes, is_odd ? words.x : words.z, 1);
  const uint32_t b = __shfl_xor_sync(kAllLanes, is_odd ? words.y : words.w, 1);
  return is_odd ? uint4{a, b, words.z, words.w} : uint4{words.x, words.y, a, b};
}

SCRIMP_DEVICE void load_floats(Tile& x, Array array, Block block) {
  const uint8_t* data = block_data(array, block);
  const Format format = array.format;
  if (!allows_wide_access(data, block)) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int element = element_numbers(i);
      x.part[i] = element >= block.count ? 0.f
                  : format == Format::kFloat32
                      ? read<float>(data + 4 * element)
                      : from_16_bits(read<uint16_t>(data + 2 * element), format);
    }
  } else if (format == Format::kFloat32) {
    const float4 low = read<float4>(data + 16 * lane());
    const float4 high = read<float4>(data + 16 * (kWarp + lane()));
    x = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    const uint4 own = trade_with_neighbour(read<uint4>(data + paired_offset()));
    const uint32_t words[] = {own.x, own.y, own.z, own.w};
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) x.part[i] = from_16_bits(words[i / 2] >> i % 2 * 16, format);
  }
}

struct Loaded : Tile {
  SCRIMP_DEVICE Loaded(Array array, Block block) { load_floats(*this, array, block); }
  SCRIMP_DEVICE Vec operator[](int i) const { return part[i]; }
};

SCRIMP_DEVICE void store_floats(const Tile& x, Array array, Block block) {
  uint8_t* data = block_data(array, block);
  const Format format = array.format;
  if (!allows_wide_access(data, block)) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int element = element_numbers(i);
      if (element >= block.count) continue;
      if (format == Format::kFloat32) {
        write(data + 4 * element, x.part[i]);
      } else {
        write(data + 2 * element, static_cast<uint16_t>(to_16_bits(x.part[i], format)));
      }
    }
  } else if (format == Format::kFloat32) {
    write(data + 16 * lane(), float4{x.part[0], x.part[1], x.part[2], x.part[3]});
    write(data + 16 * (kWarp + lane()), float4{x.part[4], x.part[5], x.part[6], x.part[7]});
  } else {
    uint32_t words[4];
    SCRIMP_UNROLL
    for (int w = 0; w < 4; ++w) {
      words[w] = to_16_bits(x.part[2 * w], format) | to_16_bits(x.part[2 * w + 1], format) << 16;
    }
    write(data + paired_offset(), trade_with_neighbour({words[0], words[1], words[2], words[3]}));
  }
}

template <class Term>
SCRIMP_DEVICE float tile_sum(const Tile& x, Term term) {
  float sum = 0.f;
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) sum += term(x.part[i]);
  return warp_sum(sum);
}

template <class OfPart>
SCRIMP_DEVICE uint32_t tile_max(OfPart of_part) {
  uint32_t largest = 0;
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) largest = max(largest, of_part(i));
  SCRIMP_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  return largest;
}

template <int kDistance>
SCRIMP_DEVICE void butterflies_within_lane(Tile& x) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    if (i & kDistance) continue;
    const float a = x.part[i], b = x.part[i | kDistance];
    x.part[i] = a + b, x.part[i | kDistance] = a - b;
  }
}

// The bits of an element's number from the lowest up, as on the CPU: two within a lane, five
// across lanes, and the half.
template <class OfPart>
SCRIMP_DEVICE void hadamard(Tile& x, OfPart of_part) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) x.part[i] = of_part(i);
  butterflies_within_lane<1>(x);
  butterflies_within_lane<2>(x);
  SCRIMP_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float sign = lane() & distance ? -1.f : 1.f;
    SCRIMP_UNROLL
    for (float& own : x.part) own = fmaf(own, sign, __shfl_xor_sync(kAllLanes, own, distance));
  }
  butterflies_within_lane<4>(x);
}

template <class Fill, class Finish>
SCRIMP_DEVICE void hadamard_of_planes(Tile& x, const uint8_t*, int, Fill fill, Finish finish) {
  fill();
  hadamard(x, [&](int i) { return x.part[i]; });
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) x.part[i] = finish(i, x.part[i]);
}

// Each lane writes one byte: eight elements, which a pair of neighbouring lanes voted on.
template <class IsSet>
SCRIMP_DEVICE int store_votes(uint8_t* plane, IsSet is_set) {
  int count = 0;
  uint32_t byte = 0;
  SCRIMP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = __ballot_sync(kAllLanes, is_set(i));
    const uint32_t high = __ballot_sync(kAllLanes, is_set(i + 4));
    const uint32_t pair = (lane() < 16 ? low : high) >> lane() % 16 * 2;
    byte |= ((pair & 1u) | (pair & 2u) << 3) << i;
    count += __popc(low) + __popc(high);
  }
  plane[lane()] = static_cast<uint8_t>(byte);
  return count;
}

SCRIMP_DEVICE int store_signs(const Tile& x, uint8_t* signs) {
  return store_votes(signs, [&](int i) { return x.part[i] >= 0.f; });
}

SCRIMP_DEVICE void store_plane(const Bits (&codes)[kParts], int bit, uint8_t* plane) {
  store_votes(plane, [&](int i) { return codes[i] >> bit & 1u; });
}

SCRIMP_DEVICE void load_signs(Tile& x, const uint8_t* signs, float negative, float non_negative) {
  SCRIMP_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const uint32_t nibble = signs[i / 4 * 16 + lane() / 2] >> lane() % 2 * 4;
    x.part[i] = nibble >> i % 4 & 1u ? non_negative : negative;
  }
}

SCRIMP_DEVICE HalfTileBytes load_bytes(const uint8_t* data) {
  const uint32_t word = read<uint32_t>(data + 4 * lane());
  return {{word & 0xffu, word >> 8 & 0xffu, word >> 16 & 0xffu, word >> 24}};
}

SCRIMP_DEVICE void store_bytes(const HalfTileBytes& bytes, uint8_t* data) {
  write(data + 4 * lane(),
        bytes.part[0] | bytes.part[1] << 8 | bytes.part[2] << 16 | bytes.part[3] << 24);
}

constexpr int kLanesPerGroup = kGroup / 4;

SCRIMP_DEVICE GroupScales largest_magnitudes(const Tile& x) {
  GroupScales scales;
  SCRIMP_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t largest = 0;
    SCRIMP_UNROLL
    for (int i = 0; i < 4; ++i) largest = max(largest, bits_of(x.part[4 * half + i]) & 0x7fffffffu);
    SCRIMP_UNROLL
    for (int distance = kLanesPerGroup / 2; distance > 0; distance /= 2) {
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    scales.group[half] = from_bits(largest);
  }
  return scales;
}

SCRIMP_DEVICE GroupScales load_scales(const uint8_t* data) {
  data += lane() / kLanesPerGroup * 4;
  return {{read<float>(data), read<float>(data + 8)}};
}

SCRIMP_DEVICE void store_scales(const GroupScales& scales, uint8_t* data) {
  __syncwarp();  // Other lanes read the old scales from here.
  if (lane() % kLanesPerGroup != 0) return;
  data += lane() / kLanesPerGroup * 4;
  write(data, scales.group[0]);
  write(data + 8, scales.group[1]);
}

SCRIMP_DEVICE Bits plane_flags(const uint8_t* plane, int part) {
  return 0u - (plane[part / 4 * 16 + lane() / 2] >> (lane() % 2 * 4 + part % 4) & 1u);
}

SCRIMP_DEVICE Vec rounded_to(Format format, Vec x) {
  return format == Format::kFloat32 ? x : from_16_bits(to_16_bits(x, format), format);
}

template <class Integer>
SCRIMP_DEVICE void load_integers(Tile& x, const Integer* array, Block block) {
  const Integer* data = array + block.index * kBlock;
  const auto* bytes = reinterpret_cast<const uint8_t*>(data);
  if (!allows_wide_access(bytes, block)) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int element = element_numbers(i);
      x.part[i] = element < block.count ? to_float(static_cast<Bits>(data[element])) : 0.f;
    }
  } else if constexpr (sizeof(Integer) == 1) {
    const HalfTileBytes halves[] = {load_bytes(bytes), load_bytes(bytes + kBlock / 2)};
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) x.part[i] = to_float(halves[i / 4].part[i % 4]);
  } else {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; i += 2) {
      // The high words are zero. Using them keeps the load in one piece.
      const uint4 pair = read<uint4>(data + element_numbers(i));
      x.part[i] = to_float(pair.x | pair.y), x.part[i + 1] = to_float(pair.z | pair.w);
    }
  }
}

template <class Integer>
SCRIMP_DEVICE void store_integers(const Tile& x, Integer* array, Block block) {
  Integer* const data = array + block.index * kBlock;
  auto* const bytes = reinterpret_cast<uint8_t*>(data);
  if (!allows_wide_access(bytes, block)) {
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const int element = element_numbers(i);
      if (element < block.count) data[element] = static_cast<Integer>(to_integer(x.part[i]));
    }
  } else if constexpr (sizeof(Integer) == 1) {
    HalfTileBytes halves[2];
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; ++i) halves[i / 4].part[i % 4] = to_integer(x.part[i]);
    store_bytes(halves[0], bytes);
    store_bytes(halves[1], bytes + kBlock / 2);
  } else {
    // Addressed as above, nvcc would split these stores to share code with that branch.
    auto* const pairs = reinterpret_cast<uint4*>(bytes) + 2 * lane();
    SCRIMP_UNROLL
    for (int i = 0; i < kParts; i += 2) {
      pairs[i / 4 * 2 * kWarp + i / 2 % 2] = {to_integer(x.part[i]), 0u, to_integer(x.part[i + 1]),
                                              0u};
    }
  }
}

}  // namespace scrimp::cuda
