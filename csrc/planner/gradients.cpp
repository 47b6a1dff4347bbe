#include "planner/gradients.h"

#include <algorithm>
#include <map>
#include <utility>

namespace scrimp::planner {
namespace {

class Engine {
 public:
  Engine(const std::vector<Node>& nodes, const std::vector<Sink>& sinks) : sinks_(sinks) {
    for (int index = 0; const Node& node : nodes) {
      for (const auto& edge : node.edges) {
        if (edge) ++edges_left_[{edge->target, edge->slot}];
      }
      for (int slot : node.root_slots) waiting_[{index, slot}] = fresh(node.incoming.at(slot));
      ++index;
    }
  }

  GradientLevel run(int index, const Node& node) {
    const Bytes before = highest_ = live_;
    std::map<int, int> taken;
    for (int slot = 0; slot < std::ssize(node.incoming); ++slot) {
      if (auto found = waiting_.extract({index, slot})) taken[slot] = found.mapped().storage;
    }
    std::map<int, int> shared = taken;
    std::vector<std::optional<Held>> results;
    for (const auto& gradient : node.gradients) {
      results.emplace_back();
      if (!gradient) continue;
      if (!shared.contains(gradient->shares)) shared[gradient->shares] = allocate(gradient->bytes);
      results.back() = Held{hold(shared[gradient->shares]), *gradient};
    }
    for (const auto& [slot, storage] : taken) release(storage);
    for (std::size_t i = 0; i < node.edges.size(); ++i) {
      if (node.edges[i]) deliver(*node.edges[i], results.at(i));
    }
    return {before, highest_};
  }

 private:
  struct Storage {
    Bytes bytes;
    int holders;
  };
  struct Held {
    int storage = 0;
    Gradient gradient;
  };
  using Input = std::pair<int, int>;  // A target, and one of its slots.

  void deliver(const Edge& edge, const std::optional<Held>& arriving) {
    const Input input{edge.target, edge.slot};
    if (arriving) {
      const auto [earlier, is_first] = waiting_.try_emplace(input, *arriving);
      if (!is_first) earlier->second = sum(earlier->second, *arriving, edge.bytes);
    }
    if (--edges_left_[input] > 0 || edge.target >= 0) return;
    if (auto found = waiting_.extract(input)) {
      accumulate(sinks_.at(~edge.target), edge.bytes, found.mapped());
    }
  }

  // The engine adds in place only to a whole dense tensor that nothing else holds.
  Held sum(const Held& earlier, const Held& arriving, Bytes bytes) {
    const Storage storage = storages_[earlier.storage];
    Held result = earlier;
    if (earlier.gradient.is_sparse && arriving.gradient.is_sparse) {
      result.storage = hold(allocate(storage.bytes + storages_[arriving.storage].bytes));
      release(earlier.storage);
    } else if (earlier.gradient.is_view || storage.holders > 1 || storage.bytes != bytes) {
      result = fresh(bytes);
      release(earlier.storage);
    }
    release(arriving.storage);
    return result;
  }

  // A leaf takes over its first gradient if the layout suits, and copies it otherwise.
  void accumulate(const Sink& sink, Bytes bytes, const Held& held) {
    if (sink.keeps_gradient) {
      const Storage storage = storages_[held.storage];
      const bool suits = storage.bytes == bytes && storage.holders == 1 &&
                         held.gradient.is_contiguous == sink.is_contiguous;
      if (suits || held.gradient.is_sparse) return;
      fresh(bytes);
    }
    release(held.storage);
  }

  Held fresh(Bytes bytes) { return {hold(allocate(bytes)), {.bytes = bytes}}; }

  int allocate(Bytes bytes) {
    storages_.push_back({bytes, 0});
    return static_cast<int>(storages_.size()) - 1;
  }

  int hold(int storage) {
    if (storages_[storage].holders++ == 0) live_ += storages_[storage].bytes;
    highest_ = std::max(highest_, live_);
    return storage;
  }

  void release(int storage) {
    if (--storages_[storage].holders == 0) live_ -= storages_[storage].bytes;
  }

  const std::vector<Sink>& sinks_;
  std::vector<Storage> storages_;
  std::map<Input, Held> waiting_;
  std::map<Input, int> edges_left_;
  Bytes live_ = 0, highest_ = 0;
};

}  // namespace

std::vector<GradientLevel> gradient_levels(const std::vector<Node>& nodes,
                                           const std::vector<Sink>& sinks) {
  Engine engine(nodes, sinks);
  std::vector<GradientLevel> levels;
  for (int index = 0; const Node& node : nodes) levels.push_back(engine.run(index++, node));
  return levels;
}

}  // namespace scrimp::planner
