#include "swap/swap_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "swap/engine.h"

namespace scrimp::swap {
namespace {

int open_without_name(const std::string& directory) {
  const int descriptor = open(directory.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0 || errno != EOPNOTSUPP) return descriptor;
  std::string path = directory + "/.scrimp-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

const char* remedy(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT: return "The disk is full: free some space, or choose another directory";
    case EFBIG: return "Raise the limit on a file's size (ulimit -f), or choose another directory";
    case ENOENT:
    case ENOTDIR: return "Create that directory first, or choose another";
    case EROFS:
    case EACCES:
    case EPERM: return "Choose a directory that this user can write to";
    default: return "Choose a directory on a local disk that works";
  }
}

}  // namespace

SwapFile::SwapFile(const std::string& directory, bool may_be_direct)
    : directory_(directory), descriptor_(open_without_name(directory)) {
  if (descriptor_ < 0) fail(errno, "create");
  is_direct_ = may_be_direct && fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  // Reading ahead would leave pages in the cache that nobody drops.
  if (!is_direct_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
}

SwapFile::~SwapFile() { close(descriptor_); }

void SwapFile::grow(size_t bytes) {
  require_whole();
  int status;
  do status = fallocate(descriptor_, 0, size_, bytes);
  while (status != 0 && errno == EINTR);
  if (status != 0 && errno == EOPNOTSUPP) status = ftruncate(descriptor_, size_ + bytes);
  if (status != 0) {
    const int code = errno;
    // A claim that fails can keep what it got, which is all that the disk had.
    if (ftruncate(descriptor_, size_) != 0) fail(errno, "shrink");
    fail(code, "add " + std::to_string(bytes) + " bytes to the " + std::to_string(size_) + " of");
  }
  size_ += bytes;
}

void SwapFile::write(size_t offset, std::span<iovec> buffers) {
  // Writing past a cut would turn what was lost into zeros that can be read.
  require_whole();
  move(true, offset, buffers);
}

void SwapFile::read(size_t offset, std::span<iovec> buffers) {
  move(false, offset, buffers);
  require_whole();
}

void SwapFile::move(bool is_write, size_t offset, std::span<iovec> buffers) {
  const char* action = is_write ? "write to" : "read";
  size_t moved = 0;
  while (!buffers.empty()) {
    const ssize_t count =
        (is_write ? pwritev : preadv)(descriptor_, buffers.data(), buffers.size(), offset + moved);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      const int code = count < 0 ? errno : EIO;
      require_whole();
      fail(code, action);
    }
    moved += count;
    size_t rest = count;
    for (; !buffers.empty() && rest >= buffers[0].iov_len; buffers = buffers.subspan(1)) {
      rest -= buffers[0].iov_len;
    }
    if (rest)
      buffers[0] = {static_cast<char*>(buffers[0].iov_base) + rest, buffers[0].iov_len - rest};
  }
  if (is_direct_) return;
  // Only clean pages can be dropped.
  constexpr unsigned kAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (is_write && sync_file_range(descriptor_, offset, moved, kAndWait) != 0) fail(errno, action);
  posix_fadvise(descriptor_, offset, moved, POSIX_FADV_DONTNEED);
}

void SwapFile::require_whole() {
  const size_t expected = size_;
  struct stat facts;
  if (fstat(descriptor_, &facts) != 0) fail(errno, "check");
  if (static_cast<size_t>(facts.st_size) < expected) was_cut_ = true;
  if (!was_cut_) return;
  throw FileError(EIO, "short read: scrimp's swap file in " + directory_ + " has been cut to " +
                           std::to_string(facts.st_size) + " of its " + std::to_string(expected) +
                           " bytes, and what it held is lost. Resume from a checkpoint");
}

void SwapFile::fail(int code, const std::string& action) const {
  throw FileError(code, "scrimp could not " + action + " its swap file in " + directory_ + ": " +
                            std::generic_category().message(code) + ". " + remedy(code));
}

}  // namespace scrimp::swap
