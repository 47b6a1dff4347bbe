#include "planner/genetic.h"

#include <algorithm>
#include <random>

#include "planner/greedy.h"

namespace scrimp::planner {
namespace {

class Breeder {
 public:
  Breeder(const Graph& graph, std::uint64_t seed, bool is_timed) : graph_(graph), random_(seed) {
    if (is_timed) prices_ = prices(graph);
    for (int value = 0; value < graph.value_count(); ++value) {
      const bool can_matter = graph.saved(value) || !graph.readers[value].empty();
      if (can_matter && !graph.values[value].pinned) choices_.push_back(value);
    }
  }

  bool has_choices() const { return !choices_.empty(); }

  const Plan& breed(const std::vector<Pool::Member>& members) {
    const auto parent = [&]() -> const Plan& {
      const int count = static_cast<int>(members.size());
      return members[std::min(below(count), below(count))].plan;
    };
    child_ = parent();
    do {
      switch (below(10)) {
        case 0: cross_over(parent()); break;
        case 1: split(dropped_value()); break;
        case 2: merge(kept_value()); break;
        case 3:
        case 4: move(kept_value()); break;
        case 5: change_form(any_value()); break;
        case 6: postpone(any_value()); break;
        default: trade();
      }
    } while (below(3) == 0);
    return child_;
  }

 private:
  // The standard distributions differ between libraries, and plans should not.
  int below(int limit) { return static_cast<int>(random_() % static_cast<unsigned>(limit)); }

  int any_value() { return choices_[below(static_cast<int>(choices_.size()))]; }

  // Draws a few values, and takes the cheapest that is kept or the dearest that is not.
  int draw(bool is_kept) {
    int best = -1;
    for (int tries = 0, wanted = 1 + below(6); tries < 64 && wanted > 0; ++tries) {
      const int value = any_value();
      if ((child_[value].keep_from == 0) != is_kept) continue;
      --wanted;
      if (best < 0 || (!prices_.empty() && (prices_[value] < prices_[best]) == is_kept))
        best = value;
    }
    return best < 0 ? any_value() : best;
  }
  int kept_value() { return below(4) ? draw(true) : any_value(); }
  int dropped_value() { return draw(false); }

  // An input of the value's op, or an output of an op that reads it.
  int neighbour(int value) {
    const std::vector<int>& inputs = graph_.ops[graph_.values[value].op].inputs;
    const std::vector<int>& readers = graph_.readers[value];
    const int input_count = static_cast<int>(inputs.size());
    const int pick = below(input_count + static_cast<int>(readers.size()) + 1) - 1;
    if (pick < 0) return value;
    if (pick < input_count) return inputs[pick];
    const int reader = readers[pick - input_count];
    const int first = graph_.first_output[reader], count = graph_.first_output[reader + 1] - first;
    return count ? first + below(count) : value;
  }

  int nearby(int value) {
    for (int steps = 1 + below(4); steps > 0; --steps) value = neighbour(value);
    return value;
  }

  // A new checkpoint, in the forward or in the replay that keeps some later value.
  void split(int value) {
    const int later = std::min(value + below(64), graph_.value_count() - 1);
    child_[value] = {below(3) ? 0 : child_[later].keep_from, kRaw};
  }

  // One checkpoint fewer: the value joins a neighbour's segment.
  void merge(int value) { child_[value] = {std::max(1, child_[nearby(value)].keep_from), kRaw}; }

  void move(int value) {
    const int other = nearby(value);
    std::swap(child_[value].keep_from, child_[other].keep_from);
    child_[value].form = child_[other].form = kRaw;
  }

  void trade() {
    for (int count = 1 + below(2); count > 0; --count) merge(kept_value());
    for (int count = 1 + below(2); count > 0; --count) split(dropped_value());
  }

  void change_form(int value) {
    const Form form = static_cast<Form>(below(kFormCount));
    if (form != kRaw && !graph_.can_take(value, form)) return split(value);
    child_[value] = {std::max(1, child_[value].keep_from), form};
  }

  // Lets replays pass through the value without keeping it, at the price of more of them.
  void postpone(int value) {
    const int moments = graph_.stage_count() + 1;
    child_[value].keep_from = below(2) ? graph_.first_use[value] + 1 : 1 + below(moments);
  }

  void cross_over(const Plan& other) {
    const int one = below(graph_.value_count() + 1), another = below(graph_.value_count() + 1);
    const auto [first, last] = std::minmax(one, another);
    std::copy(other.begin() + first, other.begin() + last, child_.begin() + first);
  }

  const Graph& graph_;
  std::mt19937_64 random_;
  std::vector<double> prices_;
  std::vector<int> choices_;
  Plan child_;
};

}  // namespace

void evolve(const Graph& graph, Pool& pool, std::uint64_t seed, int children, std::int64_t work,
            Bytes low_enough) {
  Breeder breeder(graph, seed, pool.fits(pool.best().cost));
  const std::int64_t limit = pool.simulator().work() + work;
  for (; children > 0 && breeder.has_choices() && pool.simulator().work() < limit; --children) {
    if (pool.best().cost.peak <= low_enough) return;
    pool.offer(breeder.breed(pool.members()));
  }
}

}  // namespace scrimp::planner
