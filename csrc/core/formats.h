// How elements lie in memory. docs/formats.md describes the same layouts for users.
#pragma once

#include <cstdint>

// Always inlined: the linker could otherwise hand an AVX-512 copy to baseline code.
#define SCRIMP_ON_HOST inline __attribute__((always_inline))
#ifdef __CUDACC__
#define SCRIMP_ANYWHERE __host__ __device__ __forceinline__
#else
#define SCRIMP_ANYWHERE SCRIMP_ON_HOST
#endif

namespace scrimp {

// Every kernel works on blocks of this many elements, counted from the start of a tensor.
constexpr int kBlock = 256;
// Packed optimizer state has one scale for each group of this many elements.
constexpr int kGroup = 64;
constexpr int kGroups = kBlock / kGroup;
// A plane is one bit for each element of a block.
constexpr int kPlaneBytes = kBlock / 8;

// The last four are families: a member adds its width, which is its bits or the elements it keeps.
// A Balanced format also adds kPerCodeWord for each word of row codes after its block's first word.
enum class Format : uint16_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kOneBit,
  kFloat8,
  kState8,
  kState4,
  kAbsent,
  kRotated = 0x1000,
  kQsgd = 0x2000,
  kTopK = 0x3000,
  kBalanced = 0x4000,
};
constexpr int kPerCodeWord = 8;

SCRIMP_ANYWHERE constexpr int width(Format format) { return static_cast<int>(format) & 0xfff; }
SCRIMP_ANYWHERE constexpr Format family(Format format) {
  return format < Format::kRotated ? format : Format(static_cast<int>(format) - width(format));
}

// For Rotated and Balanced formats.
SCRIMP_ANYWHERE constexpr int plane_count(Format format) { return width(format) % kPerCodeWord; }
SCRIMP_ANYWHERE constexpr int code_words(Format format) { return width(format) / kPerCodeWord; }

// A run of elements in one format. An optional operand that is absent is Array{}.
struct Array {
  uint8_t* data = nullptr;
  Format format = Format::kAbsent;
  // Set inside a specialised kernel, for which the host has checked the address.
  bool is_known_aligned = false;

  SCRIMP_ANYWHERE bool exists() const { return format != Format::kAbsent; }
};

// The same elements as sent by `count` ranks, `stride` bytes apart.
struct Packets {
  Array first;
  int64_t stride = 0;
  int count = 1;
};

// How a job's elements lie in their matrix. Only Balanced formats need to know.
struct Rows {
  // Null, or the columns' scales and then their inverses, each repeated to column_table_length().
  const float* scales = nullptr;
  int32_t width = kBlock;
  int32_t first_column = 0;
};

// A block may start at any column, and both halves of the table stay aligned.
SCRIMP_ANYWHERE constexpr int column_table_length(int width) { return (width + kBlock + 2) & ~3; }

// One block of an array. Only the last may have fewer than kBlock elements.
struct Block {
  int64_t index;
  int count;
};

SCRIMP_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

SCRIMP_ANYWHERE constexpr bool is_float(Format format) { return format <= Format::kFloat16; }

SCRIMP_ANYWHERE constexpr int float_bytes(Format format) {
  return format == Format::kFloat32 ? 4 : 2;
}

SCRIMP_ANYWHERE constexpr int block_bytes(Format format) {
  switch (family(format)) {
    case Format::kFloat32:
    case Format::kBFloat16:
    case Format::kFloat16: return kBlock * float_bytes(format);
    case Format::kOneBit: return kBlock / 8 + 2 * 4;
    case Format::kFloat8: return kBlock + 4;
    case Format::kBalanced: return kPlaneBytes * plane_count(format) + 4 + 4 * code_words(format);
    case Format::kState8: return kBlock + kGroups * 4;
    case Format::kState4: return kBlock / 2 + kGroups * 4;
    case Format::kRotated:
    case Format::kQsgd: return kBlock / 8 * width(format) + 4;
    case Format::kTopK: return 4 * width(format) + (width(format) + 3) / 4 * 4;
    case Format::kAbsent: break;
  }
  return 0;
}

// Floats stop at the last element, and Float8 at its word. The others always hold whole blocks.
SCRIMP_ANYWHERE constexpr int64_t array_bytes(Format format, int64_t size) {
  if (format == Format::kFloat8) return 4 * (ceil_div(size, kBlock) + ceil_div(size, 4));
  return is_float(format) ? size * float_bytes(format)
                          : ceil_div(size, kBlock) * block_bytes(format);
}

// Whether four elements can move in one access.
SCRIMP_ANYWHERE bool is_aligned(const void* data, int element_bytes) {
  return (reinterpret_cast<uintptr_t>(data) & (4 * element_bytes - 1)) == 0;
}

SCRIMP_ANYWHERE uint8_t* block_data(Array array, Block block) {
  return array.data + block.index * block_bytes(array.format);
}

// The same for an array that is known to hold floats, which takes less code.
SCRIMP_ANYWHERE uint8_t* float_data(Array array, Block block) {
  return array.data + block.index * kBlock * float_bytes(array.format);
}

}  // namespace scrimp
