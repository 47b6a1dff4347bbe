// Improves a pool by breeding its plans.
#pragma once

#include <cstdint>

#include "planner/pool.h"

namespace scrimp::planner {

// Breeds until it has had `children`, has done `work`, or the best peak is at most `low_enough`.
void evolve(const Graph& graph, Pool& pool, std::uint64_t seed, int children, std::int64_t work,
            Bytes low_enough = -1);

}  // namespace scrimp::planner
