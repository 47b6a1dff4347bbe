// What the ops need from torch in order to launch CUDA kernels.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <functional>

#include "core/cuda_launch.h"

namespace scrimp::bindings {

// The namespace under torch.ops in which this library registers its ops.
const char* ops_namespace();

bool runs_cuda_kernels(const torch::stable::Device& device);

// Calls `launch` with `device` current, handing it torch's current stream there.
void in_cuda_scope(const torch::stable::Device& device,
                   const std::function<void(cuda::Stream)>& launch);

}  // namespace scrimp::bindings
