// The codec ops. python/scrimp/_ops.py describes their arguments.
#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/run.h"
#include "codecs/jobs.h"

namespace scrimp::bindings {
namespace {

void encode(Tensors inputs, Tensors residuals, Tensors packets, std::string codec, double scale,
            double share, int64_t seed, Integers keys, Integers starts) {
  const Format format = codec_format(codec);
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
    const Operand packet = operands.packed(packets[i], {"packet", i}, format, size, Access::kWrite);
    require_separate({input, residual, packet});
    jobs.push_back({input, residual, packet, static_cast<uint64_t>(keys[i]), starts[i], size});
  }
  const Encode kernel{static_cast<float>(scale), static_cast<float>(share), seed};
  run_without_races(operands.device(), kernel, jobs, &Encode::Job::residual);
}

void decode(Tensors packets, Tensors outputs, std::string codec) {
  const Format format = codec_format(codec);
  require_count("packets", packets.size(), outputs.size());
  const Operands operands(outputs.at(0));
  std::vector<Decode::Job> jobs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t size = outputs[i].numel();
    const Operand output = operands.floats(outputs[i], {"output", i}, size, Access::kWrite);
    const PacketsOperand received = operands.packets(packets[i], {"packet", i}, format, size);
    require_separate({output, received});
    jobs.push_back({received.packets, output, size});
  }
  run_without_races(operands.device(), Decode{}, jobs, &Decode::Job::output);
}

void decode_add(Tensors packets, Tensors weights, std::string codec, double keep, bool stochastic,
                int64_t step, Integers keys, Integers starts) {
  const Format format = codec_format(codec);
  require_count("packets", packets.size(), weights.size());
  require_count("keys", keys.size(), weights.size());
  require_count("starts", starts.size(), weights.size());
  const Operands operands(weights.at(0));
  std::vector<DecodeAdd::Job> jobs;
  for (size_t i = 0; i < weights.size(); ++i) {
    const int64_t size = weights[i].numel();
    const Operand weight = operands.floats(weights[i], {"weight", i}, size, Access::kWrite);
    const PacketsOperand received = operands.packets(packets[i], {"packet", i}, format, size);
    require_separate({weight, received});
    jobs.push_back({received.packets, weight, static_cast<uint64_t>(keys[i]), starts[i], size});
  }
  const DecodeAdd kernel{static_cast<float>(keep), stochastic, step};
  run_without_races(operands.device(), kernel, jobs, &DecodeAdd::Job::weights);
}

const Registration registration{
    {"encode(Tensor[] inputs, Tensor(a!)[] residuals, Tensor(b!)[] packets, str codec, "
     "float scale, float share, int seed, int[] keys, int[] starts) -> ()",
     TORCH_BOX(&encode)},
    {"decode(Tensor[] packets, Tensor(a!)[] outputs, str codec) -> ()", TORCH_BOX(&decode)},
    {"decode_add(Tensor[] packets, Tensor(a!)[] weights, str codec, float keep, bool stochastic, "
     "int step, int[] keys, int[] starts) -> ()",
     TORCH_BOX(&decode_add)},
};

}  // namespace
}  // namespace scrimp::bindings
