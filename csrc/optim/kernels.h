// The kernels of optim/jobs.h, for either back end.
#pragma once

#include <type_traits>

// GCC cannot follow that a tile of state is read only under the condition that filled it.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "codecs/stages.h"
#include "optim/rules.h"
#include "optim/state.h"

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE double value_of(const Scalar& scalar) {
  if (!scalar.live) return scalar.value;
  return scalar.live_is_double ? read<double>(scalar.live) : read<float>(scalar.live);
}

SCRIMP_DEVICE void run_chunk(const PrepareStep& kernel, const PrepareStep::Job& job, Chunk) {
  if (!is_leader()) return;
  Coefficients& out = *job.coefficients;
  out.skip = value_of(kernel.found_inf) != 0;
  if (out.skip) return;

  RuleInput input;
  input.lr = value_of(kernel.hyper[kLr]);
  input.step = job.counter ? static_cast<int64_t>(*job.counter += 1.f) : job.step;
  input.state_format = kernel.state_format;
  SCRIMP_UNROLL
  for (int i = kFirstOwnHyper; i < kMaxHypers; ++i) {
    input.own[i - kFirstOwnHyper] = value_of(kernel.hyper[i]);
  }
  with_rule(kernel.rule, [&](auto* type) {
    using Rule = std::remove_pointer_t<decltype(type)>;
    static_assert(sizeof(Rule) <= sizeof out.rule);
    write(out.rule, Rule::prepare(input));
  });

  double scale = (value_of(kernel.hyper[kMaximize]) != 0 ? -1 : 1) / value_of(kernel.loss_scale);
  const double max_norm = value_of(kernel.hyper[kMaxGradNorm]);
  if (max_norm > 0) {
    // As torch.nn.utils.clip_grad_norm_ has it, a NaN norm included.
    const double ratio = max_norm / (value_of(kernel.grad_norm) + 1e-6);
    scale *= ratio > 1 ? 1 : ratio;
  }
  const double decay = value_of(kernel.hyper[kWeightDecay]);
  const bool is_decoupled = value_of(kernel.hyper[kDecoupled]) != 0;
  out.grad_scale = static_cast<float>(scale);
  out.coupled_decay = static_cast<float>(is_decoupled ? 0 : decay);
  out.keep = static_cast<float>(is_decoupled ? 1 - input.lr * decay : 1);
  out.key = derive_key(job.key, input.step);
}

// What every rule sees in place of the gradient.
SCRIMP_DEVICE Vec effective_gradient(Vec gradient, Vec weights, float scale, float decay) {
  return decay == 0.f ? gradient * scale : gradient * scale + weights * decay;
}

// Advances the state, and hands take(i, update) the update for each part, which comes from the
// fp32 state before that is rounded. `inputs` are the caller's arrays, to be fetched ahead too.
template <class Gradient, class Take>
SCRIMP_DEVICE void apply_rule(Gradient gradient, Take take, RuleId rule_id, const RuleJob& job,
                              const Noise& noise, Block block, const Array (&inputs)[2]) {
  const Lookahead ahead[] = {{inputs[0], block},
                             {inputs[1], block},
                             {job.state[0], block},
                             {job.state[1], block},
                             {job.state[2], block}};
  Tile first, second, third;
  const bool has_first = job.state[0].data, has_second = job.state[1].data;
  const bool has_third = job.state[2].data;
  const bool third_is_signed = is_signed_slot(rule_id, 2);
  if (has_first) load_state(first, job.state[0], true, block);
  if (has_second) load_state(second, job.state[1], false, block);
  if (has_third) load_state(third, job.state[2], third_is_signed, block);

  with_rule(rule_id, [&](auto* type) {
    const auto rule = read<std::remove_pointer_t<decltype(type)>>(job.coefficients->rule);
    SCRIMP_FOR_PARTS (i) {
      SCRIMP_UNROLL
      for (const Lookahead& array : ahead) array.fetch(i);
      Vec a = has_first ? first.part[i] : splat(0.f);
      Vec b = has_second ? second.part[i] : splat(0.f);
      Vec c = has_third ? third.part[i] : splat(0.f);
      take(i, rule.update(gradient(i), a, b, c));
      if (has_first) first.part[i] = a;
      if (has_second) second.part[i] = b;
      if (has_third) third.part[i] = c;
    }
  });

  if (has_first) store_state(first, job.state[0], true, noise.stream(1), block);
  if (has_second) store_state(second, job.state[1], false, noise.stream(2), block);
  if (has_third) store_state(third, job.state[2], third_is_signed, noise.stream(3), block);
}

SCRIMP_DEVICE void run_chunk(const Step& kernel, const Step::Job& job, Chunk chunk) {
  if (job.coefficients->skip) return;
  const float scale = job.coefficients->grad_scale, decay = job.coefficients->coupled_decay;
  const float keep = job.coefficients->keep;
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Noise noise(job.coefficients->key, job.start, block);
    const Loaded gradient(job.gradient, block), weights(job.weights, block);
    Tile stepped;
    apply_rule([&](int i) { return effective_gradient(gradient[i], weights[i], scale, decay); },
               [&](int i, Vec update) { stepped.part[i] = weights[i] * keep + update; },
               kernel.rule, job, noise, block, {job.gradient, job.weights});
    store_weights(stepped, kernel.stochastic, noise, job.weights, block);
  }
}

SCRIMP_DEVICE void run_chunk(const OwnerStep& kernel, const OwnerStep::Job& job, Chunk chunk) {
  const float scale = job.coefficients->grad_scale, decay = job.coefficients->coupled_decay;
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Noise noise(job.coefficients->key, job.start, block);
    Tile x;
    decode_mean(x, job.gradients, block);
    if (decay != 0.f) {
      const Loaded weights(job.weights, block);
      SCRIMP_FOR_PARTS (i) x.part[i] = effective_gradient(x.part[i], weights[i], scale, decay);
    } else if (scale != 1.f) {
      SCRIMP_FOR_PARTS (i) x.part[i] *= scale;
    }
    const auto part = [&](int i) { return x.part[i]; };
    apply_rule(part, [&](int i, Vec update) { x.part[i] = update; }, kernel.rule, job, noise, block,
               {job.gradients.first, job.residual});
    zero_padding(x, block);
    encode_tile(part, job.residual, kernel.share, job.update, noise.stream(4), block);
  }
}

SCRIMP_DEVICE void run_chunk(const ConvertState& kernel, const ConvertState::Job& job,
                             Chunk chunk) {
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    Tile x;
    load_state(x, job.from, kernel.is_signed, block);
    store_state(x, job.to, kernel.is_signed, Noise(derive_key(job.key, 0), 0, block), block);
  }
}

SCRIMP_DEVICE void run_chunk(const SumSquares&, const SumSquares::Job& job, Chunk chunk) {
  Tile squares;
  fill(squares, 0.f);
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Lookahead ahead(job.input, block);
    Tile x;
    load_floats(x, job.input, block);
    SCRIMP_FOR_PARTS (i) {
      ahead.fetch(i);
      squares.part[i] += x.part[i] * x.part[i];
    }
  }
  const float sum = tile_sum(squares, [](Vec v) { return v; });
  if (is_leader()) job.chunk_sums[chunk.index] = sum;
}

SCRIMP_DEVICE void run_chunk(const MeanSquares& kernel, const MeanSquares::Job& job, Chunk chunk) {
  const float share = 1.f / static_cast<float>(job.packets.count);
  const float own = kernel.cross_terms_only ? 0.f : 1.f;
  Tile squares;
  fill(squares, 0.f);
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    Array packet = job.packets.first;
    Tile earlier;
    fill(earlier, 0.f);
    for (int k = 0; k < job.packets.count; ++k, packet.data += job.packets.stride) {
      Tile x;
      decode_tile(x, packet, block);
      zero_padding(x, block);
      // (earlier + term)^2 - earlier^2, so that no large sums have to cancel.
      SCRIMP_FOR_PARTS (i) {
        const Vec term = x.part[i] * share;
        squares.part[i] += term * (earlier.part[i] * 2.f + term * own);
        earlier.part[i] += term;
      }
    }
  }
  const float sum = tile_sum(squares, [](Vec v) { return v; });
  if (is_leader()) job.chunk_sums[chunk.index] = sum;
}

}  // namespace scrimp::SCRIMP_TARGET
