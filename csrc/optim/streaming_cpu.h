// The CPU's shortcut for a step in which everything is fp32. With nothing to unpack, it goes from
// memory to memory without tiles, whose copies show once bandwidth nears 50 GB/s a core.
// It gives the bits of the tiled step.
#pragma once

#include "optim/kernels.h"

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE bool is_all_fp32(const Step::Job& job) {
  bool result = job.weights.format == Format::kFloat32 && job.gradient.format == Format::kFloat32;
  for (const Array& state : job.state) result &= state.format == Format::kFloat32;
  return result;
}

// Steps blocks [first, last), which must be whole.
SCRIMP_DEVICE void stream_blocks(RuleId rule_id, const Step::Job job, int64_t first, int64_t last) {
  const Coefficients coefficients = *job.coefficients;
  if (coefficients.skip) return;
  with_rule(rule_id, [&](auto* type) {
    const auto rule = read<std::remove_pointer_t<decltype(type)>>(coefficients.rule);
    for (int64_t at = first * sizeof(Tile); at < last * int64_t{sizeof(Tile)}; at += sizeof(Vec)) {
      const auto load = [&](Array array) {
        if (!array.data) return splat(0.f);
        prefetch(reinterpret_cast<uintptr_t>(array.data) + at + kBlocksAhead * sizeof(Tile));
        return read<Vec>(array.data + at);
      };
      const auto store = [&](Array array, Vec value) {
        if (array.data) write(array.data + at, value);
      };
      const Vec weights = load(job.weights);
      const Vec g = effective_gradient(load(job.gradient), weights, coefficients.grad_scale,
                                       coefficients.coupled_decay);
      Vec a = load(job.state[0]), b = load(job.state[1]), c = load(job.state[2]);
      store(job.weights, weights * coefficients.keep + rule.update(g, a, b, c));
      store(job.state[0], a);
      store(job.state[1], b);
      store(job.state[2], c);
    }
  });
}

}  // namespace scrimp::SCRIMP_TARGET
