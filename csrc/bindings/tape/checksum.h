// The checksum of host memory, which notices writes that no version counter shows.
#pragma once

#include <cstdint>
#include <cstring>

namespace scrimp::tape {

// Each word is mixed with its place, so moved elements show too. The loop vectorises with SSE2.
inline uint64_t sum_words(const uint8_t* data, int64_t start, int64_t stop) {
  constexpr uint64_t kStride = 0x9e3779b97f4a7c15;
  uint64_t sum = 0, place = (start + 1) * kStride;
  for (int64_t at = start; at + 8 <= stop; at += 8, place += kStride) {
    uint64_t word;
    std::memcpy(&word, data + at, 8);
    const uint64_t mixed = word ^ place;
    sum += (mixed & 0xffffffff) * (mixed >> 32) + (word << 32 | word >> 32);
  }
  return sum;
}

// With `is_sampled` it reads about 1 MiB at most, in rows from all along the bytes.
inline uint64_t checksum(const uint8_t* data, int64_t nbytes, bool is_sampled) {
  constexpr int64_t kRowBytes = 4096, kSampledRows = 256;
  const int64_t rows = nbytes / kRowBytes;
  const int64_t step = is_sampled && rows ? (rows + kSampledRows - 1) / kSampledRows : 1;
  uint64_t sum = sum_words(data, rows * kRowBytes, nbytes);
  for (int64_t row = 0; row < rows; row += step) {
    sum += sum_words(data, row * kRowBytes, (row + 1) * kRowBytes);
  }
  for (int64_t at = nbytes / 8 * 8; at < nbytes; ++at) sum = sum * 257 + data[at];
  return sum;
}

// Whether reading a tensor's whole span would cost far more than an op that uses the tensor.
inline bool is_too_wide(int64_t span_bytes, int64_t tensor_bytes) {
  constexpr int64_t kLargestReadWhole = 1 << 24;
  return span_bytes > 4 * tensor_bytes || span_bytes > kLargestReadWhole;
}

}  // namespace scrimp::tape
