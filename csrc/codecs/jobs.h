// The codec kernels' arguments.
#pragma once

#include "core/formats.h"

namespace scrimp {

// packet = encode(input * scale + residual * share), and the residual keeps all that is not sent.
struct Encode {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  struct Job {
    Array input, residual, packet;
    Rows rows;
    uint64_t key;
    int64_t start;
    int64_t size;
  };
  float scale, share;
  int64_t seed;
};

// output = the mean of the decoded packets.
struct Decode {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  struct Job {
    Packets packets;
    Rows rows;
    Array output;
    int64_t size;
  };
};

// weights = weights * keep + the mean of the decoded packets.
struct DecodeAdd {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  struct Job {
    Packets packets;
    Rows rows;
    Array weights;
    uint64_t key;
    int64_t start;
    int64_t size;
  };
  float keep;
  bool stochastic;
  int64_t step;
};

// Adds up the squares in each column, over a sample of a matrix's rows that are finite and not
// zero. If the job has scales, each row counts the same, by its norm under those scales. The rows
// are dealt into groups, and block g of the job stands for group g, which has its own sums.
struct ColumnSquares {
  static constexpr int kChunkBlocks = 1, kJobsPerLaunch = 150;
  static constexpr int kMostGroups = 16, kRowsTaken = 16, kRowsSearched = 1024;
  struct Job {
    Array input;
    Rows rows;
    int64_t row_count;
    float* sums;
    int64_t size;
  };
};

}  // namespace scrimp
