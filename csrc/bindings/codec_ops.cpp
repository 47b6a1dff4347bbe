// The codec ops. python/scrimp/_ops.py describes their arguments.
#include <utility>

#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/rows.h"
#include "bindings/run.h"
#include "codecs/jobs.h"

namespace scrimp::bindings {
namespace {

void encode(Tensors inputs, Tensors residuals, Tensors packets, std::string codec, double scale,
            double share, int64_t seed, Integers keys, Integers starts, Integers widths,
            Integers first_columns, Tensors scales) {
  const Format format = codec_format(codec);
  const RowOperands matrices({format}, inputs.size(), widths, first_columns, scales);
  if (!residuals.empty()) require_count("residuals", residuals.size(), inputs.size());
  require_count("packets", packets.size(), inputs.size());
  require_count("keys", keys.size(), inputs.size());
  require_count("starts", starts.size(), inputs.size());
  const Operands operands(inputs.at(0));
  std::vector<Encode::Job> jobs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t size = inputs[i].numel();
    const Operand input = operands.floats(inputs[i], {"input", i}, size, Access::kRead);
    const Operand residual = operands.residual(residuals, i, size);
    const RowsOperand rows = matrices.at(operands, i);
    const Operand packet =
        operands.packed(packets[i], {"packet", i}, rows.fit(format), size, Access::kWrite);
    require_separate({input, residual, packet, rows});
    jobs.push_back(
        {input, residual, packet, rows.rows, static_cast<uint64_t>(keys[i]), starts[i], size});
  }
  const Encode kernel{static_cast<float>(scale), static_cast<float>(share), seed};
  run_without_races(operands.device(), kernel, jobs, &Encode::Job::residual);
}

void decode(Tensors packets, Tensors outputs, std::string codec, Integers widths,
            Integers first_columns, Tensors scales) {
  const Format format = codec_format(codec);
  const RowOperands matrices({format}, outputs.size(), widths, first_columns, scales);
  require_count("packets", packets.size(), outputs.size());
  const Operands operands(outputs.at(0));
  std::vector<Decode::Job> jobs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t size = outputs[i].numel();
    const Operand output = operands.floats(outputs[i], {"output", i}, size, Access::kWrite);
    const RowsOperand rows = matrices.at(operands, i);
    const PacketsOperand received =
        operands.packets(packets[i], {"packet", i}, rows.fit(format), size);
    require_separate({output, received, rows});
    jobs.push_back({received.packets, rows.rows, output, size});
  }
  run_without_races(operands.device(), Decode{}, jobs, &Decode::Job::output);
}

void decode_add(Tensors packets, Tensors weights, std::string codec, double keep, bool stochastic,
                int64_t step, Integers keys, Integers starts, Integers widths,
                Integers first_columns, Tensors scales) {
  const Format format = codec_format(codec);
  const RowOperands matrices({format}, weights.size(), widths, first_columns, scales);
  require_count("packets", packets.size(), weights.size());
  require_count("keys", keys.size(), weights.size());
  require_count("starts", starts.size(), weights.size());
  const Operands operands(weights.at(0));
  std::vector<DecodeAdd::Job> jobs;
  for (size_t i = 0; i < weights.size(); ++i) {
    const int64_t size = weights[i].numel();
    const Operand weight = operands.floats(weights[i], {"weight", i}, size, Access::kWrite);
    const RowsOperand rows = matrices.at(operands, i);
    const PacketsOperand received =
        operands.packets(packets[i], {"packet", i}, rows.fit(format), size);
    require_separate({weight, received, rows});
    jobs.push_back(
        {received.packets, rows.rows, weight, static_cast<uint64_t>(keys[i]), starts[i], size});
  }
  const DecodeAdd kernel{static_cast<float>(keep), stochastic, step};
  run_without_races(operands.device(), kernel, jobs, &DecodeAdd::Job::weights);
}

void column_squares(Tensors inputs, Integers widths, Tensors scales, Tensor squares) {
  const Integers first_columns(widths.size());
  const RowOperands matrices({Format::kBalanced}, inputs.size(), widths, first_columns, scales);
  const Operands operands(squares);
  std::vector<ColumnSquares::Job> jobs;
  int64_t columns = 0, sums = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t size = inputs[i].numel();
    const Rows rows = matrices.at(operands, i).rows;
    if (size % rows.width != 0) {
      refuse(Name{"input", i}, " has ", size, " elements, which are not rows of ", rows.width);
    }
    const int64_t groups = std::clamp<int64_t>(size / rows.width, 1, ColumnSquares::kMostGroups);
    const Operand input = operands.floats(inputs[i], {"input", i}, size, Access::kRead);
    jobs.push_back({input, rows, size / rows.width, nullptr, groups * kBlock});
    columns += rows.width, sums += groups * rows.width;
  }
  Array output =
      operands.plain(squares, {"squares", 0}, ScalarType::Float, columns, Access::kWrite);
  output.format = Format::kFloat32;
  const Tensor scratch = operands.scratch(sums * sizeof(float));
  float* next = static_cast<float*>(scratch.mutable_data_ptr());
  // The groups' sums are exact packets, and decoding them takes their mean.
  std::vector<Decode::Job> means;
  for (ColumnSquares::Job& job : jobs) {
    const int groups = job.size / kBlock;
    const int64_t width = job.rows.width, bytes = width * sizeof(float);
    job.sums = std::exchange(next, next + groups * width);
    const Array first = {reinterpret_cast<uint8_t*>(job.sums), Format::kFloat32};
    means.push_back({{first, bytes, groups}, {}, output, width});
    output.data += bytes;
  }
  run(operands.device(), ColumnSquares{}, jobs);
  run(operands.device(), Decode{}, means);
}

const Registration registration{
    {with_rows("encode(Tensor[] inputs, Tensor(a!)[] residuals, Tensor(b!)[] packets, str codec, "
               "float scale, float share, int seed, int[] keys, int[] starts"),
     TORCH_BOX(&encode)},
    {with_rows("decode(Tensor[] packets, Tensor(a!)[] outputs, str codec"), TORCH_BOX(&decode)},
    {with_rows("decode_add(Tensor[] packets, Tensor(a!)[] weights, str codec, float keep, bool "
               "stochastic, "
               "int step, int[] keys, int[] starts"),
     TORCH_BOX(&decode_add)},
    {"column_squares(Tensor[] inputs, int[] widths, Tensor[] scales, Tensor(a!) squares) -> ()",
     TORCH_BOX(&column_squares)},
};

}  // namespace
}  // namespace scrimp::bindings
