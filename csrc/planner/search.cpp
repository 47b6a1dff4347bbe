#include "planner/search.h"

#include <algorithm>
#include <stdexcept>

#include "planner/genetic.h"
#include "planner/greedy.h"
#include "planner/grid.h"

namespace scrimp::planner {
namespace {

constexpr int kChildren = 12000;

// Work for about this many simulations of a plan that replays little.
std::int64_t work_for(const Graph& graph, int simulations) {
  const std::int64_t size = graph.op_count() + graph.value_count() + graph.stage_count();
  return std::max<std::int64_t>(size, 500) * simulations;
}

// Takes the same path whatever the budget and the times, and only stops sooner for a larger budget.
Plan lowest_plan(const Graph& graph, Bytes budget) {
  Pool pool(graph, -1);
  offer_grids(graph, pool);
  pool.offer(Plan(graph.values.size(), {graph.stage_count() + 1}));
  evolve(graph, pool, 0, kChildren, work_for(graph, 1500), budget);
  return pool.best().plan;
}

void improve(const Graph& graph, Pool& pool, Effort effort, std::uint64_t seed) {
  offer_grids(graph, pool);
  if (effort >= Effort::kGreedy) offer_greedy(graph, pool);
  if (!pool.fits(pool.best().cost)) pool.offer(lowest_plan(graph, pool.budget()));
  if (!pool.fits(pool.best().cost) || effort == Effort::kGrid) return;
  if (effort == Effort::kGreedy) return refill(graph, pool, pool.best(), work_for(graph, 300));

  const std::vector<Pool::Member> seeds = pool.members();
  for (std::size_t rank : {0, 4, 12}) {
    if (rank < seeds.size() && pool.fits(seeds[rank].cost)) {
      refill(graph, pool, seeds[rank], work_for(graph, 800));
    }
  }
  evolve(graph, pool, seed, kChildren, work_for(graph, 6000));
  refill(graph, pool, pool.best(), work_for(graph, 800));
}

}  // namespace

Bytes unplanned_peak(const Graph& graph) {
  return Simulator(graph).run(keep_everything(graph)).peak;
}

Result search(const Graph& graph, Bytes budget, Effort effort, std::uint64_t seed) {
  Pool pool(graph, std::min(budget, Cost().peak - 1));
  const Cost plain = pool.offer(keep_everything(graph));
  const bool is_settled = graph.ops.empty() || (pool.fits(plain) && plain.replays == 0);
  if (!is_settled) improve(graph, pool, effort, seed);
  const Cost cost = pool.simulator().run(pool.best().plan);
  if (cost.peak == Cost().peak) {
    throw std::invalid_argument("a stage needs a value that is absent and cannot be replayed");
  }
  return {cost, pool.simulator().schedule()};
}

}  // namespace scrimp::planner
