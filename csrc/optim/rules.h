// The update rules. A rule is its fp32 coefficients, a prepare() that works them out, and an
// update() that advances the state and returns what to add to the weight. Absent state reads as
// zero. Scaling, clipping, weight decay and storage are the same for all, in optim/steps.h.
#pragma once

#include <math.h>

#include <tuple>
#include <type_traits>

#include "core/cases.h"
#include "core/tile.h"
#include "optim/jobs.h"

namespace scrimp::SCRIMP_TARGET {

struct RuleInput {
  double lr;
  double own[kMaxHypers - kFirstOwnHyper];
  int64_t step;  // From 1.
  Format state_format;
};

// By squaring: unlike pow(), it gives the same bits on every back end.
SCRIMP_DEVICE double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) result *= base;
  }
  return result;
}

// For x in (0, 1), by the series of atanh. Like power(), it is the same on every back end.
SCRIMP_DEVICE double logarithm(double x) {
  constexpr int kRoots = 6;
  for (int i = 0; i < kRoots; ++i) x = sqrt(x);
  const double z = (x - 1) / (x + 1);
  double sum = 0;
  for (int n = 9; n > 0; n -= 2) sum = sum * z * z + 1.0 / n;
  return (2 << kRoots) * z * sum;
}

// exp(x) - 1: the series for a small fraction of x, which is then doubled back.
SCRIMP_DEVICE double exponential_less_one(double x) {
  constexpr int kDoublings = 12;
  x /= 1 << kDoublings;
  double result = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4)));
  for (int i = 0; i < kDoublings; ++i) result *= result + 2;
  return result;
}

struct Sgd {
  float rate, momentum, gain;
  bool nesterov;

  SCRIMP_DEVICE static Sgd prepare(const RuleInput& in) {
    const double momentum = in.own[0], dampening = in.own[1], nesterov = in.own[2];
    const bool is_damped = momentum != 0 && in.step > 1;
    return {float(-in.lr), float(momentum), float(is_damped ? 1 - dampening : 1), nesterov != 0};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& buffer, Vec&, Vec&) const {
    buffer = buffer * momentum + g * gain;
    return (nesterov ? g + buffer * momentum : buffer) * rate;
  }
};

// Momentum comes after the normalisation, where Seide et al. found it best.
struct Adagrad {
  float rate, eps, momentum;

  SCRIMP_DEVICE static Adagrad prepare(const RuleInput& in) {
    const double lr_decay = in.own[0], eps = in.own[1], momentum = in.own[2];
    return {float(-in.lr / (1 + double(in.step - 1) * lr_decay)), float(eps), float(momentum)};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& buffer, Vec& sum, Vec&) const {
    sum += g * g;
    buffer = buffer * momentum + g / (root(sum) + eps);
    return buffer * rate;
  }
};

struct Rmsprop {
  float rate, alpha, gain, eps, momentum, least_variance;
  bool centered;

  SCRIMP_DEVICE static Rmsprop prepare(const RuleInput& in) {
    const double alpha = in.own[0], eps = in.own[1], momentum = in.own[2], centered = in.own[3];
    // Rounded moments can make the variance negative. Below their resolution it means nothing.
    const float resolution = in.state_format == Format::kState4     ? 0x1p-2f
                             : in.state_format == Format::kState8   ? 0x1p-5f
                             : in.state_format == Format::kBFloat16 ? 0x1p-7f
                                                                    : 0.f;
    return {float(-in.lr),   float(alpha), float(1 - alpha), float(eps),
            float(momentum), resolution,   centered != 0};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& buffer, Vec& square_mean, Vec& mean) const {
    square_mean = square_mean * alpha + g * gain * g;
    Vec variance = square_mean;
    if (centered) {
      mean += (g - mean) * gain;
      variance = larger(square_mean * least_variance, square_mean - mean * mean);
    }
    buffer = buffer * momentum + g / (root(variance) + eps);
    return buffer * rate;
  }
};

struct Adam {
  float rate, gain1, beta2, gain2, unbias2, eps;
  bool amsgrad;

  SCRIMP_DEVICE static Adam prepare(const RuleInput& in) {
    const double beta1 = in.own[0], beta2 = in.own[1], eps = in.own[2], amsgrad = in.own[3];
    const double rate = -in.lr / (1 - power(beta1, in.step));
    const double unbias2 = 1 / sqrt(1 - power(beta2, in.step));
    return {float(rate),    float(1 - beta1), float(beta2), float(1 - beta2),
            float(unbias2), float(eps),       amsgrad != 0};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& mean, Vec& square_mean, Vec& peak) const {
    mean += (g - mean) * gain1;
    square_mean = square_mean * beta2 + g * gain2 * g;
    if (amsgrad) peak = larger(peak, square_mean);
    return mean * rate / (root(amsgrad ? peak : square_mean) * unbias2 + eps);
  }
};

struct Lion {
  float rate, gain1, gain2;

  SCRIMP_DEVICE static Lion prepare(const RuleInput& in) {
    const double beta1 = in.own[0], beta2 = in.own[1];
    return {float(-in.lr), float(1 - beta1), float(1 - beta2)};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& mean, Vec&, Vec&) const {
    const Vec gap = g - mean, blend = mean + gap * gain1;
    mean += gap * gain2;
    // Zero stays zero, and a NaN reaches the weight.
    return (magnitude(blend) > 0.f ? with_sign_of(splat(1.f), blend) : blend) * rate;
  }
};

struct Ademamix {
  float fast_rate, slow_rate, gain1, beta2, gain2, gain3, unbias2, eps;

  SCRIMP_DEVICE static Ademamix prepare(const RuleInput& in) {
    const double beta1 = in.own[0], beta2 = in.own[1], beta3 = in.own[2], alpha = in.own[3];
    const double eps = in.own[4], alpha_steps = in.own[5], beta3_steps = in.own[6];
    const double step = double(in.step);
    double gain3 = 1 - beta3;
    if (step < beta3_steps && beta1 < beta3) {
      // A mean's half-life is proportional to 1 / ln(beta), so that climbs in a straight line.
      const double done = step / beta3_steps;
      gain3 = -exponential_less_one(1 / ((1 - done) / logarithm(beta1) + done / logarithm(beta3)));
    }
    const double fast_rate = -in.lr / (1 - power(beta1, in.step));
    const double slow_rate = -in.lr * alpha * (step < alpha_steps ? step / alpha_steps : 1);
    const double unbias2 = 1 / sqrt(1 - power(beta2, in.step));
    return {float(fast_rate), float(slow_rate), float(1 - beta1), float(beta2),
            float(1 - beta2), float(gain3),     float(unbias2),   float(eps)};
  }

  SCRIMP_DEVICE Vec update(Vec g, Vec& fast, Vec& square_mean, Vec& slow) const {
    fast += (g - fast) * gain1;
    square_mean = square_mean * beta2 + g * gain2 * g;
    slow += (g - slow) * gain3;
    return (fast * fast_rate + slow * slow_rate) / (root(square_mean) * unbias2 + eps);
  }
};

// Told that there is no third array of state, a rule can drop the option that uses it.
template <class Rule>
SCRIMP_DEVICE void drop_third_slot(Rule&) {}
SCRIMP_DEVICE void drop_third_slot(Adam& rule) { rule.amsgrad = false; }

// Calls visit() with a null pointer to the rule's type.
template <class Case, class Visit>
SCRIMP_DEVICE void with_rule([[maybe_unused]] RuleId rule, Visit visit) {
  if constexpr (std::is_same_v<Case, General>) {
    switch (rule) {
      case RuleId::kSgd: return visit(static_cast<Sgd*>(nullptr));
      case RuleId::kAdagrad: return visit(static_cast<Adagrad*>(nullptr));
      case RuleId::kRmsprop: return visit(static_cast<Rmsprop*>(nullptr));
      case RuleId::kAdam: return visit(static_cast<Adam*>(nullptr));
      case RuleId::kLion: return visit(static_cast<Lion*>(nullptr));
      case RuleId::kAdemamix: return visit(static_cast<Ademamix*>(nullptr));
    }
  } else {
    using Rules = std::tuple<Sgd, Adagrad, Rmsprop, Adam, Lion, Ademamix>;
    visit(static_cast<std::tuple_element_t<static_cast<int>(Case::kRule), Rules>*>(nullptr));
  }
}

}  // namespace scrimp::SCRIMP_TARGET
