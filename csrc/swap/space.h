// Hands out exact lengths of a file or of slabs. Not thread-safe.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace scrimp::swap {

struct Piece {
  size_t start, bytes;
};

class Space {
 public:
  // Makes a stretch available, whether it is new or comes back. Neighbours are joined.
  void add(Piece piece);

  // The free stretch that fits best or, if none is long enough, several. So no gap is ever wasted,
  // and the space need only be as large as the most that is held at once.
  // `bytes` must not exceed free_bytes().
  std::vector<Piece> take(size_t bytes);

  size_t free_bytes() const { return free_bytes_; }
  size_t longest_stretch() const { return by_length_.empty() ? 0 : by_length_.rbegin()->first; }

 private:
  void remove(Piece piece);

  std::map<size_t, size_t> by_start_;
  std::set<std::pair<size_t, size_t>> by_length_;
  size_t free_bytes_ = 0;
};

// What is left of the piece that holds byte `position` of the whole, from that byte on.
Piece rest_of_piece(const std::vector<Piece>& pieces, size_t position);

}  // namespace scrimp::swap
