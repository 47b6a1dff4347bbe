// A GPU's bytes in pinned host memory. There are no threads: two streams and events do it all.
#include <algorithm>
#include <cstdint>
#include <mutex>
#include <vector>

#include "swap/engine.h"
#include "swap/gpu.h"
#include "swap/space.h"

namespace scrimp::swap {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kSmallestSlab = 2 << 20;
// A new slab is at least this share of all the others, which keeps slabs few and waste under 4%.
constexpr size_t kGrowthDivisor = 32;

using Event = std::shared_ptr<gpu::Owned>;

Event mark(gpu::Stream stream) { return std::make_shared<gpu::Owned>(gpu::new_event(stream)); }

// For destructors. A CUDA error is lasting, so the next call that may throw will report it.
template <class Work>
void unless_broken(int device, Work work) {
  try {
    const gpu::DeviceScope scope(device);
    work();
  } catch (const std::runtime_error&) {
  }
}

class PinnedTier : public Engine, public std::enable_shared_from_this<PinnedTier> {
 public:
  PinnedTier(int device, bool in_one_piece) : device(device), in_one_piece_(in_one_piece) {}

  ~PinnedTier() override {
    unless_broken(device, [&] {
      for (const gpu::Owned* stream : {&out, &in}) gpu::wait_for(gpu::new_event(stream->get()));
    });
  }

  Sent send(Memory from) override;

  Usage usage() override {
    const std::lock_guard lock(mutex);
    return {reserved_ - slabs_.size() * kAlignment - space.free_bytes(), reserved_};
  }

  const int device;
  const gpu::Owned out = gpu::new_stream(), in = gpu::new_stream();
  std::mutex mutex;
  Space space;  // By address.

 private:
  std::vector<Piece> take(size_t bytes) {
    const std::lock_guard lock(mutex);
    if ((in_one_piece_ ? space.longest_stretch() : space.free_bytes()) < bytes) {
      const size_t needed = in_one_piece_ ? bytes : bytes - space.free_bytes();
      size_t size = round_up(std::max(kSmallestSlab, reserved_ / kGrowthDivisor), kAlignment);
      // Whole pieces tend to be equally long, and so leave nothing over.
      size = in_one_piece_ ? std::max(size / needed, size_t{1}) * needed : std::max(size, needed);
      // The spare end keeps slabs from joining: one copy cannot span two.
      slabs_.push_back(gpu::new_pinned(size + kAlignment));
      reserved_ += size + kAlignment;
      space.add({reinterpret_cast<uintptr_t>(slabs_.back().get()), size});
    }
    return space.take(bytes);
  }

  const bool in_one_piece_;
  std::vector<gpu::Owned> slabs_;
  size_t reserved_ = 0;
};

class StreamTransfer : public Transfer {
 public:
  StreamTransfer(int device, Event done, gpu::Stream owner)
      : device_(device), done_(std::move(done)), owner_(owner) {}

  // torch reuses memory in the order of its stream, so the host need not wait.
  ~StreamTransfer() override {
    unless_broken(device_, [&] { gpu::queue_wait(owner_, *done_); });
  }

  bool is_done() override { return gpu::has_passed(*done_); }
  void wait() override { gpu::wait_for(*done_); }

  void order_before(gpu::Stream stream) override {
    const gpu::DeviceScope scope(device_);
    gpu::queue_wait(stream, *done_);
  }

 private:
  const int device_;
  const Event done_;
  const gpu::Stream owner_;
};

class PinnedParcel : public Parcel {
 public:
  PinnedParcel(std::shared_ptr<PinnedTier> tier, std::vector<Piece> pieces, size_t bytes)
      : Parcel(bytes), tier_(std::move(tier)), pieces_(std::move(pieces)) {}

  ~PinnedParcel() override {
    // Whatever is sent into these pieces next must not overtake a copy out of them.
    if (last_read_) {
      unless_broken(tier_->device, [&] { gpu::queue_wait(tier_->out.get(), *last_read_); });
    }
    const std::lock_guard lock(tier_->mutex);
    for (const Piece& piece : pieces_) tier_->space.add(piece);
  }

  std::unique_ptr<Transfer> fill(Memory from) {
    written_ = queue(tier_->out.get(), 0, from, [&](char* host, char* device, size_t bytes) {
      gpu::queue_copy_out(tier_->out.get(), host, device, bytes);
    });
    return std::make_unique<StreamTransfer>(tier_->device, written_, from.stream);
  }

  std::unique_ptr<Transfer> fetch(size_t offset, Memory to) override {
    require_inside(offset, to.bytes);
    const gpu::DeviceScope scope(tier_->device);
    const std::lock_guard lock(tier_->mutex);
    gpu::queue_wait(tier_->in.get(), *written_);
    last_read_ = queue(tier_->in.get(), offset, to, [&](char* host, char* device, size_t bytes) {
      gpu::queue_copy_in(tier_->in.get(), device, host, bytes);
    });
    return std::make_unique<StreamTransfer>(tier_->device, last_read_, to.stream);
  }

  char* on_host() override {
    if (pieces_.size() != 1) return Parcel::on_host();
    std::unique_lock lock(tier_->mutex);
    const Event last = last_read_ ? last_read_ : written_;
    lock.unlock();
    gpu::wait_for(*last);
    return reinterpret_cast<char*>(pieces_[0].start);
  }

 private:
  template <class Copy>
  Event queue(gpu::Stream stream, size_t offset, Memory memory, Copy copy) {
    // A source may not be computed yet, and a target may still be in its last owner's use.
    gpu::queue_wait(stream, gpu::new_event(memory.stream));
    for (size_t done = 0; done < memory.bytes;) {
      const Piece piece = rest_of_piece(pieces_, offset + done);
      const size_t bytes = std::min(piece.bytes, memory.bytes - done);
      copy(reinterpret_cast<char*>(piece.start), memory.data + done, bytes);
      done += bytes;
    }
    return mark(stream);
  }

  const std::shared_ptr<PinnedTier> tier_;
  const std::vector<Piece> pieces_;
  Event written_, last_read_;
};

Sent PinnedTier::send(Memory from) {
  const gpu::DeviceScope scope(device);
  const auto parcel = std::make_shared<PinnedParcel>(
      shared_from_this(), take(round_up(from.bytes, kAlignment)), from.bytes);
  return {parcel, parcel->fill(from)};
}

}  // namespace

std::shared_ptr<Engine> to_pinned_memory(int device, bool in_one_piece) {
  const gpu::DeviceScope scope(device);
  return std::make_shared<PinnedTier>(device, in_one_piece);
}

}  // namespace scrimp::swap
