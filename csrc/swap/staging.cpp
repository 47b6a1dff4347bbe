#include "swap/staging.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

namespace scrimp::swap {
namespace {

// Its pages cost nothing until they are used, and mostly only two are.
gpu::Owned new_mapping() {
  void* data = mmap(nullptr, kChunk, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {data, [](void* old) { munmap(old, kChunk); }};
}

// Unpinning waits for the whole device, and an engine may last for just one step. So these stay.
struct Spares {
  std::mutex mutex;
  std::vector<void*> buffers;
};

gpu::Owned borrow_pinned() {
  static Spares& spares = *new Spares;
  const auto give_back = [](void* old) {
    const std::lock_guard lock(spares.mutex);
    spares.buffers.push_back(old);
  };
  const std::lock_guard lock(spares.mutex);
  if (spares.buffers.empty()) return {gpu::new_pinned(kChunk + kPage).release(), give_back};
  void* const buffer = spares.buffers.back();
  spares.buffers.pop_back();
  return {buffer, give_back};
}

}  // namespace

Staging::Staging(bool for_gpu)
    : memory_(for_gpu ? borrow_pinned() : new_mapping()),
      buffer_(
          reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(memory_.get()), kPage))) {}

void Staging::move_host(SwapFile& file, const Chunk& chunk) {
  const size_t lead = chunk.lead;
  const bool is_in_phase = reinterpret_cast<uintptr_t>(chunk.data) % kPage == lead;
  const size_t head =
      is_in_phase ? std::min(chunk.bytes, round_up(lead, kPage) - lead) : chunk.bytes;
  const size_t body = (chunk.bytes - head) / kPage * kPage, tail = chunk.bytes - head - body;
  const size_t head_pages = round_up(lead + head, kPage);
  char* const staged_tail = buffer_ + head_pages;

  iovec buffers[3];
  size_t count = 0;
  if (head) buffers[count++] = {buffer_, head_pages};
  if (body) buffers[count++] = {chunk.data + head, body};
  if (tail) buffers[count++] = {staged_tail, kPage};
  if (chunk.is_write) {
    std::memcpy(buffer_ + lead, chunk.data, head);
    std::memcpy(staged_tail, chunk.data + head + body, tail);
    file.write(chunk.file_offset, {buffers, count});
  } else {
    file.read(chunk.file_offset, {buffers, count});
    std::memcpy(chunk.data, buffer_ + lead, head);
    std::memcpy(chunk.data + head + body, staged_tail, tail);
  }
}

void Staging::move_gpu(SwapFile& file, const Chunk& chunk, gpu::Stream stream) {
  iovec pages = {buffer_, round_up(chunk.lead + chunk.bytes, kPage)};
  if (chunk.is_write) {
    gpu::queue_copy_out(stream, buffer_ + chunk.lead, chunk.data, chunk.bytes);
  } else {
    file.read(chunk.file_offset, {&pages, 1});
    gpu::queue_copy_in(stream, chunk.data, buffer_ + chunk.lead, chunk.bytes);
  }
  gpu::wait_for(gpu::new_event(stream));
  if (chunk.is_write) file.write(chunk.file_offset, {&pages, 1});
}

}  // namespace scrimp::swap
