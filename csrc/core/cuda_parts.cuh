// A block of fp32 values on a GPU: eight registers in each lane of one warp. Lane l holds
// elements 4l..4l+3 of each half of the block, so a warp's accesses are contiguous.
#pragma once

#include <cuda_runtime.h>

#include "core/formats.h"

#define SCRIMP_TARGET cuda
#define SCRIMP_DEVICE __device__ __forceinline__
// Registers have no addresses: a tile indexed by a loop that is not unrolled spills to memory.
#define SCRIMP_UNROLL _Pragma("unroll")
#define SCRIMP_NO_UNROLL _Pragma("unroll 1")
#define SCRIMP_FOR_PARTS_BY(i, end, step) \
  SCRIMP_UNROLL                           \
  for (int i = 0; i < (end); i += (step))
#define SCRIMP_FOR_PARTS(i) SCRIMP_FOR_PARTS_BY (i, kParts, 1)

namespace scrimp::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr bool kTileIsInRegisters = true;
constexpr int kParts = kBlock / kWarp;

using Vec = float;
using Bits = uint32_t;

using Part = int;

SCRIMP_DEVICE Part next_in_group(Part part) { return part + 1; }
SCRIMP_DEVICE Part in_second_half(Part part) { return part + kParts / 2; }

struct Tile {
  Vec part[kParts];
};

SCRIMP_DEVICE Vec splat(float x) { return x; }
SCRIMP_DEVICE Bits bits_of(Vec x) { return __float_as_uint(x); }
SCRIMP_DEVICE Vec from_bits(Bits x) { return __uint_as_float(x); }
SCRIMP_DEVICE Vec to_float(Bits x) { return static_cast<float>(x); }
SCRIMP_DEVICE Bits to_integer(Vec x) { return static_cast<Bits>(x); }
SCRIMP_DEVICE Vec magnitude(Vec x) { return fabsf(x); }
SCRIMP_DEVICE Vec add_exact_product(Vec a, Vec b, Vec c) { return fmaf(b, c, a); }
SCRIMP_DEVICE Vec root(Vec x) { return sqrtf(x); }
SCRIMP_DEVICE Bits smaller(Bits a, Bits b) { return a < b ? a : b; }
SCRIMP_DEVICE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

template <class T>
SCRIMP_DEVICE T read(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
SCRIMP_DEVICE void write(void* to, T value) {
  *static_cast<T*>(to) = value;
}

SCRIMP_DEVICE unsigned lane() { return threadIdx.x % kWarp; }
SCRIMP_DEVICE bool is_leader() { return lane() == 0; }

SCRIMP_DEVICE void issue_loads() { __syncwarp(); }

template <uint32_t kFactor = 1>
SCRIMP_DEVICE Bits element_numbers(int part) {
  return lane() * (4 * kFactor) + (part / 4 * (kBlock / 2) + part % 4) * kFactor;
}

template <class T>
SCRIMP_DEVICE T warp_sum(T x) {
  SCRIMP_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

class TileSum {
 public:
  SCRIMP_DEVICE void add(int, Vec term) { sum_ += term; }
  SCRIMP_DEVICE float total() const { return warp_sum(sum_); }

 private:
  float sum_ = 0.f;
};

SCRIMP_DEVICE float sum_between(const Tile& x, uint32_t begin, uint32_t end) {
  TileSum sum;
  SCRIMP_FOR_PARTS (i) sum.add(i, element_numbers(i) - begin < end - begin ? x.part[i] : 0.f);
  return sum.total();
}

// The four repeat through the lanes, and a shuffle ignores the high bits of a lane's number.
class FourFloats {
 public:
  template <class OfNumbers>
  SCRIMP_DEVICE explicit FourFloats(OfNumbers of_numbers) : own_(of_numbers(lane() & 3u)) {}

  SCRIMP_DEVICE Vec operator[](Bits number) const { return __shfl_sync(kAllLanes, own_, number); }

 private:
  float own_;
};

SCRIMP_DEVICE bool is_true_everywhere(bool comparison) { return __all_sync(kAllLanes, comparison); }

// The vote shows that the warp stays together. Without it, ptxas compiles every later shuffle
// twice.
SCRIMP_DEVICE bool is_rare(bool condition) {
  return __builtin_expect(is_true_everywhere(condition), false);
}

// From sm_80 on, one instruction reduces a warp's integers.
SCRIMP_DEVICE uint32_t largest_lane(Bits x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
  SCRIMP_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    x = larger(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
#endif
}

SCRIMP_DEVICE uint32_t sum_of_lanes(Bits x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, x);
#else
  return warp_sum(x);
#endif
}

}  // namespace scrimp::cuda
