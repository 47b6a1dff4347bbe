// The common cases of the optimizer kernels.
#pragma once

#include "codecs/cases.h"
#include "optim/jobs.h"

namespace scrimp {

template <RuleId kId, Format kSigned, Format kUnsigned>
struct RuleCase : General {
  static constexpr RuleId kRule = kId;
  static constexpr Format kFirst = kSigned, kSecond = kUnsigned, kThird = Format::kAbsent;

  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel& kernel, Job& job) {
    fix(kernel.rule, kRule);
    fix(job.state[0], kFirst);
    fix(job.state[1], kSecond);
    fix(job.state[2], kThird);
  }
};

template <class Rule, Format kWeights>
struct StepCase : Rule {
  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel& kernel, Job& job) {
    Rule::describe(fix, kernel, job);
    fix(job.weights, kWeights);
    fix(job.gradient, kWeights);
    describe_rounding<kWeights>(fix, kernel.stochastic);
  }
};

// The weights are read only for coupled decay, so any format of them fits.
template <class Rule, Format kCodec>
struct OwnerStepCase : Rule {
  static constexpr Format kPacket = kCodec;

  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel& kernel, Job& job) {
    Rule::describe(fix, kernel, job);
    fix(job.gradients.first, kPacket);
    fix(job.residual, Format::kFloat32);
    fix(job.update, kPacket);
    describe_share<kPacket>(fix, kernel.share);
  }
};

template <Format kFloats>
struct SumSquaresCase {
  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel&, Job& job) {
    fix(job.input, kFloats);
  }
};

template <Format kCodec>
struct MeanSquaresCase : General {
  static constexpr Format kPacket = kCodec;

  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel&, Job& job) {
    fix(job.packets.first, kPacket);
  }
};

// SGD and Adagrad with momentum, and Adam, at each width of state.
template <template <class, Format> class Case, Format kOther, Format kState>
using ForEachRule = Cases<Case<RuleCase<RuleId::kSgd, kState, Format::kAbsent>, kOther>,
                          Case<RuleCase<RuleId::kAdagrad, kState, kState>, kOther>,
                          Case<RuleCase<RuleId::kAdam, kState, kState>, kOther>>;

template <template <class, Format> class Case, Format kOther>
using ForEachRuleAndWidth =
    Cases<ForEachRule<Case, kOther, Format::kFloat32>, ForEachRule<Case, kOther, Format::kBFloat16>,
          ForEachRule<Case, kOther, Format::kState8>, ForEachRule<Case, kOther, Format::kState4>>;

// These rules as torch has them by default.
template <RuleId kRule, Format kSecond, Format kWeights = Format::kFloat32>
using WithoutMomentum = StepCase<RuleCase<kRule, Format::kAbsent, kSecond>, kWeights>;

template <Format kState, Format kWeights>
using LionStep = StepCase<RuleCase<RuleId::kLion, kState, Format::kAbsent>, kWeights>;

template <Format kWeights>
using LionAtEachWidth =
    Cases<LionStep<Format::kFloat32, kWeights>, LionStep<Format::kBFloat16, kWeights>,
          LionStep<Format::kState8, kWeights>, LionStep<Format::kState4, kWeights>>;

template <>
struct CommonCases<Step>
    : Cases<ForEachRuleAndWidth<StepCase, Format::kFloat32>,
            ForEachRuleAndWidth<StepCase, Format::kBFloat16>,
            WithoutMomentum<RuleId::kSgd, Format::kAbsent>,
            WithoutMomentum<RuleId::kSgd, Format::kAbsent, Format::kBFloat16>,
            WithoutMomentum<RuleId::kAdagrad, Format::kFloat32>,
            WithoutMomentum<RuleId::kRmsprop, Format::kFloat32>, LionAtEachWidth<Format::kFloat32>,
            LionAtEachWidth<Format::kBFloat16>> {};

template <Format kState>
using RotatedAdam = OwnerStepCase<RuleCase<RuleId::kAdam, kState, kState>, rotated_format(1)>;

template <>
struct CommonCases<OwnerStep> : Cases<ForEachRuleAndWidth<OwnerStepCase, Format::kOneBit>,
                                      ForEachRuleAndWidth<OwnerStepCase, kWideBalanced>,
                                      RotatedAdam<Format::kFloat32>, RotatedAdam<Format::kState8>> {
};

template <>
struct CommonCases<SumSquares>
    : Cases<SumSquaresCase<Format::kFloat32>, SumSquaresCase<Format::kBFloat16>> {};

template <>
struct CommonCases<MeanSquares>
    : Cases<MeanSquaresCase<Format::kOneBit>, MeanSquaresCase<rotated_format(1)>,
            MeanSquaresCase<kWideBalanced>> {};

}  // namespace scrimp
