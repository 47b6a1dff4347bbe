// The arguments of the two kernels that end a round of local steps.
#pragma once

#include "core/formats.h"

namespace scrimp {

// Encode, with weights - anchor for its input. The anchor is first rounded as the weights are, so
// that weights which have not moved give zero.
struct EncodeDelta {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  struct Job {
    Array weights, anchor, residual, packet;
    Rows rows;
    uint64_t key;
    int64_t start;
    int64_t size;
  };
  float scale, share;
  int64_t seed;
};

// Takes a Nesterov step of the anchor along the decoded packets' mean, and sets the
// weights to the anchor. Given the weights as they were `sent`, it keeps what they have moved
// since.
struct OuterStep {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  struct Job {
    Packets packets;
    Rows rows;
    Array anchor, momentum, weights, sent;
    uint64_t key;
    int64_t start;
    int64_t size;
  };
  float lr, decay;
  int64_t round;
};

}  // namespace scrimp
