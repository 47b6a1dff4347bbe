#include "planner/graph.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace scrimp::planner {
namespace {

void require(bool condition, const char* kind, int index, const char* fault) {
  if (!condition) throw std::invalid_argument(kind + (" " + std::to_string(index) + " ") + fault);
}

}  // namespace

void Graph::validate() const {
  const auto is_value = [&](int index) { return index >= 0 && index < value_count(); };
  for (int i = 0; i < value_count(); ++i) {
    const Value& value = values[i];
    const int earliest = i ? values[i - 1].op : 0;
    require(value.op >= earliest && value.op < op_count(), "value", i, "is out of its ops' order");
    require(value.bytes >= 0, "value", i, "has a negative size");
    require(value.released >= value.op && value.released <= op_count(), "value", i,
            "is released before it is made, or after the forward");
    require(value.present >= kAbsent && value.present < kFormCount, "value", i, "has no such form");
    require(value.present <= kRaw || value.stashes[value.present].bytes >= 0, "value", i,
            "is present in a form that has no size");
    const std::vector<int>& inputs = ops[value.op].inputs;
    require(value.overwrites == -1 || std::ranges::count(inputs, value.overwrites), "value", i,
            "overwrites something that its op does not read");
  }
  for (int i = 0; i < op_count(); ++i) {
    require(ops[i].seconds >= 0 && ops[i].scratch >= 0, "op", i, "has a negative cost");
    for (int input : ops[i].inputs) {
      require(is_value(input) && values[input].op < i, "op", i, "reads a value not yet made");
    }
  }
  for (int i = 0; i < stage_count(); ++i) {
    require(std::ranges::all_of(stages[i].uses, is_value), "stage", i, "uses an unknown value");
  }
}

Graph::Graph(std::vector<Op> all_ops, std::vector<Value> all_values, std::vector<Stage> all_stages,
             Link swap_link, bool is_resumed)
    : ops(std::move(all_ops)),
      values(std::move(all_values)),
      stages(std::move(all_stages)),
      link(swap_link),
      resumed(is_resumed) {
  validate();
  first_output.assign(ops.size() + 1, 0);
  readers.resize(values.size());
  for (const Value& value : values) {
    ++first_output[value.op + 1];
    last_need.push_back(value.op);
  }
  for (int op = 0; op < op_count(); ++op) {
    first_output[op + 1] += first_output[op];
    forward_seconds += ops[op].seconds;
    if (!ops[op].replayable) continue;
    for (int input : ops[op].inputs) {
      readers[input].push_back(op);
      last_need[input] = op;
    }
  }

  first_use.assign(values.size(), stage_count());
  position.resize(stages.size());
  for (int stage = stage_count() - 1, highest = -1; stage >= 0; --stage) {
    for (int value : stages[stage].uses) highest = std::max(highest, values[value].op);
    position[stage] = highest;
    for (int value : stages[stage].uses) {
      first_use[value] = stage;
      last_need[value] = std::max(last_need[value], highest);
    }
  }
  first_stage_below.resize(ops.size() + 1);
  for (int op = op_count(), stage = 0; op >= 0; --op) {
    while (stage < stage_count() && position[stage] >= op) ++stage;
    first_stage_below[op] = stage;
  }
}

}  // namespace scrimp::planner
