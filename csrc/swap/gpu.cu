#include <cuda_runtime.h>
#include <dlfcn.h>

#include <string>

#include "swap/engine.h"
#include "swap/gpu.h"

namespace scrimp::swap::gpu {
namespace {

using cuda::check;

cudaStream_t as_stream(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(const Owned& event) { return static_cast<cudaEvent_t>(event.get()); }

// torch has loaded the driver by the time it has a tensor on a GPU. Only the emulator has none.
template <class Argument>
auto driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(Argument)>(driver ? dlsym(driver, name) : nullptr);
}

}  // namespace

void use_device(int device) { cuda::use_device(device); }

// cudaSetDevice would not do: going back to device 0 would create a context there, which takes
// hundreds of MB on a GPU that the program may never use.
DeviceScope::DeviceScope(int device) {
  static const auto get_context = driver_function<void**>("cuCtxGetCurrent");
  if (get_context) get_context(&former_context_);
  use_device(device);
}

DeviceScope::~DeviceScope() {
  static const auto set_context = driver_function<void*>("cuCtxSetCurrent");
  if (set_context) set_context(former_context_);
}

Owned new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a copy stream");
  return {stream, [](void* old) { cudaStreamDestroy(as_stream(old)); }};
}

Owned new_pinned(size_t bytes) {
  void* data = nullptr;
  const cudaError_t error = cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
  if (error == cudaErrorMemoryAllocation) {
    throw OutOfPinnedMemory("scrimp could not pin " + std::to_string(bytes) +
                            " more bytes of host memory. Free some, or swap to a directory");
  }
  check(error, "pin host memory");
  return {data, [](void* old) { cudaFreeHost(old); }};
}

Owned new_event(Stream stream) {
  cudaEvent_t created;
  // A thread that waits for it sleeps, and leaves its core to the CPU kernels.
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming | cudaEventBlockingSync),
        "create an event");
  Owned event(created, [](void* old) { cudaEventDestroy(static_cast<cudaEvent_t>(old)); });
  check(cudaEventRecord(created, as_stream(stream)), "record an event");
  return event;
}

bool has_passed(const Owned& event) {
  const cudaError_t state = cudaEventQuery(as_event(event));
  if (state != cudaErrorNotReady) check(state, "finish a copy");
  return state == cudaSuccess;
}

void wait_for(const Owned& event) { check(cudaEventSynchronize(as_event(event)), "finish a copy"); }

void queue_wait(Stream stream, const Owned& event) {
  check(cudaStreamWaitEvent(as_stream(stream), as_event(event), 0), "order two streams");
}

void queue_copy_out(Stream stream, char* host, const char* device, size_t bytes) {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, as_stream(stream)),
        "copy from the GPU");
}

void queue_copy_in(Stream stream, char* device, const char* host, size_t bytes) {
  check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, as_stream(stream)),
        "copy to the GPU");
}

}  // namespace scrimp::swap::gpu
