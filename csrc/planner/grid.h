// Plans that cut the forward into segments, and keep only what crosses the cuts.
#pragma once

#include <vector>

#include "planner/pool.h"

namespace scrimp::planner {

// Keeps exactly what the stages use, as autograd does.
Plan keep_everything(const Graph& graph);

// Cuts at narrow places into at most `count` segments that save about equal bytes. Chen et al.'s
// plan is the one with the square root of the op count.
Plan even_segments(const Graph& graph, int count);

// The counts worth trying: powers of two, and the square root of the op count.
std::vector<int> segment_counts(const Graph& graph);

// Offers even segments, and nested ones that are as long as the pool's budget allows. Each level
// of nesting costs another forward, and enough levels reach logarithmic memory.
void offer_grids(const Graph& graph, Pool& pool);

}  // namespace scrimp::planner
