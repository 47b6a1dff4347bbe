// Turns a run_chunk(), declared before this header, into an entry point of core/cuda_launch.h.
// One launch serves many tensors, and each warp takes one chunk.
#pragma once

#include <algorithm>
#include <climits>

#include "core/chunks.h"
#include "core/cuda_launch.h"
#include "core/cuda_tile.cuh"

namespace scrimp::cuda {

constexpr int kWarpsPerThreadBlock = 4;
constexpr int kThreads = kWarpsPerThreadBlock * kWarp;
// Asking for no more than this on a multiprocessor stops ptxas from spilling to fit more.
constexpr int kLeastThreadBlocks = 3;
// The limit on kernel arguments that holds for every driver.
constexpr int kArgumentBytes = 4096;

// Jobs travel as kernel arguments, so a launch needs no copy and can be captured in a graph.
template <class Kernel>
struct Batch {
  using Job = typename Kernel::Job;
  static constexpr int kCapacity =
      (kArgumentBytes - sizeof(Kernel) - 16) / (sizeof(Job) + sizeof(int64_t));

  Kernel kernel;
  int count;
  int64_t chunk_ends[kCapacity];
  Job jobs[kCapacity];
};

// __grid_constant__ lets threads index the batch where it lies, without a local copy each.
template <class Kernel>
__global__ void __launch_bounds__(kThreads, kLeastThreadBlocks)
    run_batch(const __grid_constant__ Batch<Kernel> batch) {
  const int64_t chunk = int64_t{blockIdx.x} * kWarpsPerThreadBlock + threadIdx.x / kWarp;
  if (chunk >= batch.chunk_ends[batch.count - 1]) return;
  int low = 0;
  for (int high = batch.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (chunk < batch.chunk_ends[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const int64_t first = low == 0 ? 0 : batch.chunk_ends[low - 1];
  const typename Kernel::Job& job = batch.jobs[low];
  run_chunk(batch.kernel, job, chunk_at<Kernel>(chunk - first, job.size));
}

template <class... Arguments>
void launch_checked(void (*kernel)(Arguments...), int64_t thread_blocks, int threads, Stream stream,
                    const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  // A grid past the limit must fail in the runtime, not wrap around to a small one.
  config.gridDim = dim3(static_cast<unsigned>(std::min<int64_t>(thread_blocks, UINT_MAX)));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a CUDA kernel");
}

template <class Kernel>
void launch(const Kernel& kernel, const typename Kernel::Job* jobs, size_t count, Stream stream) {
  static_assert(sizeof(Batch<Kernel>) <= kArgumentBytes);
  Batch<Kernel> batch = {};
  batch.kernel = kernel;
  for (size_t next = 0; next < count;) {
    int64_t chunks = 0;
    for (batch.count = 0; next < count && batch.count < Batch<Kernel>::kCapacity; ++next) {
      if (jobs[next].size == 0) continue;
      chunks += chunk_count<Kernel>(jobs[next].size);
      batch.chunk_ends[batch.count] = chunks;
      batch.jobs[batch.count++] = jobs[next];
    }
    if (chunks == 0) return;
    launch_checked(run_batch<Kernel>, ceil_div(chunks, kWarpsPerThreadBlock), kThreads, stream,
                   batch);
  }
}

}  // namespace scrimp::cuda

#define SCRIMP_CUDA_KERNEL(Kernel)                                                              \
  template void scrimp::cuda::launch(const scrimp::Kernel&, const scrimp::Kernel::Job*, size_t, \
                                     scrimp::cuda::Stream)
