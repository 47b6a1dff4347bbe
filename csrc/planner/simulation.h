// What a plan costs: the memory of a whole step, slot by slot, and the time that it adds.
#pragma once

#include <limits>
#include <utility>
#include <vector>

#include "planner/graph.h"

namespace scrimp::planner {

// The forward is moment 0, and stage s is moment s + 1. A value that is made at or after
// `keep_from` stays until its last use. One made earlier is dropped, and made again when needed.
struct Choice {
  int keep_from = 0;
  Form form = kRaw;  // Any other form is stored in the forward, and loaded in place of a replay.
  bool operator==(const Choice&) const = default;
};
using Plan = std::vector<Choice>;

struct Cost {
  Bytes peak = std::numeric_limits<Bytes>::max();  // As it is for a plan that cannot run.
  double seconds = 0;
  int replays = 0;
  int crowded_slots = 0;  // Those near the peak. A search has to thin them out to lower it.
};

enum class Action { kForward, kReplay, kReplayInPlace, kLoad, kStage, kFree, kDiscard };

struct Instruction {
  Action action;
  int target;  // An op, a value or a stage.
  Bytes live;  // The memory in use while it runs.
};

struct Schedule {
  std::vector<Form> forms;  // What the forward leaves of each value.
  std::vector<Instruction> instructions;
};

class Simulator {
 public:
  explicit Simulator(const Graph& graph);

  Cost run(const Plan& plan);
  // These two describe the latest run.
  Schedule schedule();
  bool made_again(int value) const { return states_[value].made_again; }

  // Grows with the time spent, but is the same on every machine.
  std::int64_t work() const { return work_; }

 private:
  struct State {
    Form form;           // What the forward left.
    int since, last;     // The slots of its present life. `since` is -1 while it is absent.
    int last_load;       // Or -1.
    int overwritten_at;  // The slot of the latest replay that could take over its storage.
    bool made_again;
  };
  struct Slot {
    Action action;
    int target;
  };

  void start(const Plan& plan);
  bool gather_replays(int stage);
  void replay(int op, int stage, const Plan& plan);
  void use(int value, int stage, const Plan& plan);
  void begin_life(int value, int slot, bool is_kept);
  void end_life(int value);
  void finish();
  int add_slot(Action action, int target, Bytes bytes);
  void occupy(int first, int last, Bytes bytes);

  const Graph& graph_;
  Cost cost_;
  std::int64_t work_ = 0;
  std::vector<State> states_;
  std::vector<Slot> slots_;
  std::vector<Bytes> live_;  // Differences from slot to slot, until finish() sums them.
  std::vector<Bytes> forward_changes_;
  std::vector<int> gathered_at_, replays_, passing_;
  std::vector<std::pair<int, int>> frees_, duplicates_;  // Slots and values.
};

}  // namespace scrimp::planner
