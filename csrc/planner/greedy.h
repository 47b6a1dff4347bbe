// Plans that give up first whatever frees the most bytes for the least time.
#pragma once

#include <vector>

#include "planner/pool.h"

namespace scrimp::planner {

// For each value, the seconds for each byte of making it again from what autograd keeps.
std::vector<double> prices(const Graph& graph);

// Within each even grid, offers the shortest run of cheapest sacrifices that fits.
void offer_greedy(const Graph& graph, Pool& pool);

// Spends the room that a fitting plan leaves on its dearest sacrifices, within some work.
void refill(const Graph& graph, Pool& pool, Pool::Member member, std::int64_t work);

}  // namespace scrimp::planner
