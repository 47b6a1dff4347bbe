// Queues of device work, which runs as late as CUDA's rules allow: only when the host waits for it,
// or for something that has been ordered after it.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>

namespace emulator {

// Held by every runtime call.
std::unique_lock<std::recursive_mutex> lock_runtime();

// `work` returns what went wrong, or an empty string. As on a GPU, a fault shows at a later wait.
void enqueue(cudaStream_t stream, std::function<std::string()> work);

// The text behind cudaErrorLaunchFailure.
const std::string& last_fault();

}  // namespace emulator
