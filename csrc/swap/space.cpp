#include "swap/space.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>

namespace scrimp::swap {

void Space::add(Piece piece) {
  if (const auto next = by_start_.find(piece.start + piece.bytes); next != by_start_.end()) {
    piece.bytes += next->second;
    remove({next->first, next->second});
  }
  if (const auto next = by_start_.lower_bound(piece.start); next != by_start_.begin()) {
    const auto [start, bytes] = *std::prev(next);
    if (start + bytes == piece.start) {
      piece = {start, bytes + piece.bytes};
      remove({start, bytes});
    }
  }
  by_start_[piece.start] = piece.bytes;
  by_length_.insert({piece.bytes, piece.start});
  free_bytes_ += piece.bytes;
}

void Space::remove(Piece piece) {
  by_start_.erase(piece.start);
  by_length_.erase({piece.bytes, piece.start});
  free_bytes_ -= piece.bytes;
}

std::vector<Piece> Space::take(size_t bytes) {
  if (bytes > free_bytes_) throw std::logic_error("took more space than is free");
  std::vector<Piece> pieces;
  while (bytes > 0) {
    const auto [length, start] = *by_length_.lower_bound({std::min(bytes, longest_stretch()), 0});
    const size_t used = std::min(length, bytes);
    remove({start, length});
    if (used < length) add({start + used, length - used});
    pieces.push_back({start, used});
    bytes -= used;
  }
  return pieces;
}

Piece rest_of_piece(const std::vector<Piece>& pieces, size_t position) {
  for (const Piece& piece : pieces) {
    if (position < piece.bytes) return {piece.start + position, piece.bytes - position};
    position -= piece.bytes;
  }
  throw std::logic_error("looked past the last piece");
}

}  // namespace scrimp::swap
