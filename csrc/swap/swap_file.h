// One file that has no name, so that only this process can reach it and it ends with the process.
// Nothing stays in the page cache. Offsets, lengths and addresses are multiples of kPage.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <span>
#include <string>

namespace scrimp::swap {

class SwapFile {
 public:
  SwapFile(const std::string& directory, bool may_be_direct);
  SwapFile(const SwapFile&) = delete;
  ~SwapFile();

  size_t size() const { return size_; }
  // Claims the disk space too. One thread at a time.
  void grow(size_t bytes);

  // From any thread. Both use up `buffers`.
  void write(size_t offset, std::span<iovec> buffers);
  void read(size_t offset, std::span<iovec> buffers);

 private:
  void move(bool is_write, size_t offset, std::span<iovec> buffers);
  void require_whole();
  [[noreturn]] void fail(int code, const std::string& action) const;

  const std::string directory_;
  int descriptor_;
  bool is_direct_;
  std::atomic<size_t> size_ = 0;
  std::atomic<bool> was_cut_ = false;
};

}  // namespace scrimp::swap
