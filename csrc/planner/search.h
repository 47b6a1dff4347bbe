// The fastest plan that fits a budget.
#pragma once

#include <cstdint>

#include "planner/simulation.h"

namespace scrimp::planner {

// Each includes those before it.
enum class Effort { kGrid, kGreedy, kGenetic };

struct Result {
  Cost cost;
  Schedule schedule;
};

// The peak when nothing is dropped.
Bytes unplanned_peak(const Graph& graph);

// If nothing fits, gives the plan with the lowest peak, and a search for that peak will succeed.
// The result depends only on the arguments. Throws std::invalid_argument if no plan can run at all.
Result search(const Graph& graph, Bytes budget, Effort effort, std::uint64_t seed);

}  // namespace scrimp::planner
