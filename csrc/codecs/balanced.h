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

SCRIMP_DEVICE int first_column(const Rows& rows, Block block) {
  return static_cast<uint64_t>(rows.first_column + block.index * kBlock) %
         static_cast<uint32_t>(rows.width);
}

// Where the rows of a matrix fall in one block.
class BlockRows {
 public:
  SCRIMP_DEVICE BlockRows(const Rows& rows, Block block)
      : column_(first_column(rows, block)),
        size_(block.count),
        // A longer row ends in the block as one of kBlock elements would.
        width_(rows.width < kBlock ? rows.width : kBlock),
        skipped_(rows.width - column_ < width_ ? width_ - (rows.width - column_) : 0),
        reciprocal_(((1u << kShift) - 1) / width_ + 1) {
    if (kTileIsInRegisters) return;
    if (count() == 1) {
      SCRIMP_FOR_PARTS (i) numbers_[i] = Bits{};
    } else {
      SCRIMP_FOR_PARTS (i) numbers_[i] = worked_out(i);
    }
  }

  SCRIMP_DEVICE int column() const { return column_; }
  SCRIMP_DEVICE int size() const { return size_; }
  SCRIMP_DEVICE int count() const { return ((size_ - 1 + skipped_) * reciprocal_ >> kShift) + 1; }
  // The place in the block at which a row begins, or the block's end.
  SCRIMP_DEVICE int begin(int row) const {
    const int place = row * width_ - skipped_;
    return place < 0 ? 0 : place < size_ ? place : size_;
  }
  // Each element's row. That of the padding is undefined.
  SCRIMP_DEVICE Bits of_part(Part i) const {
    return kTileIsInRegisters ? worked_out(i) : numbers_[i];
  }

 private:
  SCRIMP_DEVICE Bits worked_out(Part i) const {
    return (element_numbers(i) + static_cast<uint32_t>(skipped_)) * reciprocal_ >> kShift;
  }

  // Enough for a product to equal the quotient of any number under 2 * kBlock.
  static constexpr int kShift = 20;
  int column_, size_, width_, skipped_;
  uint32_t reciprocal_;
  Bits numbers_[kParts];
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
  Window scales = open_columns(copy, rows, first_column(rows, block), false);
  SCRIMP_FOR_PARTS (i) x.set(i, x[i] * scales[i]);
}

// For a quad after the first, from the block's word.
SCRIMP_DEVICE int quad_offset(int quad) { return 2 + 2 * quad; }

// The factors that a quad's codes stand for, or their inverses, times `scale`.
SCRIMP_DEVICE FourFloats factors_of(uint32_t codes, bool inverses, float scale) {
  return FourFloats([&](Bits row) {
    const Bits code = (Bits{} + codes) >> 4u * row & 15u;
    const Bits exponent = inverses ? (127u + kLevelCode) - code : code + (127u - kLevelCode);
    return (code == 0u ? splat(0.f) : from_bits(exponent << 23)) * scale;
  });
}

// Each element's factor, times the block's scale. With kHasOneQuad no tile is needed.
template <bool kHasOneQuad>
class RowFactors {
 public:
  // `word` is the block's word, which lies at `trailer`.
  SCRIMP_DEVICE RowFactors(const BlockRows& rows, uint32_t word, const uint8_t* trailer,
                           float scale)
      : rows_(rows),
        first_(factors_of(rows.count() == 1 ? 0x1111 * kLevelCode : word, false, scale)) {
    if constexpr (!kHasOneQuad) {
      SCRIMP_FOR_PARTS (i) all_.part[i] = first_[rows.of_part(i)];
      SCRIMP_NO_UNROLL
      for (int quad = 1; 4 * quad < rows.count(); ++quad) {
        FourFloats factors = factors_of(read<uint16_t>(trailer + quad_offset(quad)), false, scale);
        SCRIMP_FOR_PARTS (i) {
          const Vec factor = factors[rows.of_part(i)];
          all_.part[i] =
              rows.of_part(i) >> 2 == static_cast<uint32_t>(quad) ? factor : all_.part[i];
        }
      }
    }
  }

  SCRIMP_DEVICE Vec operator[](Part i) const {
    return kHasOneQuad ? first_[rows_.of_part(i)] : all_.part[i];
  }

 private:
  const BlockRows& rows_;
  FourFloats first_;
  Tile all_;
};

// Divides the rows of x by their factors, and updates its sum of `squares`. It writes the quads
// after the first, and returns `word` with the first quad's codes in place of as many of its bits.
template <bool kHasOneQuad>
SCRIMP_DEVICE uint32_t level_rows(Tile& x, float& squares, const BlockRows& rows, uint8_t* trailer,
                                  int code_words, uint32_t word) {
  const int count = rows.count();
  if (!kHasOneQuad && is_leader()) {
    for (int later = 1; later <= code_words; ++later) write(trailer + 4 * later, uint32_t{0});
  }
  if (count == 1) return word;
  Tile squared;
  SCRIMP_FOR_PARTS (i) squared.part[i] = x.part[i] * x.part[i];
  const float mean = squares / static_cast<float>(rows.size());
  squares = 0.f;
  SCRIMP_NO_UNROLL
  for (int quad = 0; quad == 0 || (!kHasOneQuad && 4 * quad < count); ++quad) {
    uint32_t codes = 0;
    const int present = count - 4 * quad < 4 ? count - 4 * quad : 4;
    SCRIMP_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (k >= present) break;
      const int begin = rows.begin(4 * quad + k), end = rows.begin(4 * quad + k + 1);
      const float sum = sum_between(squared, begin, end);
      // Half its exponent, rounded, is that of the ratio of the roots. A NaN gets the top code.
      const float ratio = sum / (mean * static_cast<float>(end - begin));
      const int exponent = __builtin_bit_cast(uint32_t, ratio) >> 23 & 255u;
      const int unbounded = (exponent + 2) / 2 - 64 + kLevelCode;
      const uint32_t code = unbounded < 0 ? 0 : unbounded < kTopCode ? unbounded : kTopCode;
      const uint32_t weight = code == 0 ? 0 : (127u + 2 * (kLevelCode - code)) << 23;
      squares += sum * __builtin_bit_cast(float, weight);
      codes |= code << 4 * k;
    }
    FourFloats inverses = factors_of(codes, true, 1.f);
    SCRIMP_FOR_PARTS (i) {
      const Vec leveled = x.part[i] * inverses[rows.of_part(i)];
      if constexpr (kHasOneQuad) {
        x.part[i] = leveled;
      } else {
        x.part[i] = rows.of_part(i) >> 2 == static_cast<uint32_t>(quad) ? leveled : x.part[i];
      }
    }
    if (quad == 0) {
      word = word >> 4 * present << 4 * present | codes;
    } else if (is_leader()) {
      write(trailer + quad_offset(quad), static_cast<uint16_t>(codes));
    }
  }
  // The other threads are going to read the later quads.
  if (!kHasOneQuad) issue_loads();
  return word;
}

}  // namespace scrimp::SCRIMP_TARGET::balanced
