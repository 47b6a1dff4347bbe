#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/cuda_launch.h"

namespace scrimp::cuda {
namespace {

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string remedy(cudaError_t error) {
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion ||
      error == cudaErrorCallRequiresNewerDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    const std::string built = "scrimp was built with CUDA " + version_text(CUDART_VERSION);
    if (driver == 0) return ". No NVIDIA driver is installed, and " + built;
    return ". The NVIDIA driver is too old: it supports CUDA " + version_text(driver) + ", and " +
           built + ". Update the driver, or rebuild scrimp with an older nvcc";
  }
  if (error == cudaErrorNoKernelImageForDevice) {
    return ". This build has no code for this GPU. Rebuild with its architecture, as in: "
           "pip install . -C cmake.define.SCRIMP_CUDA_ARCHITECTURES=75";
  }
  return "";
}

}  // namespace

void check(int code, const char* action) {
  const auto error = static_cast<cudaError_t>(code);
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("scrimp could not ") + action + ": " +
                           cudaGetErrorString(error) + remedy(error));
}

void use_device(int device) { check(cudaSetDevice(device), "select the GPU"); }

}  // namespace scrimp::cuda
