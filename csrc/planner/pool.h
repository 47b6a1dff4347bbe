// The best plans found so far.
#pragma once

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "planner/simulation.h"

namespace scrimp::planner {

class Pool {
 public:
  struct Member {
    Plan plan;
    Cost cost;
  };

  Pool(const Graph& graph, Bytes budget) : simulator_(graph), budget_(budget) {}

  // Simulates the plan, and keeps a copy if it is among the best.
  Cost offer(const Plan& plan) {
    const Cost cost = simulator_.run(plan);
    const auto place = std::ranges::find_if(
        members_, [&](const Member& member) { return !is_better(member.cost, cost); });
    const bool is_twin = place != members_.end() && !is_better(cost, place->cost);
    if (is_twin) {
      // Drifting among equal plans lets a search cross a plateau.
      place->plan = plan;
    } else if (place - members_.begin() < kCapacity) {
      members_.insert(place, {plan, cost});
      if (std::ssize(members_) > kCapacity) members_.pop_back();
    }
    return cost;
  }

  bool fits(const Cost& cost) const { return cost.peak <= budget_; }

  // Plans that do not fit are ranked without times, so that the lowest peak is repeatable.
  bool is_better(const Cost& a, const Cost& b) const {
    if (fits(a) && fits(b)) return std::tie(a.seconds, a.peak) < std::tie(b.seconds, b.peak);
    return std::tie(a.peak, a.crowded_slots, a.replays) <
           std::tie(b.peak, b.crowded_slots, b.replays);
  }

  Bytes budget() const { return budget_; }
  const std::vector<Member>& members() const { return members_; }  // The best comes first.
  const Member& best() const { return members_.front(); }
  Simulator& simulator() { return simulator_; }

 private:
  static constexpr int kCapacity = 20;

  Simulator simulator_;
  Bytes budget_;
  std::vector<Member> members_;
};

}  // namespace scrimp::planner
