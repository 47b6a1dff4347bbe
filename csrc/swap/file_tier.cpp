// Any device's bytes in a file. Worker threads take chunks from two queues, reads first.
//
// Workers own nothing: a transfer's destructor takes it off its queue and waits for its chunks.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "swap/engine.h"
#include "swap/space.h"
#include "swap/staging.h"

namespace scrimp::swap {
namespace {

// Enough requests at once to fill a disk's queue, and to copy from a GPU while others write.
constexpr int kWorkers = 4;
// Keeping its phase can cost a parcel one more page. Below this size a copy is cheaper.
constexpr size_t kSmallestInPhase = 64 * kPage;

class FileTransfer;

class FileTier : public Engine, public std::enable_shared_from_this<FileTier> {
 public:
  FileTier(const std::string& directory, int device, bool may_be_direct);
  ~FileTier() override { stop(); }

  Sent send(Memory from) override;

  Usage usage() override {
    const std::lock_guard lock(space_mutex);
    return {file.size() - space.free_bytes(), file.size()};
  }

  const int device;
  SwapFile file;
  std::optional<gpu::Owned> out, in;

  std::mutex space_mutex;
  Space space;

  // Guards the queues and every transfer's progress.
  std::mutex mutex;
  std::condition_variable has_work, has_finished;
  std::deque<FileTransfer*> reads, writes;

 private:
  void work(Staging& staging);
  void stop();

  bool is_stopping_ = false;
  std::deque<Staging> stagings_;
  std::vector<std::thread> workers_;
};

class FileParcel : public Parcel, public std::enable_shared_from_this<FileParcel> {
 public:
  FileParcel(std::shared_ptr<FileTier> owner, size_t phase, size_t bytes)
      : Parcel(bytes), tier(std::move(owner)), phase_(phase) {
    const size_t length = round_up(phase + bytes, kPage);
    const std::lock_guard lock(tier->space_mutex);
    if (tier->space.free_bytes() < length) {
      const Piece more = {tier->file.size(), length - tier->space.free_bytes()};
      tier->file.grow(more.bytes);
      tier->space.add(more);
    }
    pieces = tier->space.take(length);
  }

  ~FileParcel() override {
    const std::lock_guard lock(tier->space_mutex);
    for (const Piece& piece : pieces) tier->space.add(piece);
  }

  std::unique_ptr<Transfer> fetch(size_t offset, Memory to) override;
  size_t phase() const override { return phase_; }

  const std::shared_ptr<FileTier> tier;
  std::vector<Piece> pieces;
  std::atomic<size_t> bytes_written = 0;

 private:
  const size_t phase_;
};

class FileTransfer : public Transfer {
 public:
  FileTransfer(std::shared_ptr<FileParcel> parcel, bool is_write, size_t offset, Memory memory)
      : parcel_(std::move(parcel)),
        tier_(*parcel_->tier),
        is_write_(is_write),
        start_(parcel_->phase() + offset),
        memory_(memory) {
    if (memory.bytes == 0) return;
    if (tier_.device != kHost) {
      const gpu::DeviceScope scope(tier_.device);
      memory_is_ready_ = gpu::new_event(memory.stream);
    }
    const std::lock_guard lock(tier_.mutex);
    queue().push_back(this);
    tier_.has_work.notify_one();
  }

  ~FileTransfer() override {
    std::unique_lock lock(tier_.mutex);
    give_up();
    tier_.has_finished.wait(lock, [&] { return has_ended(); });
  }

  bool is_done() override {
    const std::lock_guard lock(tier_.mutex);
    if (has_ended() && error_) std::rethrow_exception(error_);
    return has_ended();
  }

  void wait() override {
    std::unique_lock lock(tier_.mutex);
    tier_.has_finished.wait(lock, [&] { return has_ended(); });
    if (error_) std::rethrow_exception(error_);
  }

  void order_before(cuda::Stream) override { wait(); }

  // For a worker that has found this at the front of its queue. It unlocks while it moves bytes.
  void move_next_chunk(Staging& staging, std::unique_lock<std::mutex>& lock) {
    const size_t position = start_ + taken_, lead = position % kPage;
    const Piece piece = rest_of_piece(parcel_->pieces, position - lead);
    const size_t bytes = std::min(std::min(piece.bytes, kChunk) - lead, memory_.bytes - taken_);
    const Chunk chunk = {is_write_, piece.start, lead, memory_.data + taken_, bytes};
    taken_ += bytes;
    ++running_;
    if (taken_ == memory_.bytes) queue().pop_front();
    if (!tier_.reads.empty() || !tier_.writes.empty()) tier_.has_work.notify_one();

    lock.unlock();
    std::exception_ptr error;
    try {
      move(staging, chunk);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();

    if (error && !error_) {
      error_ = std::move(error);
      give_up();
    }
    --running_;
    if (has_ended()) tier_.has_finished.notify_all();
  }

 private:
  void move(Staging& staging, const Chunk& chunk) {
    if (tier_.device == kHost) {
      staging.move_host(tier_.file, chunk);
    } else {
      const gpu::Stream stream = (is_write_ ? tier_.out : tier_.in)->get();
      gpu::use_device(tier_.device);
      gpu::queue_wait(stream, *memory_is_ready_);
      staging.move_gpu(tier_.file, chunk, stream);
    }
    if (is_write_) parcel_->bytes_written += chunk.bytes;
  }

  std::deque<FileTransfer*>& queue() { return is_write_ ? tier_.writes : tier_.reads; }
  bool has_ended() const { return taken_ == memory_.bytes && running_ == 0; }

  void give_up() {
    if (taken_ < memory_.bytes) std::erase(queue(), this);
    taken_ = memory_.bytes;
  }

  const std::shared_ptr<FileParcel> parcel_;
  FileTier& tier_;
  const bool is_write_;
  const size_t start_;
  const Memory memory_;
  std::optional<gpu::Owned> memory_is_ready_;
  size_t taken_ = 0;
  int running_ = 0;
  std::exception_ptr error_;
};

FileTier::FileTier(const std::string& directory, int device, bool may_be_direct)
    : device(device), file(directory, may_be_direct) {
  std::optional<gpu::DeviceScope> scope;
  if (device != kHost) {
    scope.emplace(device);
    out = gpu::new_stream();
    in = gpu::new_stream();
  }
  try {
    for (int i = 0; i < kWorkers; ++i) {
      workers_.emplace_back(&FileTier::work, this,
                            std::ref(stagings_.emplace_back(device != kHost)));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void FileTier::stop() {
  {
    const std::lock_guard lock(mutex);
    is_stopping_ = true;
  }
  has_work.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void FileTier::work(Staging& staging) {
  // Ctrl-C is for the program's own threads.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "scrimp-swap");
  std::unique_lock lock(mutex);
  while (true) {
    has_work.wait(lock, [&] { return is_stopping_ || !reads.empty() || !writes.empty(); });
    if (is_stopping_) return;
    // Something is waiting for a read, or soon will be.
    (reads.empty() ? writes : reads).front()->move_next_chunk(staging, lock);
  }
}

Sent FileTier::send(Memory from) {
  const bool keeps_phase = device == kHost && from.bytes >= kSmallestInPhase;
  const size_t phase = keeps_phase ? reinterpret_cast<uintptr_t>(from.data) % kPage : 0;
  const auto parcel = std::make_shared<FileParcel>(shared_from_this(), phase, from.bytes);
  return {parcel, std::make_unique<FileTransfer>(parcel, true, 0, from)};
}

std::unique_ptr<Transfer> FileParcel::fetch(size_t offset, Memory to) {
  require_inside(offset, to.bytes);
  if (bytes_written != bytes) throw std::logic_error("fetched a parcel that has not arrived");
  return std::make_unique<FileTransfer>(shared_from_this(), false, offset, to);
}

}  // namespace

std::shared_ptr<Engine> to_files(const std::string& directory, int device, bool may_be_direct) {
  return std::make_shared<FileTier>(directory, device, may_be_direct);
}

}  // namespace scrimp::swap
