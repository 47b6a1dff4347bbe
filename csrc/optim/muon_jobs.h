// The arguments of Muon's kernels. A step runs Momentum, then SumSquares, MatrixNorm and Normalize,
// then torch's matrix products, and last a Step of plain SGD with the result as its gradient.
#pragma once

#include "optim/jobs.h"

namespace scrimp {

// Advances the momentum, and writes the direction that is to be orthogonalised.
struct Momentum {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 64;
  struct Job {
    const Coefficients* coefficients;
    Array gradient, buffer, direction;
    int64_t start;  // Of the job's first element within the whole parameter.
    int64_t size;
  };
  float decay, gain;  // The momentum, and 1 less that.
  bool nesterov;
};

// Turns a matrix's chunk sums from SumSquares into its Frobenius norm.
struct MatrixNorm {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 64;
  struct Job {
    const double* chunk_sums;
    float* norm;
    static constexpr int64_t size = 1;
  };
  int64_t chunks;
};

// Divides a matrix by its norm. Like torch, it first rounds that to the matrix's format.
struct Normalize {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 64;
  struct Job {
    Array from, to;
    const float* norm;
    int64_t size;
  };
  float least_norm;
};

}  // namespace scrimp
