// The CUDA kernels' entry points, declared without CUDA's headers.
#pragma once

#include <cstddef>

namespace scrimp::cuda {

using Stream = void*;

constexpr char kHowToRebuild[] =
    "this scrimp was built without CUDA. Put nvcc on the PATH and rebuild it: "
    "pip install --force-reinstall --no-deps . -C cmake.define.SCRIMP_CUDA=ON";

// Queues the kernel on `stream` of the current device, and never waits for it.
// Throws std::runtime_error if it cannot be launched.
template <class Kernel>
void launch(const Kernel& kernel, const typename Kernel::Job* jobs, size_t count, Stream stream);

// Makes `device` current for the CUDA runtime that is linked into this library.
void use_device(int device);

// Throws std::runtime_error, naming the cause and the remedy, unless `error` is cudaSuccess.
void check(int error, const char* action);

}  // namespace scrimp::cuda
