// The last arguments of each op that takes packets, which say how Balanced packets lie in their
// matrices. `Rows` in python/scrimp/_ops.py describes them.
#pragma once

#include <numeric>

#include "bindings/operands.h"

namespace scrimp::bindings {

// Completes a schema.
inline std::string with_rows(const std::string& start) {
  return start + ", int[] widths, int[] first_columns, Tensor[] scales) -> ()";
}

// As an operand, it is the table of the columns' scales.
struct RowsOperand : Operand {
  Rows rows;

  // A Balanced format gets room for the most rows that any block can have a part of.
  Format fit(Format format) const {
    if (family(format) != Format::kBalanced) return format;
    const int most = ceil_div(kBlock - std::gcd(rows.width, kBlock), rows.width) + 1;
    return Format(static_cast<int>(format) + (most + 3) / 8 * kPerCodeWord);
  }
};

class RowOperands {
 public:
  // The scales apply to the first of the formats.
  RowOperands(std::initializer_list<Format> formats, size_t count, const Integers& widths,
              const Integers& first_columns, const Tensors& scales)
      : widths_(widths), first_columns_(first_columns), scales_(scales) {
    bool has_rows = false;
    for (const Format format : formats) has_rows |= family(format) == Format::kBalanced;
    if ((!has_rows && !widths.empty()) ||
        (family(*formats.begin()) != Format::kBalanced && !scales.empty())) {
      refuse("got widths or scales for packets that are not balanced; leave them out");
    }
    if (has_rows) require_count("widths", widths.size(), count);
    require_count("first columns", first_columns.size(), widths.size());
    if (!scales.empty()) require_count("tables of scales", scales.size(), count);
  }

  RowsOperand at(const Operands& operands, size_t i) const {
    if (widths_.empty()) return {};
    const int64_t width = widths_[i], column = first_columns_[i];
    if (width < 1 || width > kWidest) {
      refuse(Name{"width", i}, " is ", width, ", but must be from 1 to ", kWidest);
    }
    if (column < 0 || column >= width || column % std::gcd(width, int64_t{kBlock}) != 0) {
      refuse(Name{"first column", i}, " is ", column, ", where no block of a matrix of ", width,
             " columns starts");
    }
    RowsOperand result = {{}, {nullptr, static_cast<int32_t>(width), static_cast<int32_t>(column)}};
    if (!scales_.empty() && scales_[i].numel() > 0) {
      static_cast<Operand&>(result) =
          operands.plain(scales_[i], {"table of scales", i}, ScalarType::Float,
                         2 * column_table_length(width), Access::kRead);
      result.rows.scales = reinterpret_cast<const float*>(result.array.data);
    }
    return result;
  }

 private:
  static constexpr int64_t kWidest = 1 << 24;
  const Integers& widths_;
  const Integers& first_columns_;
  const Tensors& scales_;
};

}  // namespace scrimp::bindings
