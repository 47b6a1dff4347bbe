// Moves bytes out of a device's memory and back, while the device goes on computing.
//
// Every call may come from any thread. On a GPU a copy starts after the work that was queued on the
// memory's stream before the call, and nothing ever waits for the whole device.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "core/cuda_launch.h"

namespace scrimp::swap {

constexpr int kHost = -1;
constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

struct Memory {
  char* data;
  size_t bytes;
  cuda::Stream stream;
};

struct FileError : std::runtime_error {
  FileError(int code, const std::string& what) : std::runtime_error(what), code(code) {}
  int code;
};

struct OutOfPinnedMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A copy under way. Its memory must outlive it. Destroying it gives up what has not started, and
// leaves the memory safe to reuse. Each method throws if the copy has failed.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual bool is_done() = 0;
  virtual void wait() = 0;
  // Puts later work on `stream` after the copy. The host waits only if there is no other way.
  virtual void order_before(cuda::Stream stream) = 0;
};

// Bytes that are held outside the device. Destroying it frees their space.
class Parcel {
 public:
  explicit Parcel(size_t bytes) : bytes(bytes) {}
  virtual ~Parcel() = default;
  // Starts to copy `to.bytes` from `offset` on. The departure has to be ordered before this.
  virtual std::unique_ptr<Transfer> fetch(size_t offset, Memory to) = 0;
  // The place within a page at which host memory needs no copy on its way back.
  virtual size_t phase() const { return 0; }
  // For a parcel in one piece of pinned memory. Waits until the host may read and write it.
  virtual char* on_host() { throw std::logic_error("this parcel is not in host memory"); }

  const size_t bytes;

 protected:
  void require_inside(size_t offset, size_t count) const {
    if (offset <= bytes && count <= bytes - offset) return;
    throw std::out_of_range("asked for " + std::to_string(count) + " bytes from byte " +
                            std::to_string(offset) + " on, but " + std::to_string(bytes) +
                            " were sent");
  }
};

struct Sent {
  std::shared_ptr<Parcel> parcel;
  std::unique_ptr<Transfer> departure;
};

struct Usage {
  size_t held, reserved;
};

class Engine {
 public:
  virtual ~Engine() = default;
  // Claims the space at once, so that a lack of it throws here and not later.
  virtual Sent send(Memory from) = 0;
  virtual Usage usage() = 0;
};

// With `may_be_direct` off, it does what it does on a file system that has no direct I/O.
std::shared_ptr<Engine> to_files(const std::string& directory, int device, bool may_be_direct);
std::shared_ptr<Engine> to_pinned_memory(int device, bool in_one_piece);

}  // namespace scrimp::swap
