#include "planner/grid.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace scrimp::planner {
namespace {

constexpr int kDeepestNesting = 16;

class Cutter {
 public:
  explicit Cutter(const Graph& graph)
      : graph_(graph),
        end_(graph.op_count()),
        saved_(end_),
        working_(end_),
        widths_(graph.values.size()),
        ending_(end_) {
    for (int index = 0; index < graph.value_count(); ++index) {
      const Value& value = graph.values[index];
      if (value.pinned || !graph.replayable(index)) continue;  // No cut changes what these cost.
      (graph.saved(index) ? saved_ : working_)[value.op] += value.bytes;
      widths_[index] = value.bytes;
      if (value.overwrites >= 0) widths_[value.overwrites] *= 4;  // The forward cannot keep it.
      ending_[graph.last_need[index]].push_back(index);
    }
    for (int op = 0; op < end_; ++op) {
      const int stage = graph.first_stage_below[op + 1];
      working_[op] += graph.ops[op].scratch;
      if (stage < graph.stage_count()) working_[op] += graph.stages[stage].base;
    }
    for (int stage = 0; stage < graph.stage_count(); ++stage) {
      const int op = graph.position[stage];
      const Stage& node = graph.stages[stage];
      if (op >= 0) working_[op] = std::max(working_[op], node.base + node.extra);
    }
  }

  // Enough room to cut nothing.
  Bytes ample_room() const { return saved_bytes() + std::ranges::max(working_); }

  Plan even(int count) {
    plan_.assign(graph_.values.size(), {graph_.stage_count() + 1});
    const Bytes share = saved_bytes() / count;
    Bytes passed = 0;
    for (int start = 0, op = 0, segment = 1; start < end_; ++segment) {
      for (; op < end_ && (op <= start || passed < share * segment); ++op) passed += saved_[op];
      const int stop = segment >= count || op == end_ ? end_ : narrowest_cut(start, op);
      keep(start, stop, std::max(1, moment(stop)), false);
      keep(start, stop, 0, true);
      start = stop;
    }
    return plan_;
  }

  // Griewank's binomial checkpoints, for ops of unlike sizes. None if the room is too small.
  std::optional<Plan> nested(Bytes room, int depth) {
    plan_.assign(graph_.values.size(), {graph_.stage_count() + 1});
    if (reach(0, room, depth) < end_) return std::nullopt;
    return plan_;
  }

 private:
  Bytes saved_bytes() const { return std::reduce(saved_.begin(), saved_.end()); }

  // When the backward enters a range that ends at `stop`.
  int moment(int stop) const { return stop == end_ ? 0 : graph_.first_stage_below[stop] + 1; }

  // Keeps the values made in [start, stop), or only those that cross `stop`, from a moment on.
  void keep(int start, int stop, int from, bool only_crossing) {
    for (int value = graph_.first_output[start]; value < graph_.first_output[stop]; ++value) {
      if (only_crossing && graph_.last_need[value] < stop) continue;
      // What no stage uses is worth keeping from the forward only at a cut.
      const int earliest = only_crossing || graph_.saved(value) ? from : std::max(from, 1);
      plan_[value].keep_from = std::min(plan_[value].keep_from, earliest);
    }
  }

  // The best end for a segment that may reach `limit`, from the later half of it.
  int narrowest_cut(int start, int limit) const {
    int best = limit;
    Bytes width = 0, least = std::numeric_limits<Bytes>::max();
    for (int op = start; op < limit; ++op) {
      for (int value = graph_.first_output[op]; value < graph_.first_output[op + 1]; ++value) {
        width += widths_[value];
      }
      for (int value : ending_[op]) width -= graph_.values[value].op >= start ? widths_[value] : 0;
      if (2 * (op + 1) < start + limit || width > least) continue;
      best = op + 1;
      least = width;
    }
    return best;
  }

  // How far from `start` a backward can begin, in this room and with `depth` further replays.
  int reach(int start, Bytes room, int depth) {
    int stop = start;
    if (depth == 0) {
      while (stop < end_ && (room -= saved_[stop]) >= working_[stop]) ++stop;
      if (stop > start && stop < end_) stop = narrowest_cut(start, stop);
      keep(start, stop, moment(stop), false);
      return stop;
    }
    std::vector<int> cuts{start};
    while (stop < end_) {
      const int next = reach(stop, room, depth - 1);
      if (next == stop) break;
      room -= crossing(stop, next);
      cuts.push_back(stop = next);
    }
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i)
      keep(cuts[i - 1], cuts[i], moment(stop), true);
    return stop;
  }

  Bytes crossing(int start, int stop) const {
    Bytes bytes = 0;
    for (int value = graph_.first_output[start]; value < graph_.first_output[stop]; ++value) {
      if (graph_.last_need[value] >= stop && widths_[value]) bytes += graph_.values[value].bytes;
    }
    return bytes;
  }

  const Graph& graph_;
  int end_;
  std::vector<Bytes> saved_;    // For each op, what stages use of its outputs.
  std::vector<Bytes> working_;  // For each op, what else is live as the backward passes it.
  std::vector<Bytes> widths_;
  std::vector<std::vector<int>> ending_;
  Plan plan_;
};

// Offers the plan as it is, and with what it keeps in its smallest exact form. True if one fits.
bool offer_with_stashes(const Graph& graph, Pool& pool, Plan plan) {
  const bool fits = pool.fits(pool.offer(plan));
  bool is_changed = false;
  for (int value = 0; value < graph.value_count(); ++value) {
    if (plan[value].keep_from > 0 && graph.replayable(value)) continue;
    for (Form form : {kLossy, kSwapped, kPacked}) {
      if (!graph.can_take(value, form) || (form == kLossy && !graph.readers[value].empty()))
        continue;
      plan[value] = {1, form};
      is_changed = true;
    }
  }
  return (is_changed && pool.fits(pool.offer(plan))) || fits;
}

}  // namespace

Plan keep_everything(const Graph& graph) {
  Plan plan(graph.values.size());
  for (int value = 0; value < graph.value_count(); ++value) {
    plan[value].keep_from = !graph.saved(value);
  }
  return plan;
}

Plan even_segments(const Graph& graph, int count) { return Cutter(graph).even(count); }

std::vector<int> segment_counts(const Graph& graph) {
  const int root = static_cast<int>(std::ceil(std::sqrt(graph.op_count())));
  std::vector<int> counts{root};
  for (int count = 1; count <= 2 * root; count *= 2) {
    if (count != root) counts.push_back(count);
  }
  return counts;
}

void offer_grids(const Graph& graph, Pool& pool) {
  Cutter cutter(graph);
  offer_with_stashes(graph, pool, keep_everything(graph));
  for (int count : segment_counts(graph)) offer_with_stashes(graph, pool, cutter.even(count));

  const Bytes ample = cutter.ample_room(), precision = ample / 4096 + 1;
  for (int depth = 1; depth <= kDeepestNesting; ++depth) {
    Bytes too_small = -1, room = ample;
    while (room - too_small > precision) {
      const Bytes middle = std::midpoint(too_small + 1, room);
      (cutter.nested(middle, depth) ? room : too_small) = middle;
    }
    // The cutter's count of memory is rough, so the simulation has the last word.
    const auto fits = [&](Bytes tried) {
      const std::optional<Plan> plan = cutter.nested(tried, depth);
      return plan && offer_with_stashes(graph, pool, *plan);
    };
    if (!fits(room)) continue;
    for (Bytes too_large = ample + 1; too_large - room > precision;) {
      const Bytes middle = std::midpoint(room, too_large);
      (fits(middle) ? room : too_large) = middle;
    }
    return;
  }
}

}  // namespace scrimp::planner
