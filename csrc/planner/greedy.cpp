#include "planner/greedy.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

#include "planner/grid.h"

namespace scrimp::planner {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// A longer walk through unsaved values is dear whatever its exact sum.
constexpr std::size_t kLongestWalk = 128;

struct Change {
  int value;
  Choice choice;
};

// Prices each way to hold less of a value, given the sacrifices already made.
class Sacrifices {
 public:
  // `grid` says which values are cuts, and from when the others are kept once they are dropped.
  Sacrifices(const Graph& graph, Plan grid)
      : graph_(graph),
        grid_(std::move(grid)),
        forms_(graph.values.size(), kAbsent),
        is_replayed_(graph.ops.size()),
        is_input_(graph.values.size()) {
    for (int value = 0; value < graph.value_count(); ++value) {
      const bool is_held = graph.saved(value) || grid_[value].keep_from == 0;
      if (is_held || graph.values[value].pinned) forms_[value] = graph.values[value].present;
    }
  }

  // The plan before any sacrifice.
  Plan start() const {
    Plan plan = grid_;
    for (int value = 0; value < graph_.value_count(); ++value) {
      if (graph_.saved(value)) plan[value].keep_from = 0;
    }
    return plan;
  }

  std::vector<Change> cheapest_first() {
    using Offer = std::tuple<double, int, Form>;
    std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
    const auto push = [&](int value, Form form) {
      if (const double cost = price(value, form); cost < kNever) offers.emplace(cost, value, form);
    };
    for (int value = 0; value < graph_.value_count(); ++value) {
      for (Form form : {kAbsent, kPacked, kSwapped, kLossy}) push(value, form);
    }
    std::vector<Change> changes;
    while (!offers.empty()) {
      const auto [quoted, value, form] = offers.top();
      offers.pop();
      if (price(value, form) > quoted) {
        push(value, form);
        continue;
      }
      commit(value, form);
      changes.push_back({value, {std::max(1, grid_[value].keep_from), std::max(form, kRaw)}});
    }
    return changes;
  }

  // The seconds of the ops that dropping the value would add, which are left in `walk_`.
  // What cannot be replayed on the way has to be held, and is taken off `freed`.
  double replay_seconds(int value, Bytes& freed) {
    double seconds = 0;
    walk_.clear();
    const auto visit = [&](int op) {
      if (!is_replayed_[op] && !std::ranges::count(walk_, op)) walk_.push_back(op);
    };
    visit(graph_.values[value].op);
    for (std::size_t next = 0; next < std::min(walk_.size(), kLongestWalk); ++next) {
      const Op& op = graph_.ops[walk_[next]];
      seconds += op.seconds;
      for (int input : op.inputs) {
        if (forms_[input] != kAbsent && forms_[input] != kLossy) continue;
        if (graph_.replayable(input)) {
          visit(graph_.values[input].op);
        } else if (forms_[input] == kLossy) {
          return kNever;
        } else if (!is_input_[input]) {
          freed -= graph_.values[input].bytes;
        }
      }
    }
    return seconds;
  }

 private:
  double price(int index, Form form) {
    const Value& value = graph_.values[index];
    const Form now = forms_[index];
    if (now == kAbsent || now == form || value.pinned) return kNever;
    const bool is_cut = grid_[index].keep_from == 0;
    Bytes freed = now == kRaw ? value.bytes : value.stashes[now].bytes;
    double seconds = -stash_seconds(value, now);
    if (form == kAbsent) {
      if (is_cut || !graph_.replayable(index)) return kNever;
      seconds += replay_seconds(index, freed);
    } else {
      if (!graph_.can_take(index, form) || (form == kLossy && is_input_[index])) return kNever;
      freed -= value.stashes[form].bytes;
      seconds += stash_seconds(value, form);
    }
    // Of equals, the earlier frees its memory for longer.
    const double lateness = 1 + 0.25 * value.op / graph_.op_count();
    return freed > 0 ? lateness * seconds / static_cast<double>(freed) : kNever;
  }

  double stash_seconds(const Value& value, Form form) const {
    if (form == kRaw) return 0;
    const double copying = static_cast<double>(value.bytes) * graph_.link.seconds_per_byte;
    const bool stalls = form == kSwapped && link_seconds_ + copying > graph_.forward_seconds;
    return value.stashes[form].store_seconds + value.stashes[form].load_seconds + stalls * copying;
  }

  // Follows price(), which left the ops to replay in `walk_`.
  void commit(int value, Form form) {
    forms_[value] = form;
    if (form == kSwapped) {
      link_seconds_ +=
          static_cast<double>(graph_.values[value].bytes) * graph_.link.seconds_per_byte;
    }
    if (form != kAbsent) return;
    for (int op : walk_) {
      is_replayed_[op] = true;
      for (int input : graph_.ops[op].inputs) is_input_[input] = true;
    }
  }

  const Graph& graph_;
  Plan grid_;
  std::vector<Form> forms_;
  std::vector<bool> is_replayed_, is_input_;
  std::vector<int> walk_;
  double link_seconds_ = 0;
};

void offer_shortest_run(Pool& pool, const Plan& start, const std::vector<Change>& changes) {
  const auto fits = [&](std::size_t count) {
    Plan plan = start;
    for (std::size_t i = 0; i < count; ++i) plan[changes[i].value] = changes[i].choice;
    return pool.fits(pool.offer(plan));
  };
  // Too many sacrifices make long replays that raise the peak again, so scan before bisecting.
  constexpr std::size_t kScans = 8;
  std::size_t too_few = 0;
  for (std::size_t scan = 1; scan <= kScans; ++scan) {
    std::size_t enough = changes.size() * scan / kScans;
    if (!fits(enough)) {
      too_few = enough;
      continue;
    }
    while (enough - too_few > 1) {
      const std::size_t middle = std::midpoint(too_few, enough);
      (fits(middle) ? enough : too_few) = middle;
    }
    return;
  }
}

// The ways to make less again of what the simulator's latest plan makes again, dearest first.
std::vector<Change> reliefs(const Graph& graph, const Simulator& simulator, const Plan& plan) {
  const std::vector<double> price = prices(graph);
  std::vector<std::pair<double, Change>> ranked;
  for (int index = 0; index < graph.value_count(); ++index) {
    const Value& value = graph.values[index];
    if (!simulator.made_again(index) || plan[index].keep_from == 0) continue;
    const auto cost = [&](Form form) {
      return value.stashes[form].store_seconds + value.stashes[form].load_seconds;
    };
    const Form now = plan[index].form;
    const double bytes = static_cast<double>(value.bytes + 1);
    const double seconds = now == kRaw ? price[index] * bytes : cost(now);
    const double lateness = 1 + 0.25 * value.op / graph.op_count();
    ranked.push_back({lateness * seconds / bytes, {index, {0, kRaw}}});
    for (Form form : {kPacked, kSwapped, kLossy}) {
      if (!graph.can_take(index, form) || cost(form) >= seconds) continue;
      const double saving =
          (seconds - cost(form)) / static_cast<double>(value.stashes[form].bytes + 1);
      ranked.push_back({lateness * saving, {index, {plan[index].keep_from, form}}});
    }
  }
  std::ranges::stable_sort(ranked, std::greater<>(), &std::pair<double, Change>::first);
  std::vector<Change> changes;
  for (const auto& [saving, change] : ranked) changes.push_back(change);
  return changes;
}

}  // namespace

std::vector<double> prices(const Graph& graph) {
  Sacrifices sacrifices(graph, keep_everything(graph));
  std::vector<double> result;
  for (int value = 0; value < graph.value_count(); ++value) {
    Bytes ignored = 0;
    const double seconds = sacrifices.replay_seconds(value, ignored);
    result.push_back(seconds / static_cast<double>(graph.values[value].bytes + 1));
  }
  return result;
}

void offer_greedy(const Graph& graph, Pool& pool) {
  for (int count : segment_counts(graph)) {
    Sacrifices sacrifices(graph, even_segments(graph, count));
    offer_shortest_run(pool, sacrifices.start(), sacrifices.cheapest_first());
  }
}

void refill(const Graph& graph, Pool& pool, Pool::Member member, std::int64_t work) {
  Simulator& simulator = pool.simulator();
  const std::int64_t limit = simulator.work() + work;
  simulator.run(member.plan);
  const std::vector<Change> changes = reliefs(graph, simulator, member.plan);
  // Runs that succeed grow longer, so a large graph needs few simulations.
  for (std::size_t next = 0, run = 1; next < changes.size() && simulator.work() < limit;) {
    const std::size_t end = std::min(next + run, changes.size());
    Plan plan = member.plan;
    for (std::size_t i = next; i < end; ++i) {
      if (plan[changes[i].value].keep_from > 0) plan[changes[i].value] = changes[i].choice;
    }
    const Cost cost = pool.offer(plan);
    const bool is_gain = pool.is_better(cost, member.cost);
    if (is_gain) member = {std::move(plan), cost};
    if (is_gain || run == 1) next = end;
    run = is_gain ? 2 * run : (run + 1) / 2;
  }
}

}  // namespace scrimp::planner
