#include "bindings/cuda_scope.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <stdexcept>
#include <string>

namespace scrimp::bindings {

const char* ops_namespace() { return "scrimp"; }

bool runs_cuda_kernels(const torch::stable::Device& device) { return device.is_cuda(); }

#if SCRIMP_WITH_CUDA
namespace {

// Looked up at run time: linking libtorch_cuda would stop the wheel loading under a CPU-only torch.
cuda::Stream current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) {
      throw std::runtime_error(
          "scrimp found no CUDA stream in this torch; install a torch built for NVIDIA's CUDA");
    }
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

}  // namespace

void in_cuda_scope(const torch::stable::Device& device,
                   const std::function<void(cuda::Stream)>& launch) {
  const torch::stable::accelerator::DeviceGuard guard(device.index());
  // The guard can leave a new thread without a context, and our runtime is not torch's.
  cuda::use_device(device.index());
  launch(current_stream(device.index()));
}
#else
void in_cuda_scope(const torch::stable::Device& device, const std::function<void(cuda::Stream)>&) {
  throw std::runtime_error("got a tensor on cuda:" + std::to_string(device.index()) + ", but " +
                           cuda::kHowToRebuild);
}
#endif

}  // namespace scrimp::bindings
