// The kernels of optim/jobs.h that take a step, for either back end.
#pragma once

#include <type_traits>

#include "codecs/stages.h"
#include "optim/cases.h"
#include "optim/rules.h"
#include "optim/state.h"

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE double value_of(const Scalar& scalar) {
  if (!scalar.live) return scalar.value;
  return scalar.live_is_double ? read<double>(scalar.live) : read<float>(scalar.live);
}

template <class Case>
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
  with_rule<Case>(kernel.rule, [&](auto* type) {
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

struct FetchedState {
  Fetched first, second, third;

  SCRIMP_DEVICE FetchedState(const RuleJob& job, Block block)
      : first(fetch_state(job.state[0], block)),
        second(fetch_state(job.state[1], block)),
        third(fetch_state(job.state[2], block)) {}
};

// Advances the state, and hands take(i, update) the update for each part, which comes from the
// fp32 state before that is rounded.
template <class Case, class Gradient, class Take>
SCRIMP_DEVICE void apply_rule(Gradient gradient, Take take, RuleId rule_id,
                              const Coefficients& coefficients, const FetchedState& state,
                              const Noise& noise) {
  Tile first_copy, second_copy, third_copy;
  StateWindow<Case::kFirst, 0> first(first_copy, state.first, rule_id);
  StateWindow<Case::kSecond, 1> second(second_copy, state.second, rule_id);
  StateWindow<Case::kThird, 2> third(third_copy, state.third, rule_id);
  with_rule<Case>(rule_id, [&](auto* type) {
    auto rule = read<std::remove_pointer_t<decltype(type)>>(coefficients.rule);
    if (!state.third.array.exists()) drop_third_slot(rule);
    SCRIMP_FOR_PARTS (i) {
      Vec a = first.get(i), b = second.get(i), c = third.get(i);
      take(i, rule.update(gradient(i), a, b, c));
      first.set(i, a), second.set(i, b), third.set(i, c);
    }
  });
  first.close(noise.stream(1));
  second.close(noise.stream(2));
  third.close(noise.stream(3));
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const Step& kernel, const Step::Job& job, Chunk chunk) {
  Coefficients coefficients = *job.coefficients;
  if (coefficients.skip) return;
  const float scale = coefficients.grad_scale, decay = coefficients.coupled_decay;
  const float factor = decay != 0.f ? 1.f : scale;
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Fetched fetched_gradient = fetch_floats(job.gradient, block);
    Fetched fetched_weights = fetch_floats(job.weights, block);
    FetchedState state(job, block);
    Lookahead gradient_ahead(job.gradient, block), weights_ahead(job.weights, block);
    Tile gradient_copy, weights_copy;
    Window gradient = open_floats(gradient_copy, fetched_gradient);
    Window weights = open_floats(weights_copy, fetched_weights);
    // Coupled decay has a pass of its own, so that the rule's loop has no test in it.
    if (decay != 0.f) {
      SCRIMP_FOR_PARTS (i) gradient_copy.part[i] = gradient[i] * scale + weights[i] * decay;
      gradient.switch_to_copy();
    }
    const auto effective_gradient = [&](Part i) {
      gradient_ahead.fetch(i);
      weights_ahead.fetch(i);
      return gradient[i] * factor;
    };
    const auto add_update = [&](Part i, Vec update) {
      weights.set(i, weights[i] * coefficients.keep + update);
    };
    Noise noise(coefficients.key, job.start, block);
    apply_rule<Case>(effective_gradient, add_update, kernel.rule, coefficients, state, noise);
    close_weights(weights, kernel.stochastic, noise, job.weights, block);
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const OwnerStep& kernel, const OwnerStep::Job& job, Chunk chunk) {
  Coefficients coefficients = *job.coefficients;
  const float scale = coefficients.grad_scale, decay = coefficients.coupled_decay;
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    FetchedState state(job, block);
    // A partial block is rare, and needs the registers more than it needs the head start.
    const bool is_partial = chunk.blocks == Chunk::kPartial;
    Fetched residual = fetch_floats(is_partial ? Array{} : job.residual, block);
    Tile x;
    decode_mean<Case::kPacket>(x, job.gradients, job.rows, block);
    if (decay != 0.f) {
      Tile copy;
      Window weights = open_floats(copy, fetch_floats(job.weights, block));
      SCRIMP_FOR_PARTS (i) x.part[i] = x.part[i] * scale + weights[i] * decay;
    } else if (scale != 1.f) {
      SCRIMP_FOR_PARTS (i) x.part[i] *= scale;
    }
    Noise noise(coefficients.key, job.start, block);
    const auto part = [&](Part i) { return x.part[i]; };
    const auto keep_update = [&](Part i, Vec update) { x.part[i] = update; };
    apply_rule<Case>(part, keep_update, kernel.rule, coefficients, state, noise);
    zero_padding(x, block);
    if (is_partial) residual = fetch_floats(job.residual, block);
    encode_tile<Case::kPacket, false>(part, residual, kernel.share, job.update, job.rows,
                                      noise.stream(4));
  }
}

}  // namespace scrimp::SCRIMP_TARGET
