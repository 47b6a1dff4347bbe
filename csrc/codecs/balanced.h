// What makes a rotated block Balanced. A rotation spreads its error evenly, so a loud row or column
// would drown the others. Each element is therefore divided by a scale for its column and a factor
// for its row before the rotation, and multiplied by both after.
//
// The columns' scales come from the caller. The rows' factors travel in each block, as codes of
// four bits: 0 for a row that is silent, and otherwise the power of two nearest to the row's root
// mean square over the block's. Four codes make a quad. The first quad is the low half of the
// block's word, and the others follow that word. A block within one row needs no code.
#pragma once

#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET::balanced {

// The code of a row that is as loud as its block.
constexpr int kLevelCode = 13, kTopCode = 15;

// Where the rows of a matrix fall in one block.
class BlockRows {
 public:
  SCRIMP_DEVICE BlockRows(const Rows& rows, Block block)
      : column_(static_cast<uint64_t>(rows.first_column + block.index * kBlock) %
                static_cast<uint32_t>(rows.width)),
        size_(block.count),
        // A longer row ends in the block as one of kBlock elements would.
        width_(rows.width < kBlock ? rows.width : kBlock),
        skipped_(rows.width - column_ < width_ ? width_ - (rows.width - column_) : 0),
        reciprocal_(((1u << kShift) - 1) / width_ + 1) {}

  SCRIMP_DEVICE int column() const { return column_; }
  SCRIMP_DEVICE int size() const { return size_; }
  SCRIMP_DEVICE int count() const { return ((size_ - 1 + skipped_) * reciprocal_ >> kShift) + 1; }
  // The place in the block at which a row begins, or the block's end.
  SCRIMP_DEVICE int begin(int row) const {
    const int place = row * width_ - skipped_;
    return place < 0 ? 0 : place < size_ ? place : size_;
  }
  SCRIMP_DEVICE Bits of_part(Part i) const {
    return (element_numbers(i) + static_cast<uint32_t>(skipped_)) * reciprocal_ >> kShift;
  }

 private:
  // Enough for a product to equal the quotient of any number under 2 * kBlock.
  static constexpr int kShift = 20;
  int column_, size_, width_, skipped_;
  uint32_t reciprocal_;
};

// The scales of a block's columns, or their inverses. They are ones if the caller gave none.
SCRIMP_DEVICE Window open_columns(Tile& copy, const Rows& rows, int column, bool inverses) {
  Block whole = {0, kBlock};
  Array array;
  if (rows.scales) {
    array = {reinterpret_cast<uint8_t*>(const_cast<float*>(rows.scales) + column +
                                        (inverses ? column_table_length(rows.width) : 0)),
             Format::kFloat32};
  }
  Window window(copy, array, whole);
  if (!rows.scales) {
    fill(copy, 1.f);
  } else if (window.is_copy) {
    load_floats(copy, array, whole);
  }
  return window;
}

// Multiplies a decoded block by its columns' scales, if it has any.
SCRIMP_DEVICE void scale_columns(const Window& x, const Rows& rows, Block block) {
  if (!rows.scales) return;
  Tile copy;
  Window scales = open_columns(copy, rows, BlockRows(rows, block).column(), false);
  SCRIMP_FOR_PARTS (i) x.set(i, x[i] * scales[i]);
}

SCRIMP_DEVICE int quad_offset(int quad) { return quad == 0 ? 0 : 2 + 2 * quad; }

// Gives the elements in the four rows of a quad their factors, times `scale`. The first quad sets
// all the elements, and the later ones correct theirs.
SCRIMP_DEVICE void spread_quad(Tile& factors, const BlockRows& rows, uint32_t quad, uint32_t codes,
                               float scale) {
  FourFloats table([&](Bits row) {
    const Bits code = (Bits{} + codes) >> 4u * row & 15u;
    return (code == 0u ? splat(0.f) : from_bits((code + (127u - kLevelCode)) << 23)) * scale;
  });
  SCRIMP_FOR_PARTS (i) {
    const Bits row = rows.of_part(i);
    const Vec factor = table[row];
    if (quad == 0) {
      factors.part[i] = factor;
    } else {
      factors.part[i] = row >> 2 == quad ? factor : factors.part[i];
    }
  }
}

// `trailer` is the block's word, and `quads` how many its format has room for.
SCRIMP_DEVICE void load_factors(Tile& factors, const BlockRows& rows, const uint8_t* trailer,
                                int quads, float scale) {
  if (rows.count() == 1) return fill(factors, scale);
  SCRIMP_NO_UNROLL
  for (int quad = 0; quad == 0 || (quad < quads && 4 * quad < rows.count()); ++quad) {
    spread_quad(factors, rows, quad, read<uint16_t>(trailer + quad_offset(quad)), scale);
  }
}

// Divides the rows of x by their factors, and updates its sum of `squares`. It writes the quads
// after the first, and returns `word` with the first quad's codes in place of as many of its bits.
SCRIMP_DEVICE uint32_t level_rows(Tile& x, float& squares, Tile& factors, const BlockRows& rows,
                                  uint8_t* trailer, int quads, uint32_t word) {
  const int count = rows.count();
  if (is_leader()) {
    for (int quad = 1; quad < quads; ++quad) write(trailer + quad_offset(quad), uint16_t{0});
  }
  if (count == 1) {
    fill(factors, 1.f);
    return word;
  }
  Tile squared;
  SCRIMP_FOR_PARTS (i) squared.part[i] = x.part[i] * x.part[i];
  const float mean = squares / static_cast<float>(rows.size());
  squares = 0.f;
  SCRIMP_NO_UNROLL
  for (int quad = 0; quad == 0 || (quad < quads && 4 * quad < count); ++quad) {
    uint32_t codes = 0;
    const int present = count - 4 * quad < 4 ? count - 4 * quad : 4;
    SCRIMP_NO_UNROLL
    for (int k = 0; k < present; ++k) {
      const int begin = rows.begin(4 * quad + k), end = rows.begin(4 * quad + k + 1);
      const float sum = sum_between(squared, begin, end);
      // Half its exponent, rounded, is that of the ratio of the roots. A NaN gets the top code.
      const float ratio = sum / (mean * static_cast<float>(end - begin));
      const int exponent = __builtin_bit_cast(uint32_t, ratio) >> 23 & 255u;
      const int unbounded = (exponent + 2) / 2 - 64 + kLevelCode;
      if (unbounded <= 0) continue;
      const uint32_t code = unbounded < kTopCode ? unbounded : kTopCode;
      squares += sum * __builtin_bit_cast(float, (127u + 2 * (kLevelCode - code)) << 23);
      codes |= code << 4 * k;
    }
    spread_quad(factors, rows, quad, codes, 1.f);
    if (quad == 0) {
      word = word >> 4 * present << 4 * present | codes;
    } else if (is_leader()) {
      write(trailer + quad_offset(quad), static_cast<uint16_t>(codes));
    }
  }
  SCRIMP_FOR_PARTS (i) {
    // The inverse of a power of two is its exponent, negated.
    const Vec factor = factors.part[i];
    x.part[i] *= factor > 0.f ? from_bits(0x7f000000u - bits_of(factor)) : splat(0.f);
  }
  return word;
}

}  // namespace scrimp::SCRIMP_TARGET::balanced
