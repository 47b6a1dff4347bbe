// The optimizer kernels' arguments.
#pragma once

#include "core/formats.h"

namespace scrimp {

enum class RuleId : uint8_t { kSgd, kAdagrad, kRmsprop, kAdam, kLion, kAdemamix };

// Hyperparameters that every rule has. A rule's own follow, in the order its prepare() reads them.
enum Hyper : int { kLr, kWeightDecay, kDecoupled, kMaximize, kMaxGradNorm, kFirstOwnHyper };
constexpr int kMaxHypers = kFirstOwnHyper + 7;

// A rule has up to three arrays of state. The first is signed and the second is never negative.
constexpr int kSlots = 3;
SCRIMP_ANYWHERE constexpr bool is_signed_slot(RuleId rule, int slot) {
  return slot == 0 || (slot == 2 && (rule == RuleId::kRmsprop || rule == RuleId::kAdemamix));
}

// A number from the host or, so that the host need not wait for it, from a tensor.
struct Scalar {
  double value = 0;
  const void* live = nullptr;
  bool live_is_double = false;
};

// What one tensor's step needs, worked out once in double precision.
struct Coefficients {
  alignas(8) uint8_t rule[32];
  uint64_t key;
  float grad_scale;
  float coupled_decay;
  float keep;
  bool skip;
};

// Counts the step and fills in the coefficients.
struct PrepareStep {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 300;
  struct Job {
    Coefficients* coefficients;
    float* counter;  // Incremented. When null, `step` is the number of this step.
    int64_t step;
    uint64_t key;
    static constexpr int64_t size = 1;
  };
  RuleId rule;
  Format state_format;
  Scalar hyper[kMaxHypers];
  Scalar grad_norm;
  Scalar loss_scale = {1};
  Scalar found_inf;
};

// What both kinds of step know of one tensor.
struct RuleJob {
  const Coefficients* coefficients;
  Array weights;
  Array state[kSlots];
  int64_t start;  // Of the job's first element within the whole parameter.
  int64_t size;
};

// Updates weights and state from a gradient.
struct Step {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 300;
  struct Job : RuleJob {
    Array gradient;
  };
  RuleId rule;
  bool stochastic;
};

// Updates state from the mean of the ranks' packets, and encodes the update. It leaves the weights
// alone: all ranks, the owner too, apply the decoded update and the decoupled decay.
struct OwnerStep {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 64;
  struct Job : RuleJob {
    Packets gradients;
    Rows rows;  // The columns' scales are those of the gradients. The update has none.
    Array residual, update;
  };
  RuleId rule;
  float share;  // Of the residual, as in Encode.
};

// Copies state from one format to another.
struct ConvertState {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 1;
  struct Job {
    Array from, to;
    uint64_t key;
    int64_t size;
  };
  bool is_signed;
};

// Writes each chunk's sum of squares. Adding those in order does not depend on the thread count.
struct SumSquares {
  static constexpr int kChunkBlocks = 16, kJobsPerLaunch = 300;
  struct Job {
    Array input;
    double* chunk_sums;
    int64_t size;
  };
};

// The same for the mean of several packets. It can leave out each packet's product with itself.
struct MeanSquares {
  static constexpr int kChunkBlocks = 16, kJobsPerLaunch = 64;
  struct Job {
    Packets packets;
    Rows rows;
    double* chunk_sums;
    int64_t size;
  };
  bool cross_terms_only;
};

namespace cuda {
// *total = the sum of the values, in a fixed order.
void launch_total(const double* values, int64_t count, double* total, void* stream);
}  // namespace cuda

}  // namespace scrimp
