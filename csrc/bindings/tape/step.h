// The forward of a step that follows a schedule. The base of `Step`, in scrimp/memory/_fit/step.py.
#pragma once

#include "bindings/tape/handle.h"
#include "bindings/tape/tape.h"

namespace scrimp::tape {

// What a forward needs of a `Schedule` and its `Trace`. Any number of steps share it.
struct Script {
  struct TracedOp {
    Key key;
    int64_t elements, live_bytes, new_bytes;
  };

  explicit Script(py::handle schedule) : budget(number(schedule.attr("budget"))) {
    const py::object planner = schedule.attr("planner"), trace = planner.attr("trace");
    const py::sequence live = schedule.attr("forward_live"), added = schedule.attr("op_bytes");
    for (const py::handle op : trace.attr("ops")) {
      const size_t at = ops.size();
      ops.push_back({Key::from(op.attr("key")), number(op.attr("elements")),
                     live[at].cast<int64_t>(), added[at].cast<int64_t>()});
    }
    for (const py::handle value : trace.attr("values")) {
      values.emplace_back(number(value.attr("op")), number(value.attr("nbytes")));
    }
    needed.resize(values.size());
    overwritten.resize(values.size());
    for (const py::handle index : schedule.attr("needed")) needed.at(number(index)) = true;
    for (const py::handle index : planner.attr("overwritten")) {
      if (number(index) >= 0) overwritten.at(number(index)) = true;
    }
    for (const py::handle save : trace.attr("saves")) {
      const auto [ops_before, value, count] = save.cast<std::tuple<int, int, int64_t>>();
      saves.emplace_back(ops_before, value);
    }
    conversions = schedule.attr("conversions").cast<std::vector<std::pair<int, int>>>();
  }

  int64_t budget;
  std::vector<TracedOp> ops;
  std::vector<std::pair<int, int64_t>> values;  // Each one's op and bytes.
  std::vector<bool> needed, overwritten;
  std::vector<std::pair<int, int>> saves;        // The ops before each, and its value or -1.
  std::vector<std::pair<int, int>> conversions;  // The op that releases a value, and that value.
};

// Takes each op and saved tensor of a forward, and owns the list of what autograd has saved.
//
// While it has a script, it holds and stores what that says. A script fits a step with the same ops
// whose tensors are no larger, but for a few bytes in all. Once it does not, Python's `diverge`
// gives the step a `ProfilingForward`, which gets the rest. `self` is always the Python object.
class Step {
 public:
  struct Save {
    int ops_before, value;
    int64_t elements, sequence, nbytes;
  };

  explicit Step(py::object tape)
      : tape_object_(std::move(tape)), tape_(tape_object_.cast<Tape&>()) {}
  Step(const Step&) = delete;
  ~Step() { tape_.expect_needed(nullptr); }

  std::vector<Save> saves;
  py::list handles;  // A weak reference for each save, or None.

  // `make_room(bytes, budget)`, unless it is None, comes before each op.
  void follow(std::shared_ptr<const Script> script, py::object make_room) {
    script_ = std::move(script);
    make_room_ = std::move(make_room);
    spare_bytes_ = script_->budget >> 7;
    tape_.expect_needed(&script_->needed);
  }

  void profile(py::object forward) {
    tape_.expect_needed(nullptr);
    script_ = nullptr;
    profiler_ = std::move(forward);
  }

  py::object run(py::handle self, py::handle traits, const py::tuple& args,
                 const py::dict& kwargs) {
    tape_.check_aliases();
    if (script_) {
      convert_what_is_due(self);
    } else {
      profiler_.attr("before_op")();
    }
    const OpPointer op = tape_.begin(traits, args, kwargs);
    if (script_ && !expects_op(*op)) diverge(self);
    if (!script_) return profiler_.attr("run")(op, traits, args, kwargs);

    if (!make_room_.is_none()) {
      call(make_room_, py::int_(script_->ops[op->index].new_bytes), py::int_(script_->budget));
    }
    py::object result = owned(PyObject_Call(op->traits->kernel.ptr(), args.ptr(), kwargs.ptr()));
    tape_.end(*op, args, result);
    // A tensor that was saved inside the op may have ended the script.
    if (!script_) return result;
    for (const auto& [index, position] : op->outputs) {
      if (index < std::ssize(script_->needed) && script_->needed[index]) tape_.store.hold(index);
    }
    if (!expects_memory(*op)) diverge(self);
    return result;
  }

  py::object pack(py::handle self, py::handle tensor, py::handle judge) {
    if (is_true(call(torch->is_transform_wrapper, tensor))) return call(callbacks->Kept, tensor);
    tape_.check_aliases();
    const BufferPointer buffer = tape_.store.buffer_of(tensor);
    if (buffer) {
      tape_.check_bypass(buffer, tensor, buffer->storage());
      buffer->is_saved = true;
    }
    const int position = static_cast<int>(saves.size()), value = buffer ? buffer->value : -1;
    const std::pair key{tape_.store.op_count, value};
    if (script_ && (position >= std::ssize(script_->saves) || script_->saves[position] != key)) {
      diverge(self);
    }
    if (buffer && !script_) {
      profiler_.attr("save")(value, tensor, judge);
    } else if (buffer && value < std::ssize(script_->values) && script_->overwritten[value]) {
      tape_.store.hold(value);  // The schedule counts on a write that may not come.
    }

    const int64_t elements = number(send(tensor, torch->name.numel));
    const int64_t nbytes = elements * number(get(tensor, torch->name.itemsize));
    const int64_t sequence = next_sequence_number() - 1;
    py::object kept, reference = py::none();
    if (buffer) {
      const Unseen scope;
      kept = py::cast(Handle(tensor, Geometry(tensor), buffer, position, self));
      reference = owned(PyWeakref_NewRef(kept.ptr(), nullptr));
    } else if (py::type::handle_of(tensor).is(torch->tensor)) {
      const Unseen scope;  // The tape need not see a weight's view detached.
      kept = call(callbacks->Kept, tensor);
    } else {
      kept = call(callbacks->Kept, tensor);
    }
    saves.push_back({key.first, value, elements, sequence, nbytes});
    handles.append(reference);
    return kept;
  }

  // Of a tensor that a custom function is returning as it got it, or has returned.
  void see_view(py::handle tensor, bool is_returned) {
    const BufferPointer buffer = tape_.store.buffer_of(tensor);
    if (!buffer || buffer->is_watched) return;
    if (is_returned) {
      buffer->is_returned = true;
    } else {
      tape_.check_bypass(buffer, tensor, buffer->storage());
    }
  }

  // Takes the copy-on-write mark off it, and notes any write that the mark has caught.
  void stop_watching(py::handle tensor) {
    if (const BufferPointer buffer = tape_.store.buffer_of(tensor)) {
      tape_.check_bypass(buffer, tensor, buffer->storage());
    }
  }

  void see_alias(py::handle tensor) { tape_.note_alias(tensor); }

  // As the forward ends.
  void require_whole_script(py::handle self) {
    tape_.check_aliases();
    if (script_ &&
        (tape_.ops.size() != script_->ops.size() || saves.size() != script_->saves.size() ||
         tape_.store.values.size() != script_->values.size())) {
      diverge(self);
    }
  }

 private:
  static void diverge(py::handle self) { self.attr("diverge")(); }

  void convert_what_is_due(py::handle self) {
    const auto& conversions = script_->conversions;
    while (converted_ < conversions.size() &&
           conversions[converted_].first < tape_.store.op_count) {
      self.attr("convert")(conversions[converted_++].second);
    }
  }

  // Much larger operands are caught here, before there are results to make room for.
  bool expects_op(const Op& op) const {
    constexpr int64_t kFewElements = 256;
    if (op.index >= std::ssize(script_->ops)) return false;
    const Script::TracedOp& traced = script_->ops[op.index];
    return op.key == traced.key && op.elements <= traced.elements * 9 / 8 + kFewElements;
  }

  // The program may hold more than it did, or a compressed value may have grown.
  bool expects_memory(const Op& op) {
    const Values& store = tape_.store;
    for (const auto& [index, position] : op.outputs) {
      if (index >= std::ssize(script_->values)) return false;
      const auto [maker, nbytes] = script_->values[index];
      if (maker != op.index) return false;
      spare_bytes_ -= std::max<int64_t>(0, store.values[index].nbytes - nbytes);
    }
    const int64_t live = store.live_bytes - store.copied_state + store.stored_bytes;
    return spare_bytes_ >= 0 && live - script_->ops[op.index].live_bytes <= script_->budget >> 6;
  }

  py::object tape_object_;
  Tape& tape_;
  std::shared_ptr<const Script> script_;
  py::object profiler_ = py::none(), make_room_ = py::none();
  int64_t spare_bytes_ = 0;
  size_t converted_ = 0;
};

}  // namespace scrimp::tape
