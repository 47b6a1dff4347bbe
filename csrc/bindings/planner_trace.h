// Reads the records of scrimp/memory/_profile/trace.py into the planner's own, by field name.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <set>
#include <stdexcept>
#include <string>

#include "planner/problem.h"

namespace scrimp::planner {

namespace py = pybind11;

template <typename T>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

inline Form to_form(int number, Form least) {
  if (number < least || number >= kFormCount) {
    throw std::invalid_argument("there is no form " + std::to_string(number) + " here");
  }
  return static_cast<Form>(number);
}

// A dict whose keys are the forms in which a value can be stored.
template <typename T>
std::map<Form, T> by_form(py::handle numbered) {
  std::map<Form, T> result;
  for (const auto& [number, item] : numbered.cast<std::map<int, T>>()) {
    result[to_form(number, kPacked)] = item;
  }
  return result;
}

inline ProfiledOp read_op(py::handle op) {
  const py::object cost = op.attr("cost");
  const Bytes scratch = cost.is_none() ? 0 : field<Bytes>(cost, "scratch");
  return {{field<double>(op, "seconds"), scratch, field<bool>(op, "is_replayable"),
           field<std::vector<int>>(op, "inputs")},
          cost.is_none() || field<bool>(cost, "is_measured"),
          field<int>(op, "region")};
}

inline Node read_node(py::handle traced, Bytes uncertainty) {
  Node node;
  node.op = field<int>(traced, "op");
  node.stage = field<int>(traced, "stage");
  node.uncertainty = uncertainty;
  const py::object cost = traced.attr("cost");
  if (cost.is_none()) return node;
  node.is_measured = field<bool>(cost, "is_measured");
  node.extra = field<Bytes>(cost, "extra");
  node.incoming = field<std::vector<Bytes>>(cost, "incoming");
  node.root_slots = field<std::vector<int>>(traced, "root_slots");
  for (py::handle given : cost.attr("gradients")) {
    auto& gradient = node.gradients.emplace_back();
    if (given.is_none()) continue;
    gradient = {field<Bytes>(given, "nbytes"), field<int>(given, "shares"),
                field<bool>(given, "is_view"), field<bool>(given, "is_contiguous"),
                field<bool>(given, "is_sparse")};
  }
  for (py::handle given : traced.attr("edges")) {
    auto& edge = node.edges.emplace_back();
    if (given.is_none()) continue;
    edge = {field<int>(given, "target"), field<int>(given, "slot"), field<Bytes>(given, "nbytes")};
  }
  return node;
}

// `sizes` has an entry for each value, and `uncertainties` one for each node.
inline Profile read_profile(py::handle trace, py::handle start, const py::list& sizes,
                            const std::vector<Bytes>& uncertainties) {
  Profile profile;
  for (py::handle op : trace.attr("ops")) profile.ops.push_back(read_op(op));
  const auto released = field<std::vector<int>>(trace, "released");
  for (py::handle traced : trace.attr("values")) {
    const std::size_t index = profile.values.size();
    Value value;
    value.bytes = field<Bytes>(traced, "nbytes");
    value.op = field<int>(traced, "op");
    value.overwrites = field<int>(traced, "overwrites");
    value.released = released.at(index);
    profile.values.push_back({value, by_form<Bytes>(sizes[index])});
  }
  for (int index : field<std::set<int>>(start, "pinned")) {
    profile.values.at(index).value.pinned = true;
  }
  for (py::handle node : trace.attr("nodes")) {
    profile.nodes.push_back(read_node(node, uncertainties.at(profile.nodes.size())));
  }
  const auto is_new = field<std::vector<bool>>(start, "new_gradients");
  for (py::handle sink : trace.attr("sinks")) {
    profile.sinks.push_back({field<bool>(sink, "is_contiguous"), is_new.at(profile.sinks.size())});
  }
  profile.uses = field<std::vector<std::vector<int>>>(trace, "uses");
  profile.held_elsewhere = field<Bytes>(start, "held_elsewhere");
  profile.copied_state = field<Bytes>(trace, "copied_state");
  profile.output_bytes = field<Bytes>(trace, "output_bytes");
  return profile;
}

inline std::optional<Remains> read_remains(py::handle given) {
  if (given.is_none()) return std::nullopt;
  Remains remains{{},
                  field<std::vector<bool>>(given, "replayable"),
                  field<std::vector<std::vector<int>>>(given, "uses")};
  for (int form : field<std::vector<int>>(given, "forms")) {
    remains.forms.push_back(to_form(form, kAbsent));
  }
  return remains;
}

}  // namespace scrimp::planner
