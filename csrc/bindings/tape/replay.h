// Runs an op of a tape again.
#pragma once

#include "bindings/tape/tape.h"
#include "planner/graph.h"

namespace scrimp::tape {

// Puts torch's generator and grad mode as they were for the op, and back at the end of its scope.
class AsRecorded {
 public:
  explicit AsRecorded(const Op& op) : was_grad_enabled_(is_grad_enabled()) {
    if (op.random) {
      const py::tuple pair = op.random;
      generator_ = pair[0];
      state_ = generator_.attr("get_state")();
      generator_.attr("set_state")(pair[1].attr("get_state")());
    }
    // oneDNN's recurrent layers make their workspace only while gradients are enabled.
    call(torch->set_grad_enabled, py::bool_(op.is_grad_enabled));
  }
  AsRecorded(const AsRecorded&) = delete;

  ~AsRecorded() {
    call(torch->set_grad_enabled, py::bool_(was_grad_enabled_));
    if (generator_) generator_.attr("set_state")(state_);
  }

 private:
  bool was_grad_enabled_;
  py::object generator_, state_;
};

using Operands = std::map<int, py::object>;  // Storages, by their values.

inline py::object build(const Argument& argument, const Operands& operands, py::handle op) {
  switch (argument.kind) {
    case Argument::kDeferred: return argument.object.attr("for_replay")(op);
    case Argument::kValue: return argument.geometry.over(operands.at(argument.value));
    case Argument::kExternal: return argument.external->tensor(argument.geometry, op);
    case Argument::kList: {
      py::list items;
      for (const Argument& item : argument.items) items.append(build(item, operands, op));
      return items;
    }
    default: return argument.object;
  }
}

inline bool reads_freed_memory(const std::vector<Argument>& arguments) {
  return std::ranges::any_of(arguments, [](const Argument& each) {
    return (each.external && each.external->is_freed()) || reads_freed_memory(each.items);
  });
}

inline void require_unchanged(Tape& tape, const Op& op, const Operands& operands) {
  for (const auto& [index, storage] : operands) {
    if (!tape.checksums.contains(index)) continue;
    const auto error = [name = op.traits->name] { return callbacks->changed_input(name); };
    tape.checksums[py::int_(index)].attr("require_same")(storage, py::cpp_function(error));
  }
  for (const auto& [index, position] : op.outputs) {
    if (!tape.checksums.contains(index)) continue;
    // The copy that is about to be made is out of the program's reach.
    const bool is_absent = number(tape.store_object.attr("form")(index)) == planner::kAbsent;
    if (is_absent) tape.checksums.attr("pop")(index);
  }
}

// The op's values, by index. Only with `in_place` may it change one of the `inputs`.
inline py::dict replay(Tape& tape, const Op& op, const py::dict& inputs, bool in_place) {
  if (!op.key.is_replayable) throw std::logic_error("memory.fit cannot replay that op");
  const py::handle name = op.traits->name;
  Operands operands;
  for (const int index : op.inputs) operands[index] = inputs[py::int_(index)];
  require_unchanged(tape, op, operands);
  py::dict made;
  for (const auto& [index, position] : op.outputs) {
    if (position != kWritten) continue;
    py::object& storage = operands.at(tape.store.values[index].overwrites);
    if (!in_place) storage = storage.attr("clone")();
    made[py::int_(index)] = storage;
  }

  const size_t positional = op.arguments.size() - op.names.size();
  py::tuple args(positional);
  py::dict kwargs;
  for (size_t at = 0; at < op.arguments.size(); ++at) {
    py::object built = build(op.arguments[at], operands, name);
    if (at < positional) {
      args[at] = built;
    } else {
      kwargs[op.names[at - positional]] = built;
    }
  }
  py::object result;
  {
    const AsRecorded scope(op);
    const auto run = [&] {
      return owned(PyObject_Call(op.traits->kernel.ptr(), args.ptr(), kwargs.ptr()));
    };
    result = tape.settings_for(*op.traits).current().equal(op.settings)
                 ? run()
                 : torch->settings.attr("run_under")(op.settings, py::cpp_function(run));
  }

  std::vector<py::handle> results;
  flatten(result, results);
  for (const auto& [index, position] : op.outputs) {
    const py::int_ key(index);
    if (position != kWritten) made[key] = storage_of(results.at(position));
    if (storage_bytes(made[key]) < tape.store.values[index].nbytes) {
      throw std::runtime_error("memory.fit ran " + name.cast<std::string>() +
                               " again and got a smaller result, so it cannot replay that op. "
                               "Raise the budget, or remove() the plan");
    }
  }
  return made;
}

}  // namespace scrimp::tape
