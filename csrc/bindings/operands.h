// Checks an op's tensors and turns them into plain arrays. Every op builds all of its jobs through
// these checks before it runs any, so a refused call has written nothing.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/formats.h"

namespace scrimp::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// An operand as errors name it: "residual 3".
struct Name {
  const char* role;
  size_t index;
};
std::ostream& operator<<(std::ostream& out, Name name);

// An array and the bytes that it covers.
struct Operand {
  Array array;
  int64_t bytes = 0;
  Name name = {};

  operator Array() const { return array; }
};

struct PacketsOperand : Operand {
  Packets packets;
};

enum class Access { kRead, kWrite };

Format codec_format(const std::string& codec);
Format state_format(int64_t bits);

void require_count(const char* role, size_t count, size_t expected);
void require_separate(std::initializer_list<Operand> operands);

// The operands of one call, which all lie on the device of its first tensor.
class Operands {
 public:
  explicit Operands(const Tensor& first) : first_(first), device_(first.device()) {}

  const torch::stable::Device& device() const { return device_; }

  // Contiguous fp32, bf16 or fp16, of `size` elements.
  Operand floats(const Tensor& tensor, Name name, int64_t size, Access access) const;
  // The same from a list that may be empty, which leaves the operand absent.
  Operand residual(const Tensors& residuals, size_t index, int64_t size) const;
  // The bytes of `size` elements in `format`.
  Operand packed(const Tensor& tensor, Name name, Format format, int64_t size, Access access) const;
  // One packet, or a matrix with one in each row.
  PacketsOperand packets(const Tensor& tensor, Name name, Format format, int64_t size) const;
  Operand state(const Tensor& tensor, Name name, Format format, int64_t size, Access access) const;
  // `size` contiguous elements of `type`, which start on a multiple of `alignment` bytes.
  Operand plain(const Tensor& tensor, Name name, ScalarType type, int64_t size, Access access,
                int alignment = 1) const;
  // One element, of `type`.
  void* scalar(const Tensor& tensor, Name name, ScalarType type, Access access) const;

  // Uninitialised memory from torch's allocator, on the device.
  Tensor scratch(int64_t bytes) const;

 private:
  void require_device(const Tensor& tensor, Name name) const;
  uint8_t* data(const Tensor& tensor, Name name, Access access) const;
  Operand bytes_at(uint8_t* data, int64_t bytes, Name name, Format format, int64_t size) const;

  Tensor first_;
  torch::stable::Device device_;
};

}  // namespace scrimp::bindings
