// Runs a kernel's jobs on the device that their tensors lie on.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "bindings/cuda_scope.h"
#include "core/cpu_launch.h"

namespace scrimp::bindings {

// Below this, waking another thread costs more than it saves.
constexpr int64_t kLeastBlocksPerThread = 128;

template <class Kernel>
void run_on_cpu(const Kernel& kernel, const typename Kernel::Job* jobs, size_t count) {
  std::vector<int64_t> starts(count + 1);
  for (size_t j = 0; j < count; ++j) starts[j + 1] = starts[j] + chunk_count<Kernel>(jobs[j].size);
  const auto run_range = [&](int64_t begin, int64_t end) {
    size_t j = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; j < count && starts[j] < end; ++j) {
      cpu::run_chunks(kernel, jobs[j], std::max(begin, starts[j]) - starts[j],
                      std::min(end, starts[j + 1]) - starts[j]);
    }
  };
  torch::stable::parallel_for(0, starts[count], kLeastBlocksPerThread / Kernel::kChunkBlocks,
                              run_range);
}

template <class Kernel>
void run(const torch::stable::Device& device, const Kernel& kernel,
         const typename Kernel::Job* jobs, size_t count) {
  if (!runs_cuda_kernels(device)) return run_on_cpu(kernel, jobs, count);
  in_cuda_scope(device, [&]([[maybe_unused]] cuda::Stream stream) {
#if SCRIMP_WITH_CUDA
    cuda::launch(kernel, jobs, count, stream);
#endif
  });
}

template <class Kernel>
void run(const torch::stable::Device& device, const Kernel& kernel,
         const std::vector<typename Kernel::Job>& jobs) {
  run(device, kernel, jobs.data(), jobs.size());
}

// How many consecutive jobs may run at once: all, unless two write the same memory, as when a
// parameter is listed twice. Those then run one after the other, as in torch's plain loop.
template <class Job>
size_t safe_batch_size(const std::vector<Job>& jobs, Array Job::* written) {
  std::vector<std::pair<const uint8_t*, const uint8_t*>> spans;
  spans.reserve(jobs.size());
  for (const Job& job : jobs) {
    const Array array = job.*written;
    if (array.data && job.size > 0) {
      spans.emplace_back(array.data, array.data + array_bytes(array.format, job.size));
    }
  }
  std::sort(spans.begin(), spans.end());
  const auto overlaps = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(spans.begin(), spans.end(), overlaps) == spans.end() ? jobs.size() : 1;
}

template <class Kernel>
void run_without_races(const torch::stable::Device& device, const Kernel& kernel,
                       const std::vector<typename Kernel::Job>& jobs,
                       Array Kernel::Job::* written) {
  const size_t batch = safe_batch_size(jobs, written);
  for (size_t j = 0; j < jobs.size(); j += batch) run(device, kernel, &jobs[j], batch);
}

}  // namespace scrimp::bindings
