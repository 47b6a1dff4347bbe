// The ops of local steps. python/scrimp/_local_ops.py describes their arguments.
#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/rows.h"
#include "bindings/run.h"
#include "local/jobs.h"

namespace scrimp::bindings {
namespace {

void encode_delta(Tensors weights, Tensors anchors, Tensors residuals, Tensors packets,
                  std::string codec, double scale, double share, int64_t seed, Integers keys,
                  Integers starts, Integers widths, Integers first_columns) {
  const size_t count = weights.size();
  const Format format = codec_format(codec);
  const Tensors no_scales;
  const RowOperands matrices({format}, count, widths, first_columns, no_scales);
  require_count("anchors", anchors.size(), count);
  if (!residuals.empty()) require_count("residuals", residuals.size(), count);
  require_count("packets", packets.size(), count);
  require_count("keys", keys.size(), count);
  require_count("starts", starts.size(), count);
  const Operands operands(weights.at(0));
  std::vector<EncodeDelta::Job> jobs;
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = weights[i].numel();
    const Operand weight = operands.floats(weights[i], {"weight", i}, size, Access::kRead);
    const Operand anchor = operands.floats(anchors[i], {"anchor", i}, size, Access::kRead);
    const Operand residual = operands.residual(residuals, i, size);
    const RowsOperand rows = matrices.at(operands, i);
    const Operand packet =
        operands.packed(packets[i], {"packet", i}, rows.fit(format), size, Access::kWrite);
    require_separate({weight, anchor, residual, packet});
    jobs.push_back({weight, anchor, residual, packet, rows.rows, static_cast<uint64_t>(keys[i]),
                    starts[i], size});
  }
  const EncodeDelta kernel{static_cast<float>(scale), static_cast<float>(share), seed};
  run_without_races(operands.device(), kernel, jobs, &EncodeDelta::Job::residual);
}

void outer_step(Tensors packets, std::string codec, Tensors anchors, Tensors momenta,
                int64_t state_bits, Tensors weights, Tensors sent, double lr, double momentum,
                int64_t round, Integers keys, Integers starts, Integers widths,
                Integers first_columns) {
  const size_t count = weights.size();
  const Format format = codec_format(codec), state = state_format(state_bits);
  const Tensors no_scales;
  const RowOperands matrices({format}, count, widths, first_columns, no_scales);
  require_count("packets", packets.size(), count);
  require_count("anchors", anchors.size(), count);
  if (momentum != 0 || !momenta.empty()) require_count("momenta", momenta.size(), count);
  if (!sent.empty()) require_count("sent weights", sent.size(), count);
  require_count("keys", keys.size(), count);
  require_count("starts", starts.size(), count);
  const Operands operands(weights.at(0));
  std::vector<OuterStep::Job> jobs;
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = weights[i].numel();
    const RowsOperand rows = matrices.at(operands, i);
    const PacketsOperand received =
        operands.packets(packets[i], {"packet", i}, rows.fit(format), size);
    const Operand anchor = operands.floats(anchors[i], {"anchor", i}, size, Access::kWrite);
    const Operand weight = operands.floats(weights[i], {"weight", i}, size, Access::kWrite);
    Operand velocity, earlier;
    if (!momenta.empty()) {
      velocity = operands.state(momenta[i], {"momentum", i}, state, size, Access::kWrite);
    }
    if (!sent.empty()) earlier = operands.floats(sent[i], {"sent weight", i}, size, Access::kRead);
    require_separate({received, anchor, velocity, weight, earlier});
    jobs.push_back({received.packets, rows.rows, anchor, velocity, weight, earlier,
                    static_cast<uint64_t>(keys[i]), starts[i], size});
  }
  const OuterStep kernel{static_cast<float>(lr), static_cast<float>(momentum), round};
  run_without_races(operands.device(), kernel, jobs, &OuterStep::Job::weights);
}

const Registration registration{
    {"encode_delta(Tensor[] weights, Tensor[] anchors, Tensor(a!)[] residuals, "
     "Tensor(b!)[] packets, str codec, float scale, float share, int seed, int[] keys, "
     "int[] starts, int[] widths, int[] first_columns) -> ()",
     TORCH_BOX(&encode_delta)},
    {"outer_step(Tensor[] packets, str codec, Tensor(a!)[] anchors, Tensor(b!)[] momenta, "
     "int state_bits, Tensor(c!)[] weights, Tensor[] sent, float lr, float momentum, "
     "int round, int[] keys, int[] starts, int[] widths, int[] first_columns) -> ()",
     TORCH_BOX(&outer_step)},
};

}  // namespace
}  // namespace scrimp::bindings
