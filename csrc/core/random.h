// Counter-based random bits: a function of a key and an element's index, with no state. Threads,
// back ends and restarts therefore agree, and torch's generator is left alone.
#pragma once

#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET {

// The output function of Steele, Lea and Flood's SplitMix64.
SCRIMP_DEVICE uint64_t derive_key(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

class Noise {
 public:
  // `start` is the index of the job's first element within the whole parameter.
  SCRIMP_DEVICE Noise(uint64_t key, int64_t start, Block block)
      : offset_(static_cast<uint32_t>(key) +
                static_cast<uint32_t>(start + block.index * kBlock) * kSpread),
        mask_(static_cast<uint32_t>(key >> 32)) {}

  // Other bits for the same elements.
  SCRIMP_DEVICE Noise stream(uint32_t number) const {
    Noise other = *this;
    other.offset_ += number * 0x632be5abu;
    other.mask_ += number * 0x85157af5u;
    return other;
  }

  // Use the high bits: the last multiplication does not mix the low ones.
  SCRIMP_DEVICE Bits bits(int part) const {
    Bits x = element_numbers(part) * kSpread + offset_;
    x = (x ^ x >> 16 ^ mask_) * 0x7feb352du;
    return (x ^ x >> 15) * 0x846ca68bu;
  }

  // Uniform in [0, 1).
  SCRIMP_DEVICE Vec uniform(int part) const { return to_float(bits(part) >> 8) * 0x1p-24f; }

 private:
  static constexpr uint32_t kSpread = 0x9e3779b9u;
  uint32_t offset_;
  uint32_t mask_;
};

}  // namespace scrimp::SCRIMP_TARGET
