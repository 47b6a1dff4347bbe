// A block of fp32 values on the CPU, as consecutive vectors, and the loops and sums over them.
#pragma once

#include "core/cpu_vec.h"
#include "core/formats.h"

// Unrolling all of a loop keeps a tile in registers where it fits. Elsewhere it only adds spills.
#if defined(__AVX512F__)
#define SCRIMP_UNROLL_IF_TILE_FITS SCRIMP_UNROLL
#else
#define SCRIMP_UNROLL_IF_TILE_FITS _Pragma("GCC unroll 1")
#endif

// The inner loop covers one group and is unrolled, so a part's place in its group is a constant.
#define SCRIMP_FOR_PARTS_BY(i, end, step)                                    \
  SCRIMP_UNROLL_IF_TILE_FITS                                                 \
  for (int group = 0; group < (end) / kPartsPerGroup; ++group) SCRIMP_UNROLL \
  for (int place = 0; place < kPartsPerGroup; place += (step))               \
    if (Part i = {group, place}; true)

#define SCRIMP_FOR_PARTS(i) SCRIMP_FOR_PARTS_BY (i, kParts, 1)

namespace scrimp::SCRIMP_TARGET {

constexpr bool kTileIsInRegisters = false;
constexpr int kParts = kBlock / kLanes;
constexpr int kPartsPerGroup = kGroup / kLanes;

// The number of a vector in a tile. GCC cannot find the group and the place again in their sum.
struct Part {
  int group, place;

  SCRIMP_DEVICE Part(int group, int place) : group(group), place(place) {}
  SCRIMP_DEVICE Part(int number) : Part(number / kPartsPerGroup, number % kPartsPerGroup) {}
  SCRIMP_DEVICE operator int() const { return group * kPartsPerGroup + place; }
};

SCRIMP_DEVICE Part next_in_group(Part part) { return {part.group, part.place + 1}; }
SCRIMP_DEVICE Part in_second_half(Part part) { return {part.group + kGroups / 2, part.place}; }

struct Tile {
  Vec part[kParts];
};

SCRIMP_DEVICE bool is_leader() { return true; }

SCRIMP_DEVICE void issue_loads() {}

template <uint32_t kFactor>
struct MultiplesTable {
  alignas(64) uint32_t values[kBlock] = {};

  constexpr MultiplesTable() {
    for (uint32_t i = 0; i < kBlock; ++i) values[i] = i * kFactor;
  }
};
template <uint32_t kFactor>
inline constexpr MultiplesTable<kFactor> kMultiples;

template <uint32_t kFactor = 1>
SCRIMP_DEVICE Bits element_numbers(int part) {
  return read<Bits>(kMultiples<kFactor>.values + part * kLanes);
}

// Sixteen running sums whatever the vector width, so every instruction set adds in one order.
class TileSum {
 public:
  SCRIMP_DEVICE void add(Part part, Vec term) { sums_[part.place % kSums] += term; }

  SCRIMP_DEVICE float total() {
    for (int width = kSums / 2; width > 0; width /= 2) {
      for (int k = 0; k < width; ++k) sums_[k] += sums_[k + width];
    }
    return across_lanes(sums_[0], [](Vec a, Vec b) { return a + b; })[0];
  }

 private:
  static constexpr int kSums = 16 / kLanes;
  Vec sums_[kSums] = {};
};

SCRIMP_DEVICE float sum_between(const Tile& x, uint32_t begin, uint32_t end) {
  constexpr int kRun = 16 / kLanes;
  TileSum sum;
  for (uint32_t run = begin / 16; 16 * run < end; ++run) {
    SCRIMP_UNROLL
    for (int place = 0; place < kRun; ++place) {
      const int part = run * kRun + place;
      sum.add({0, place}, element_numbers(part) - begin < end - begin ? x.part[part] : splat(0.f));
    }
  }
  return sum.total();
}

// The four repeat through a vector, so that the higher bits of an index do not count.
class FourFloats {
 public:
  template <class OfNumbers>
  SCRIMP_DEVICE explicit FourFloats(OfNumbers of_numbers)
      : values_(of_numbers(lane_numbers() & 3u)) {}

  SCRIMP_DEVICE Vec operator[](Bits numbers) const {
#if defined(__AVX512F__)
    return _mm512_maskz_permutevar_ps(0xffff, values_, (__m512i)numbers);
#elif defined(__AVX2__)
    return _mm256_permutevar_ps(values_, (__m256i)numbers);
#else
    Vec picked;
    for (int i = 0; i < kLanes; ++i) picked[i] = values_[numbers[i] & 3u];
    return picked;
#endif
  }

 private:
  Vec values_;
};

SCRIMP_DEVICE uint32_t largest_lane(Bits x) {
  return across_lanes(x, [](Bits a, Bits b) { return larger(a, b); })[0];
}

}  // namespace scrimp::SCRIMP_TARGET
