// A kernel is a struct of arguments with a list of Jobs, one for each tensor. A job of `size`
// elements is cut into chunks of Kernel::kChunkBlocks blocks: the work of one warp on a GPU,
// and the unit that is dealt out to threads on a CPU.
#pragma once

#include "core/formats.h"

namespace scrimp {

template <class Kernel>
SCRIMP_ANYWHERE constexpr int64_t chunk_count(int64_t size) {
  return ceil_div(size, int64_t{Kernel::kChunkBlocks} * kBlock);
}

struct Chunk {
  int64_t index;
  int64_t first_block;
  int block_count;
  int64_t job_size;

  SCRIMP_ANYWHERE Block block(int i) const {
    const int64_t left = job_size - (first_block + i) * kBlock;
    return {first_block + i, left < kBlock ? static_cast<int>(left) : kBlock};
  }
};

template <class Kernel>
SCRIMP_ANYWHERE Chunk chunk_at(int64_t index, int64_t size) {
  constexpr int kFull = Kernel::kChunkBlocks;
  const int64_t left = ceil_div(size, kBlock) - index * kFull;
  return {index, index * kFull, left < kFull ? static_cast<int>(left) : kFull, size};
}

}  // namespace scrimp
