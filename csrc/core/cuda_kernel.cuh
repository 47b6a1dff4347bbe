// Turns a run_chunk(), declared before this header, into an entry point of core/cuda_launch.h.
// One launch serves many tensors. A thread block works on one of them, and each warp on one chunk.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "core/cases.h"
#include "core/chunks.h"
#include "core/cuda_grid.cuh"
#include "core/cuda_tile.cuh"

namespace scrimp::cuda {

constexpr int kWarpsPerThreadBlock = 4;
constexpr int kThreads = kWarpsPerThreadBlock * kWarp;
// A common case keeps to 64 registers, so that 32 warps share a multiprocessor. The general kernel
// would spill to fit that many. So would a case for Balanced packets, which gets 80 registers.
template <class Case, class = void>
constexpr int kLeastThreadBlocks = std::is_same_v<Case, General> ? 3 : 8;
template <class Case>
constexpr int
    kLeastThreadBlocks<Case, std::enable_if_t<kFamilyOf<Case::kPacket> == Format::kBalanced>> = 6;
// The larger limit needs driver R530, and a build with any CUDA 12 may be run on R525.
constexpr int kArgumentBytes = CUDART_VERSION >= 13000 ? 32764 : 4096;
// Merging blocks spreads a warp's set-up over more work. It starts only once a launch has enough
// warps to fill the largest card.
constexpr int kWarpsToFillCard = 8192, kMostMergedBlocks = 4;

// Jobs travel as kernel arguments, so a launch needs no copy and can be captured in a graph.
template <class Kernel>
struct Batch {
  using Job = typename Kernel::Job;
  static constexpr int kCapacity = std::min<int>(
      Kernel::kJobsPerLaunch, (kArgumentBytes - sizeof(Kernel) - 24) / (sizeof(Job) + 4));

  Kernel kernel;
  int count;
  int chunk_blocks;
  uint32_t thread_block_ends[kCapacity];
  Job jobs[kCapacity];
};

template <class Case, Chunk::Blocks kBlocks, class Kernel>
SCRIMP_DEVICE void run_case(Kernel kernel, typename Kernel::Job job, Chunk chunk) {
  FixFields fix;
  Case::describe(fix, kernel, job);
  chunk.blocks = kBlocks;
  if (kBlocks == Chunk::kPartial) chunk.block_count = 1;
  run_chunk<Case>(kernel, job, chunk);
}

// Where chunks merge, a partial block has a warp to itself, after those of the whole blocks.
template <class Kernel>
int64_t warp_count(int64_t size, int chunk_blocks) {
  if (!kMergesChunks<Kernel>) return chunk_count<Kernel>(size);
  return ceil_div(size / kBlock, chunk_blocks) + (size % kBlock != 0);
}

// __grid_constant__ lets threads index the batch where it lies, without a local copy each.
template <class Kernel, class Case>
__global__ void __launch_bounds__(kThreads, kLeastThreadBlocks<Case>)
    run_batch(const __grid_constant__ Batch<Kernel> batch) {
  // Finds the job that this thread block belongs to.
  int low = 0;
  if constexpr (Batch<Kernel>::kCapacity > 1) {
    for (int high = batch.count - 1; low < high;) {
      const int middle = (low + high) >> 1;
      if (blockIdx.x < batch.thread_block_ends[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
  }
  const typename Kernel::Job& job = batch.jobs[low];
  const int64_t place = blockIdx.x - (low == 0 ? 0 : batch.thread_block_ends[low - 1]);
  // The shuffle tells the compiler that the whole warp agrees, which frees registers.
  const int64_t warp =
      place * kWarpsPerThreadBlock + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int64_t whole_blocks = static_cast<uint64_t>(job.size) / kBlock;
  constexpr bool kIsGeneral = std::is_same_v<Case, General>;
  if constexpr (kMergesChunks<Kernel>) {
    const int span = batch.chunk_blocks;
    const int64_t first = warp * span, left = whole_blocks - first;
    // The first warp past the whole blocks takes the partial one, if there is one.
    if (left <= 0 && (left <= -span || job.size % kBlock == 0)) return;
    const int count = left <= 0 ? 1 : left < span ? static_cast<int>(left) : span;
    const Chunk chunk = {warp, left > 0 ? first : whole_blocks, count, job.size};
    if constexpr (kIsGeneral) {
      run_chunk<Case>(batch.kernel, job, chunk);
    } else if (left > 0) {
      run_case<Case, Chunk::kWhole>(batch.kernel, job, chunk);
    } else {
      run_case<Case, Chunk::kPartial>(batch.kernel, job, chunk);
    }
  } else {
    Chunk chunk = chunk_at(warp, Kernel::kChunkBlocks, job.size);
    if (chunk.block_count <= 0) return;
    if constexpr (!kIsGeneral) {
      if (chunk.first_block + Kernel::kChunkBlocks <= whole_blocks) {
        chunk.block_count = Kernel::kChunkBlocks;
        return run_case<Case, Chunk::kWhole>(batch.kernel, job, chunk);
      }
    }
    run_case<Case, Chunk::kAny>(batch.kernel, job, chunk);
  }
}

// Launches the jobs that have this case's number, as many at a time as a batch holds.
template <class Kernel>
void launch_case(void (*entry)(Batch<Kernel>), const Kernel& kernel,
                 const typename Kernel::Job* jobs, const std::vector<int>& numbers, int number,
                 Stream stream) {
  static_assert(sizeof(Batch<Kernel>) <= kArgumentBytes);
  Batch<Kernel> batch = {};
  batch.kernel = kernel;
  for (size_t next = 0; next < numbers.size();) {
    int64_t blocks = 0;
    for (batch.count = 0; next < numbers.size() && batch.count < batch.kCapacity; ++next) {
      if (numbers[next] != number || jobs[next].size == 0) continue;
      blocks += ceil_div(jobs[next].size, kBlock);
      batch.jobs[batch.count++] = jobs[next];
    }
    if (batch.count == 0) return;
    batch.chunk_blocks = kMergesChunks<Kernel>
                             ? std::clamp<int64_t>(blocks / kWarpsToFillCard, 1, kMostMergedBlocks)
                             : Kernel::kChunkBlocks;
    int64_t thread_blocks = 0;
    for (int j = 0; j < batch.count; ++j) {
      thread_blocks += ceil_div(warp_count<Kernel>(batch.jobs[j].size, batch.chunk_blocks),
                                kWarpsPerThreadBlock);
      batch.thread_block_ends[j] = static_cast<uint32_t>(thread_blocks);
    }
    launch_checked(entry, thread_blocks, kThreads, stream, batch);
  }
}

template <class Kernel>
void launch(const Kernel& kernel, const typename Kernel::Job* jobs, size_t count, Stream stream) {
  std::vector<int> numbers(count), distinct;
  for (size_t j = 0; j < count; ++j) {
    numbers[j] = choose_case(kernel, jobs[j], true);
    if (!std::count(distinct.begin(), distinct.end(), numbers[j])) distinct.push_back(numbers[j]);
  }
  for (const int number : distinct) {
    void (*entry)(Batch<Kernel>) = run_batch<Kernel, General>;
    if (number != kGeneralCase) {
      with_case<Kernel>(number, [&](auto chosen) { entry = run_batch<Kernel, decltype(chosen)>; });
    }
    launch_case(entry, kernel, jobs, numbers, number, stream);
  }
}

}  // namespace scrimp::cuda

#define SCRIMP_CUDA_KERNEL(Kernel)                                                              \
  template void scrimp::cuda::launch(const scrimp::Kernel&, const scrimp::Kernel::Job*, size_t, \
                                     scrimp::cuda::Stream)
