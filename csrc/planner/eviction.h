// The rule for a forward that cannot see ahead: give up whatever costs least for each byte freed.
//
// As in dynamic tensor rematerialization, the price of dropping a value includes the replays that
// it would join. So what stays is spread along the forward, and no replay grows too long to fit.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <set>
#include <utility>
#include <vector>

#include "planner/rates.h"

namespace scrimp::planner {

// A value, as it stands at this moment.
struct Candidate {
  int op = 0;
  Bytes bytes = 0;
  Bytes freed = 0;  // By dropping it. That is nothing while the program holds it too.
  bool is_stored = false, is_replayable = false;
  bool is_read = false;  // By an op that can be replayed.
  Sizes sizes;
};

// An op, as a replay would find it at this moment.
struct Replay {
  double seconds = 0;
  Bytes bytes = 0;  // Of its inputs and outputs.
  std::vector<int> inputs;
  std::vector<int> needs;  // The ops that make those of its inputs that are absent.
};

// The forward so far. It changes with every op, so it is asked and never copied.
struct RunningForward {
  std::function<Candidate(int)> value;
  std::function<Replay(int)> op;
};

class EvictionQueue {
 public:
  explicit EvictionQueue(Rates rates) : rates_(std::move(rates)) {}

  // Makes a value eligible. It is priced when it comes to the front.
  void offer(int value) { offers_.emplace(0.0, value); }

  // Removes the cheapest value, and gives the form that it should take. The caller has to carry
  // that out. `spare` is the part of the limit that new gradients will not take.
  std::optional<std::pair<int, Form>> pop(const RunningForward& forward, Bytes window, Bytes spare,
                                          Bytes stored_bytes);

 private:
  // Ops that are replayed together. Each group is known by one of its ops.
  struct Group {
    double seconds = 0;
    Bytes bytes = 0;
  };
  // What the dropping of one value would join into one group.
  struct Merger {
    std::map<int, std::vector<int>> ops;  // Those not replayed so far, each with its inputs.
    std::set<int> groups;
    Group total;
  };

  Merger merger(const RunningForward& forward, int value, int op);
  void merge(const Merger& merger, int root);
  int group_of(int op);

  using Offer = std::pair<double, int>;
  Rates rates_;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers_;
  std::map<int, int> parents_;
  std::map<int, Group> groups_;
  std::map<int, std::vector<int>> readers_;  // For each value, the replayed ops that read it.
};

}  // namespace scrimp::planner
