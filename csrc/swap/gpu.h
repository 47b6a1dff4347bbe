// The little of CUDA that swapping needs, declared without CUDA's headers.
// A DeviceScope must be alive wherever the others are made, recorded or queued.
#pragma once

#include <cstddef>
#include <memory>

#include "core/cuda_launch.h"

namespace scrimp::swap::gpu {

using cuda::Stream;

// For a thread of our own.
void use_device(int device);

// Makes a device current, and then puts the former context back: torch shares this state.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* former_context_ = nullptr;
};

using Owned = std::unique_ptr<void, void (*)(void*)>;

// It neither waits for the default stream nor holds it up.
Owned new_stream();
// Throws OutOfPinnedMemory.
Owned new_pinned(size_t bytes);
// Marks the work queued on `stream` so far.
Owned new_event(Stream stream);

bool has_passed(const Owned& event);
void wait_for(const Owned& event);
void queue_wait(Stream stream, const Owned& event);
void queue_copy_out(Stream stream, char* host, const char* device, size_t bytes);
void queue_copy_in(Stream stream, char* device, const char* host, size_t bytes);

}  // namespace scrimp::swap::gpu
