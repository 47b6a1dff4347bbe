// The ops that shrink saved tensors. python/scrimp/_ops.py describes their arguments.
#include <cfloat>

#include "activations/jobs.h"
#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/run.h"

namespace scrimp::bindings {
namespace {

template <class T>
T* elements(const Operand& operand) {
  return reinterpret_cast<T*>(operand.array.data);
}

Operand planes_of(const Operands& operands, const Tensor& tensor, const char* role, int64_t size,
                  int64_t bits, Access access) {
  const int64_t bytes = ceil_div(size, kBlock) * bits * kPlaneBytes;
  return operands.plain(tensor, {role, 0}, ScalarType::Byte, bytes, access, /*alignment*/ 4);
}

struct MaskOperand : Operand {
  MaskElements values;
};

MaskOperand mask_elements(const Operands& operands, const Tensor& tensor, Name name,
                          Access access) {
  if (tensor.scalar_type() == ScalarType::Bool) {
    const Operand bools = operands.plain(tensor, name, ScalarType::Bool, tensor.numel(), access);
    return {bools, {bools.array.data, {}}};
  }
  const Operand floats = operands.floats(tensor, name, tensor.numel(), access);
  return {floats, {nullptr, floats}};
}

void pack_mask(Tensor input, Tensor mask, Tensor constants) {
  const Operands operands(input);
  const int64_t size = input.numel();
  const int64_t reports = input.scalar_type() == ScalarType::Bool ? 0 : chunk_count<PackMask>(size);
  const MaskOperand from = mask_elements(operands, input, {"input", 0}, Access::kRead);
  const Operand to = planes_of(operands, mask, "mask", size, 1, Access::kWrite);
  const Operand found =
      operands.plain(constants, {"constants", 0}, ScalarType::Float, reports, Access::kWrite);
  require_separate({from, to, found});
  run(operands.device(), PackMask{}, {{from.values, to.array.data, elements<float>(found), size}});
}

void unpack_mask(Tensor mask, double constant, Tensor output) {
  const Operands operands(output);
  const int64_t size = output.numel();
  const MaskOperand to = mask_elements(operands, output, {"output", 0}, Access::kWrite);
  const Operand from = planes_of(operands, mask, "mask", size, 1, Access::kRead);
  require_separate({from, to});
  if (to.values.bools && constant != 1) refuse("constant is ", constant, "; for bools, pass 1");
  run(operands.device(), UnpackMask{static_cast<float>(constant)},
      {{from.array.data, to.values, size}});
}

template <class Kernel>
void run_with_mask(const Kernel& kernel, const Tensor& input, const Tensor& output,
                   const Tensor& mask, Access mask_access) {
  const Operands operands(input);
  const int64_t size = input.numel();
  const Operand from = operands.floats(input, {"input", 0}, size, Access::kRead);
  const Operand to = operands.floats(output, {"output", 0}, size, Access::kWrite);
  const Operand bits = planes_of(operands, mask, "mask", size, 1, mask_access);
  require_separate({from, to, bits});
  run(operands.device(), kernel, {{from, to, bits.array.data, size}});
}

void relu(Tensor input, Tensor output, Tensor mask) {
  run_with_mask(Relu{}, input, output, mask, Access::kWrite);
}

void apply_mask(Tensor input, Tensor output, Tensor mask, std::optional<double> scale) {
  const ApplyMask kernel{static_cast<float>(scale.value_or(1)), !scale};
  run_with_mask(kernel, input, output, mask, Access::kRead);
}

void choose_widths(Tensor input, double bound, Tensor widths) {
  if (!(bound > 0)) refuse("bound is ", bound, ", but must be positive");
  const Operands operands(input);
  const int64_t size = input.numel(), blocks = ceil_div(size, kBlock);
  if (blocks > INT32_MAX / 32) {
    refuse("input has ", size, " elements, too many to count its planes in an int32; split it");
  }
  const Operand from = operands.floats(input, {"input", 0}, size, Access::kRead);
  const Operand to = operands.plain(widths, {"widths", 0}, ScalarType::Int, blocks, Access::kWrite);
  require_separate({from, to});
  run(operands.device(), ChooseWidths{static_cast<float>(std::min<double>(bound, FLT_MAX))},
      {{from, elements<int32_t>(to), size}});
}

Records records_for(const Operands& operands, const Operand& values, int64_t size,
                    const Tensor& records, int64_t bits, const std::optional<Tensor>& plane_ends,
                    Access access) {
  if (plane_ends ? bits != 0 : bits != 2 && bits != 4 && bits != 8) {
    refuse("bits is ", bits, ", but must be 2, 4 or 8, or 0 with plane_ends");
  }
  const int64_t blocks = ceil_div(size, kBlock);
  const int64_t bytes = plane_ends ? std::max(records.numel(), blocks * kRangeBytes)
                                   : blocks * (kRangeBytes + bits * kPlaneBytes);
  const Operand data =
      operands.plain(records, {"records", 0}, ScalarType::Byte, bytes, access, /*alignment*/ 4);
  const Operand ends = plane_ends ? operands.plain(*plane_ends, {"plane_ends", 0}, ScalarType::Int,
                                                   blocks, Access::kRead)
                                  : Operand{};
  require_separate({values, data, ends});
  return {data.array.data, bytes, elements<int32_t>(ends), static_cast<int>(bits)};
}

void quantize(Tensor input, Tensor records, int64_t bits, std::optional<Tensor> plane_ends,
              int64_t key) {
  const Operands operands(input);
  const int64_t size = input.numel();
  const Operand from = operands.floats(input, {"input", 0}, size, Access::kRead);
  const Records to = records_for(operands, from, size, records, bits, plane_ends, Access::kWrite);
  run(operands.device(), Quantize{static_cast<uint64_t>(key)}, {{from, to, size}});
}

void dequantize(Tensor records, int64_t bits, std::optional<Tensor> plane_ends,
                std::optional<int64_t> key, Tensor output) {
  if (key && plane_ends) refuse("got a key with plane_ends, which round without noise; drop it");
  const Operands operands(output);
  const int64_t size = output.numel();
  const Operand to = operands.floats(output, {"output", 0}, size, Access::kWrite);
  const Records from = records_for(operands, to, size, records, bits, plane_ends, Access::kRead);
  run(operands.device(), Dequantize{key.has_value(), static_cast<uint64_t>(key.value_or(0))},
      {{from, to, size}});
}

template <class Kernel, Access kIndices, Access kPlanes>
void convert_indices(Tensor indices, Tensor bases, int64_t bits, Tensor planes) {
  if (bits < 0 || bits > kMostCodeBits) {
    refuse("bits is ", bits, ", but must be 0 to ", kMostCodeBits);
  }
  const int64_t size = indices.numel(), period = bases.numel() - kBlock;
  if (period < 1) refuse("bases has ", bases.numel(), " elements, but needs over ", kBlock);
  const Operands operands(indices);
  const Operand whole = operands.plain(indices, {"indices", 0}, ScalarType::Long, size, kIndices);
  const Operand least =
      operands.plain(bases, {"bases", 0}, ScalarType::Float, bases.numel(), Access::kRead);
  const Operand packed = planes_of(operands, planes, "planes", size, bits, kPlanes);
  require_separate({whole, least, packed});
  run(operands.device(), Kernel{},
      {{elements<int64_t>(whole), least, period, packed.array.data, static_cast<int>(bits), size}});
}

constexpr auto pack_indices = convert_indices<PackIndices, Access::kRead, Access::kWrite>;
constexpr auto unpack_indices = convert_indices<UnpackIndices, Access::kWrite, Access::kRead>;

const Registration registration{
    {"pack_mask(Tensor input, Tensor(a!) mask, Tensor(b!) constants) -> ()", TORCH_BOX(&pack_mask)},
    {"unpack_mask(Tensor mask, float constant, Tensor(a!) output) -> ()", TORCH_BOX(&unpack_mask)},
    {"relu(Tensor input, Tensor(a!) output, Tensor(b!) mask) -> ()", TORCH_BOX(&relu)},
    {"apply_mask(Tensor input, Tensor(a!) output, Tensor mask, float? scale) -> ()",
     TORCH_BOX(&apply_mask)},
    {"choose_widths(Tensor input, float bound, Tensor(a!) widths) -> ()",
     TORCH_BOX(&choose_widths)},
    {"quantize(Tensor input, Tensor(a!) records, int bits, Tensor? plane_ends, int key) -> ()",
     TORCH_BOX(&quantize)},
    {"dequantize(Tensor records, int bits, Tensor? plane_ends, int? key, Tensor(a!) output) -> ()",
     TORCH_BOX(&dequantize)},
    {"pack_indices(Tensor indices, Tensor bases, int bits, Tensor(a!) planes) -> ()",
     TORCH_BOX(pack_indices)},
    {"unpack_indices(Tensor(a!) indices, Tensor bases, int bits, Tensor planes) -> ()",
     TORCH_BOX(unpack_indices)},
};

}  // namespace
}  // namespace scrimp::bindings
