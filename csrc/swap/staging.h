// Moves one chunk between memory and the file, through a worker's own buffer where it has to.
#pragma once

#include "swap/engine.h"
#include "swap/gpu.h"
#include "swap/swap_file.h"

namespace scrimp::swap {

constexpr size_t kChunk = 2 << 20;

struct Chunk {
  bool is_write;
  size_t file_offset;  // Of a page.
  size_t lead;         // The bytes between there and the first that is wanted.
  char* data;
  size_t bytes;  // With the lead, at most kChunk.
};

class Staging {
 public:
  explicit Staging(bool for_gpu);

  // Whole pages go straight between the file and host memory, if both have the same phase.
  void move_host(SwapFile& file, const Chunk& chunk);
  // Returns once the copy on `stream` has finished.
  void move_gpu(SwapFile& file, const Chunk& chunk, gpu::Stream stream);

 private:
  gpu::Owned memory_;
  char* buffer_;
};

}  // namespace scrimp::swap
