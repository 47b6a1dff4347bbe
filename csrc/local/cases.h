// The common cases of local steps: the default codec and fp32 state, with fp32 or bf16 weights.
#pragma once

#include "codecs/cases.h"
#include "local/jobs.h"

namespace scrimp {

template <Format kCodec, Format kFloats>
struct EncodeDeltaCase : General {
  static constexpr Format kPacket = kCodec;

  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel&, Job& job) {
    fix(job.weights, kFloats);
    fix(job.anchor, Format::kFloat32);
    fix(job.residual, Format::kFloat32);
    fix(job.packet, kPacket);
  }
};

template <Format kCodec, Format kFloats, Format kSent>
struct OuterStepCase : General {
  static constexpr Format kPacket = kCodec, kFirst = Format::kFloat32;

  template <class Fix, class Kernel, class Job>
  SCRIMP_ANYWHERE static void describe(Fix& fix, Kernel&, Job& job) {
    fix(job.packets.first, kPacket);
    fix(job.anchor, Format::kFloat32);
    fix(job.momentum, kFirst);
    fix(job.weights, kFloats);
    fix(job.sent, kSent);
  }
};

template <>
struct CommonCases<EncodeDelta> : Cases<EncodeDeltaCase<kWideBalanced, Format::kFloat32>,
                                        EncodeDeltaCase<kWideBalanced, Format::kBFloat16>> {};

// With bf16 weights that were sent earlier, a GPU would spill its registers.
template <>
struct CommonCases<OuterStep>
    : Cases<OuterStepCase<kWideBalanced, Format::kFloat32, Format::kAbsent>,
            OuterStepCase<kWideBalanced, Format::kFloat32, Format::kFloat32>,
            OuterStepCase<kWideBalanced, Format::kBFloat16, Format::kAbsent>> {};

}  // namespace scrimp
