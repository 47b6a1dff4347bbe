// scrimp._tape: the parts of `memory.fit` that run for every op and every saved tensor.
// python/scrimp/_tape.pyi lists what Python sees.
#include <pybind11/stl.h>

#include "bindings/tape/replay.h"
#include "bindings/tape/step.h"

namespace scrimp::tape {
namespace {

// For the methods of a class that Python derives from, which call back to that object.
template <typename Class, typename Result, typename... Arguments>
auto with_self(Result (Class::*method)(py::handle, Arguments...)) {
  return [method](py::handle self, Arguments... arguments) {
    return (self.cast<Class&>().*method)(self, arguments...);
  };
}

void bind_values(py::module_& module) {
  py::class_<Buffer, BufferPointer>(module, "Buffer")
      .def_readonly("value", &Buffer::value)
      .def_readonly("is_saved", &Buffer::is_saved)
      .def("storage", &Buffer::storage)
      .def("tensor", &Buffer::tensor);

  py::class_<Values>(module, "Values")
      .def(py::init<>())
      .def_readonly("held", &Values::held)
      .def_readonly("non_masks", &Values::non_masks)
      .def_readwrite("live_bytes", &Values::live_bytes)
      .def_readwrite("stored_bytes", &Values::stored_bytes)
      .def_readonly("copied_state", &Values::copied_state)
      .def_property_readonly("values", &Values::records)
      .def_property_readonly("count", &Values::size)
      .def("nbytes", [](const Values& self, int index) { return self.values.at(index).nbytes; })
      .def("home", [](const Values& self, int index) { return self.homes.at(index); })
      .def("releases",
           [](const Values& self) {
             std::vector<int> all = self.released;
             std::ranges::replace(all, Values::kNotYet, self.op_count - 1);
             return all;
           })
      .def("unwatch_all",
           [](Values& self) {
             for (const BufferPointer& buffer : self.buffers()) buffer->unwatch();
           })
      .def("sweep", &Values::sweep)
      .def("find", &Values::find)
      .def("buffer_of", &Values::buffer_of)
      .def("buffers", &Values::buffers, py::arg("first") = 0)
      .def("survivors", &Values::survivors, py::arg("first") = 0)
      .def("revive", &Values::revive)
      .def("forget", &Values::forget)
      .def("note_released", &Values::note_released)
      .def("hold", &Values::hold, py::arg("index"), py::arg("storage") = py::none())
      .def("hold_copy", &Values::hold_copy);
}

void bind_tape(py::module_& module) {
  module.attr("WRITTEN") = kWritten;
  py::class_<Op, OpPointer>(module, "Op")
      .def_readonly("index", &Op::index)
      .def_readonly("sequence", &Op::sequence)
      .def_readwrite("is_replayable", &Op::is_replayable)
      .def_readonly("is_pure", &Op::is_pure)
      .def_readonly("elements", &Op::elements)
      .def_readonly("inputs", &Op::inputs)
      .def_readonly("outputs", &Op::outputs)
      .def_property_readonly("key", [](const Op& self) { return self.key.listed(); });

  py::class_<Tape>(module, "Tape")
      .def(py::init<py::object, py::object, bool>())
      .def_property_readonly("ops", &Tape::listed_ops)
      .def_property_readonly("op_count", [](const Tape& self) { return self.ops.size(); })
      .def("op", [](const Tape& self, int index) { return self.ops.at(index); })
      .def("maker", &Tape::maker)
      .def("is_read", &Tape::is_read)
      .def("end", &Tape::end)
      .def("drop_tensors", &Tape::drop_tensors)
      .def("cut", &Tape::cut)
      .def("guard", &Tape::guard)
      .def("reads_freed_memory",
           [](const Tape&, const Op& op) { return reads_freed_memory(op.arguments); })
      .def("replay", &replay, py::arg("op"), py::arg("inputs"), py::kw_only(),
           py::arg("in_place") = false);
}

void bind_step(py::module_& module) {
  py::class_<Handle>(module, "Handle")
      .def_readonly("buffer", &Handle::buffer)
      .def_readonly("position", &Handle::position)
      .def_readonly("storage", &Handle::storage)
      .def_property_readonly("value", [](const Handle& self) { return self.buffer->value; })
      .def("over",
           [](const Handle& self, py::handle storage) { return self.geometry.over(storage); })
      .def("lend", &Handle::lend)
      .def("take_back_if_used", &Handle::take_back_if_used)
      .def("unpack", with_self(&Handle::unpack));

  py::class_<Script, std::shared_ptr<Script>>(module, "Script").def(py::init<py::handle>());

  py::class_<Step>(module, "Step")
      .def(py::init<py::object>())
      .def_readonly("handles", &Step::handles)
      .def_property_readonly("has_saved", [](const Step& self) { return !self.saves.empty(); })
      .def("saves",
           [](const Step& self) {
             py::list all;
             for (const auto& [ops_before, value, elements, sequence, nbytes] : self.saves) {
               all.append(
                   py::make_tuple(py::make_tuple(ops_before, value, elements), sequence, nbytes));
             }
             return all;
           })
      .def("follow", [](Step& self, std::shared_ptr<Script> script,
                        py::object make_room) { self.follow(script, make_room); })
      .def("profile", &Step::profile)
      .def("run", with_self(&Step::run))
      .def("pack", with_self(&Step::pack))
      .def("see_view", &Step::see_view, py::arg("tensor"), py::kw_only(), py::arg("is_returned"))
      .def("see_alias", &Step::see_alias)
      .def("stop_watching", &Step::stop_watching)
      .def("require_whole_script", with_self(&Step::require_whole_script));
}

}  // namespace

PYBIND11_MODULE(_tape, module) {
  torch = new Torch();
  module.def("set_callbacks",
             [](py::object given) { callbacks = new Callbacks(std::move(given)); });
  module.def("has_storage", &has_storage);
  module.def("is_too_wide", &is_too_wide);
  module.def("checksum", [](uintptr_t address, int64_t nbytes, bool is_sampled) {
    return checksum(reinterpret_cast<const uint8_t*>(address), nbytes, is_sampled);
  });
  bind_values(module);
  bind_tape(module);
  bind_step(module);
}

}  // namespace scrimp::tape
