// scrimp._planner: the memory planner. It sees only numbers, so it needs nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "planner/search.h"

namespace scrimp::planner {
namespace {

namespace py = pybind11;

using OpRow = std::tuple<double, Bytes, bool, std::vector<int>>;
using StashRows = std::map<int, std::tuple<Bytes, double, double>>;
using ValueRow = std::tuple<Bytes, int, int, int, bool, int, StashRows>;
using StageRow = std::tuple<Bytes, Bytes, std::vector<int>>;

Form to_form(int number, Form least) {
  if (number < least || number >= kFormCount) {
    throw std::invalid_argument("there is no form " + std::to_string(number) + " here");
  }
  return static_cast<Form>(number);
}

Graph make_graph(const std::vector<OpRow>& op_rows, const std::vector<ValueRow>& value_rows,
                 const std::vector<StageRow>& stage_rows, Bytes window, double seconds_per_byte,
                 bool resumed) {
  std::vector<Op> ops;
  for (const auto& [seconds, scratch, replayable, inputs] : op_rows) {
    ops.push_back({seconds, scratch, replayable, inputs});
  }
  std::vector<Value> values;
  for (const auto& [bytes, op, overwrites, released, pinned, present, stashes] : value_rows) {
    values.push_back({bytes, op, overwrites, released, pinned, to_form(present, kAbsent), {}});
    for (const auto& [form, row] : stashes) {
      const auto [stashed_bytes, store_seconds, load_seconds] = row;
      values.back().stashes[to_form(form, kPacked)] = {stashed_bytes, store_seconds, load_seconds};
    }
  }
  std::vector<Stage> stages;
  for (const auto& [base, extra, uses] : stage_rows) stages.push_back({base, extra, uses});
  return {
      std::move(ops), std::move(values), std::move(stages), {window, seconds_per_byte}, resumed};
}

std::vector<std::tuple<int, int, Bytes>> instruction_rows(const Result& result) {
  std::vector<std::tuple<int, int, Bytes>> rows;
  for (const auto& [action, target, live] : result.schedule.instructions) {
    rows.emplace_back(static_cast<int>(action), target, live);
  }
  return rows;
}

void define_constants(py::module_& module) {
  for (const auto& [name, form] : {std::pair{"ABSENT", kAbsent},
                                   {"RAW", kRaw},
                                   {"PACKED", kPacked},
                                   {"SWAPPED", kSwapped},
                                   {"LOSSY", kLossy}}) {
    module.attr(name) = static_cast<int>(form);
  }
  for (const auto& [name, action] : {std::pair{"FORWARD", Action::kForward},
                                     {"REPLAY", Action::kReplay},
                                     {"REPLAY_IN_PLACE", Action::kReplayInPlace},
                                     {"LOAD", Action::kLoad},
                                     {"STAGE", Action::kStage},
                                     {"FREE", Action::kFree},
                                     {"DISCARD", Action::kDiscard}}) {
    module.attr(name) = static_cast<int>(action);
  }
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  using namespace pybind11::literals;
  define_constants(module);
  py::enum_<Effort>(module, "Effort")
      .value("GRID", Effort::kGrid)
      .value("GREEDY", Effort::kGreedy)
      .value("GENETIC", Effort::kGenetic);
  py::class_<Result>(module, "Result")
      .def_property_readonly("peak", [](const Result& result) { return result.cost.peak; })
      .def_property_readonly("seconds", [](const Result& result) { return result.cost.seconds; })
      .def("instructions", &instruction_rows)
      .def("forms", [](const Result& result) {
        return std::vector<int>(result.schedule.forms.begin(), result.schedule.forms.end());
      });
  py::class_<Graph>(module, "Graph")
      .def(py::init(&make_graph), "ops"_a, "values"_a, "stages"_a, "window"_a = 0,
           "seconds_per_byte"_a = 0.0, "resumed"_a = false)
      .def("unplanned_peak", &unplanned_peak)
      .def("search", &search, "budget"_a, "effort"_a, "seed"_a = 0,
           py::call_guard<py::gil_scoped_release>());
}

}  // namespace scrimp::planner
