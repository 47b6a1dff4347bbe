// Device and pinned memory, and copies. New and freed memory holds NaN, so that using it shows.
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/streams.h"

using namespace emulator;

namespace {

constexpr size_t kAlignment = 256;

size_t largest_pinned = SIZE_MAX;

// Start and length of everything that a copy may reach without staging.
std::map<const char*, size_t> live;

bool is_live(const void* pointer) {
  const char* byte = static_cast<const char*>(pointer);
  auto found = live.upper_bound(byte);
  return found != live.begin() && (--found, byte < found->first + found->second);
}

cudaError_t allocate(void** pointer, size_t bytes) {
  const auto lock = lock_runtime();
  if (posix_memalign(pointer, kAlignment, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*pointer, -1, bytes);
  live[static_cast<char*>(*pointer)] = bytes;
  return cudaSuccess;
}

// It goes back to malloc only when all queued work has run, so a late read finds the NaN.
std::vector<void*> retired;

cudaError_t retire_in_order(void* pointer, cudaStream_t stream) {
  const auto lock = lock_runtime();
  if (!pointer) return cudaSuccess;
  const auto found = live.find(static_cast<char*>(pointer));
  if (found == live.end()) return cudaErrorInvalidValue;
  enqueue(stream, [pointer, bytes = found->second] {
    std::memset(pointer, -1, bytes);
    return std::string();
  });
  retired.push_back(pointer);
  live.erase(found);
  return cudaSuccess;
}

// cudaFree and cudaFreeHost wait for the whole device.
cudaError_t free_after_all_work(void* pointer) {
  const auto lock = lock_runtime();
  const cudaError_t earlier = cudaDeviceSynchronize();
  const cudaError_t error = retire_in_order(pointer, nullptr);
  cudaDeviceSynchronize();
  for (void* block : retired) std::free(block);
  retired.clear();
  return earlier != cudaSuccess ? earlier : error;
}

}  // namespace

void emulator::limit_pinned_allocations(size_t bytes) { largest_pinned = bytes; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return bytes > largest_pinned ? cudaErrorMemoryAllocation : allocate(pointer, bytes);
}
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  return allocate(pointer, bytes);
}

cudaError_t cudaFree(void* pointer) { return free_after_all_work(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return free_after_all_work(pointer); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return retire_in_order(pointer, stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto lock = lock_runtime();
  // Pageable memory is staged before the call returns. Pinned memory is read when the copy runs.
  std::vector<char> staged;
  if (kind == cudaMemcpyHostToDevice && !is_live(from)) {
    staged.assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
  }
  enqueue(stream, [=] {
    std::memcpy(to, staged.empty() ? from : staged.data(), bytes);
    return std::string();
  });
  return kind == cudaMemcpyHostToHost ? cudaStreamSynchronize(stream) : cudaSuccess;
}
