// Records a forward's ops. The base of `Tape`, in scrimp/memory/_fit/tape.py.
#pragma once

#include "bindings/tape/op.h"

namespace scrimp::tape {

// Appends the items of nested lists and tuples.
inline void flatten(py::handle result, std::vector<py::handle>& items) {
  if (!PyTuple_Check(result.ptr()) && !PyList_Check(result.ptr())) return items.push_back(result);
  for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(result.ptr()); ++at) {
    flatten(PySequence_Fast_GET_ITEM(result.ptr(), at), items);
  }
}

// Reads the first so many of torch's global settings. They seldom change, so ops share one tuple.
class Settings {
 public:
  explicit Settings(const char* count)
      : readers_(torch->settings.attr("READERS")[torch->settings.attr(count)]),
        latest_(readers_.size()) {}

  const py::tuple& current() {
    const size_t count = readers_.size();
    for (size_t at = 0; at < count; ++at) {
      const py::handle former = PyTuple_GET_ITEM(latest_.ptr(), at);
      if (!former || !call(PyTuple_GET_ITEM(readers_.ptr(), at)).equal(former)) {
        return latest_ = torch->settings.attr("current")(count);
      }
    }
    return latest_;
  }

 private:
  py::tuple readers_, latest_;
};

// Owns the ops of one forward, and tells its store of the values that they make.
//
// Each op is recorded by `begin`, then run by the caller, then completed by `end`. The records
// refer to each other by index, so a tape that is dropped is freed at once.
class Tape {
 public:
  Tape(py::object store, py::object device, bool is_on_gpu)
      : store_object(std::move(store)),
        store(store_object.cast<Values&>()),
        device_(std::move(device)),
        is_on_gpu_(is_on_gpu),
        externals_(this->store, is_on_gpu),
        any_op_(is_on_gpu ? "ON_GPU" : "ON_CPU") {}
  Tape(const Tape&) = delete;

  py::object store_object;
  Values& store;
  std::vector<OpPointer> ops;
  // Python's checksums of the values that the program could still change, by index.
  py::dict checksums;

  const OpPointer& maker(int value) const { return ops.at(store.values.at(value).op); }
  Settings& settings_for(const Traits& traits) {
    return traits.is_pointwise ? pointwise_ : any_op_;
  }

  // Whether some replayable op reads the value.
  bool is_read(int value) const { return has(read_, value); }

  // Says which values the backward will need, or with null that any might be needed.
  void expect_needed(const std::vector<bool>* values) { needed_ = values; }

  // Records an op that is about to run.
  OpPointer begin(py::handle given_traits, const py::tuple& args, const py::dict& kwargs) {
    const Traits& traits = traits_.try_emplace(given_traits.ptr(), given_traits).first->second;
    const auto pointer = std::make_shared<Op>();
    Op& op = *pointer;
    op.traits = &traits;
    op.key.traits = given_traits.ptr();
    op.is_replayable = traits.is_replayable && !is_true(call(torch->is_inference_mode_enabled)) &&
                       (!is_on_gpu_ || py::bool_(given_traits.attr("is_repeatable_on_gpu")(args)));
    op.is_grad_enabled = is_grad_enabled();
    op.sequence = next_sequence_number();
    store.sweep();
    external_operands_.clear();
    watched_inputs_.clear();

    statistics_ =
        traits.has_statistics ? given_traits.attr("updated_statistics")(args) : py::dict();
    for (const auto& [position, tensor] : statistics_) before_write(tensor);
    written_ = traits.writes ? given_traits.attr("written_tensors")(args, kwargs) : py::list();
    for (const py::handle tensor : written_) op.is_replayable &= before_write(tensor);

    op.arguments.reserve(args.size() + kwargs.size());
    for (size_t at = 0; at < args.size(); ++at) {
      const py::handle argument = PyTuple_GET_ITEM(args.ptr(), at);
      const bool is_statistic = traits.has_statistics && statistics_.contains(at);
      op.arguments.push_back(is_statistic
                                 ? Argument{Argument::kDeferred, callbacks->Statistic(argument)}
                                 : describe(argument, op));
    }
    for (const auto& [name, argument] : kwargs) {
      op.names.push_back(py::reinterpret_borrow<py::object>(name));
      op.arguments.push_back(describe(argument, op));
    }

    if ((op.key.is_replayable = op.is_pure = op.is_replayable)) {
      op.settings = settings_for(traits).current();
      for (const int value : op.inputs) {
        put(read_, value);
        op.is_pure &= !has(impure_, value);
      }
      if (traits.is_random) op.random = call(callbacks->random_state, args, kwargs);
    } else {
      op.arguments.clear();
    }
    append(pointer);
    return pointer;
  }

  // Records what the op made.
  void end(Op& op, const py::tuple& args, py::handle result) {
    store.sweep();
    // Only a custom autograd function turns both off. Its kernels may bypass the dispatcher.
    const bool is_in_function = !op.is_grad_enabled && !is_true(call(torch->is_forward_ad_enabled));
    bool is_in_place = false;
    for (const py::handle tensor : std::exchange(written_, py::list())) {
      const BufferPointer buffer = store.buffer_of(tensor);
      if (buffer && store.values[buffer->value].op != op.index) overwrite(buffer, op, tensor);
      is_in_place |= buffer && tensor.is(result);
    }
    results_.clear();
    if (!is_in_place) flatten(result, results_);
    for (size_t position = 0; position < results_.size(); ++position) {
      Buffer* buffer = add_result(op, args, position);
      if (buffer && (is_in_function || op.traits->makes_blanks)) buffer->watch(results_[position]);
    }
    for (const auto& [position, tensor] : std::exchange(statistics_, py::dict())) {
      if (const BufferPointer buffer = store.buffer_of(tensor)) record_unseen_write(buffer);
    }
    for (const auto& [value, position] : op.outputs) {
      if (!op.is_pure) put(impure_, value);
    }
    for (const auto& [tensor, buffer] : watched_inputs_) {
      if (is_in_function) buffer->watch(tensor);
    }
    watched_inputs_.clear();
  }

  // Gives the buffer a new value, which cannot be replayed, if a kernel has bypassed the tape.
  bool check_bypass(const BufferPointer& buffer, py::handle tensor, py::handle storage) {
    const bool was_bypassed = buffer->was_bypassed(tensor, storage);
    if (was_bypassed) cut(buffer);
    return was_bypassed;
  }

  // From now on, the buffer's content is kept or stored, and never made again.
  void cut(const BufferPointer& buffer) {
    if (maker(buffer->value)->is_replayable) record_unseen_write(buffer);
  }

  // The program may be about to hand this tensor to another library.
  void note_alias(py::handle tensor) {
    const BufferPointer buffer = store.buffer_of(tensor);
    if (!buffer) return;
    if (!maker(buffer->value)->is_replayable) guard(buffer->value, storage_of(tensor));
    if (is_on_gpu_ || buffer->is_watched) return;
    buffer->watch(tensor);
    aliased_.emplace_back(py::reinterpret_borrow<py::object>(tensor), buffer);
  }

  // Finds out whether anything has asked for the addresses of those tensors since.
  void check_aliases() {
    while (!aliased_.empty()) {
      const auto [tensor, buffer] = std::move(aliased_.back());
      aliased_.pop_back();
      buffer->is_exposed |= check_bypass(buffer, tensor, storage_of(tensor));
    }
  }

  // For a forward that has ended. Their histories lead back here, where no collector would see it.
  void drop_tensors() {
    check_aliases();
    written_ = py::list();
    statistics_ = py::dict();
  }

  // Makes a replay raise if it finds that this value is no longer what it is now.
  void guard(int index, py::handle storage) {
    if (!is_read(index) || store.values[index].is_weight || checksums.contains(index)) return;
    const py::handle range = reinterpret_cast<PyObject*>(&PyRange_Type);
    checksums[py::int_(index)] = callbacks->Checksum(storage, range(storage_bytes(storage)));
  }

  // The ops as a Python list. A step that follows a schedule seldom asks for it.
  py::list listed_ops() {
    for (size_t index = listed_.size(); index < ops.size(); ++index) listed_.append(ops[index]);
    return listed_;
  }

 private:
  static bool has(const std::vector<bool>& set, int value) {
    return static_cast<size_t>(value) < set.size() && set[value];
  }

  static void put(std::vector<bool>& set, int value) {
    if (static_cast<size_t>(value) >= set.size()) set.resize(2 * value + 1);
    set[value] = true;
  }

  void append(const OpPointer& op) {
    op->index = store.op_count++;
    ops.push_back(op);
  }

  int64_t bytes_on_device(py::handle storage) const {
    return get(storage, torch->name.device).equal(device_) ? storage_bytes(storage) : 0;
  }

  Argument describe(py::handle argument, Op& op) {
    if (is_tensor(argument)) return describe_tensor(argument, op);
    PyObject* const list = argument.ptr();
    if (!PyList_CheckExact(list) || !PyList_GET_SIZE(list) ||
        PyLong_Check(PyList_GET_ITEM(list, 0))) {
      return {.object = py::reinterpret_borrow<py::object>(argument)};
    }
    Argument described{Argument::kList};
    described.items.reserve(PyList_GET_SIZE(list));
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list); ++at) {
      described.items.push_back(describe(PyList_GET_ITEM(list, at), op));
    }
    return described;
  }

  Argument describe_tensor(py::handle tensor, Op& op) {
    if (!has_storage(tensor)) {
      Argument whole{Argument::kDeferred, call(callbacks->whole, tensor)};
      op.is_replayable &= !whole.object.is_none();
      return whole;
    }
    const py::object storage = storage_of(tensor);
    Argument view{.kind = Argument::kValue, .geometry = Geometry(tensor)};
    if (const BufferPointer buffer = store.find(storage)) {
      if (buffer->is_watched) watched_inputs_.emplace_back(tensor, buffer);
      if (check_bypass(buffer, tensor, storage)) op.is_replayable &= !buffer->is_exposed;
      op.inputs.push_back(view.value = buffer->value);
    } else {
      view.kind = Argument::kExternal;
      external_operands_.push_back(storage.ptr());
      if (op.is_replayable) view.external = externals_.read(storage, tensor, view.geometry);
      op.is_replayable = view.external != nullptr;
    }
    op.key.operands.emplace_back(view.value, view.geometry.dtype().ptr());
    op.elements += view.geometry.elements();
    return view;
  }

  // Null unless the result has memory of its own.
  Buffer* add_result(Op& op, const py::tuple& args, int position) {
    const py::handle tensor = results_[position];
    if (!is_tensor(tensor) || !has_storage(tensor)) return nullptr;
    const py::object storage = storage_of(tensor), dtype = get(tensor, torch->name.dtype);
    if (store.find(storage) || std::ranges::count(external_operands_, storage.ptr()))
      return nullptr;
    const bool is_mask = dtype.is(torch->boolean) || makes_mask(op);
    const bool is_weight = op.traits->is_cast && op.is_replayable && op.inputs.empty() &&
                           is_true(callbacks->is_weight(args[0]));
    op.outputs.emplace_back(store.size(), position);
    const Value value{op.index, bytes_on_device(storage), dtype, -1, is_mask, is_weight};
    return &store.add(value, tensor, storage, op.sequence);
  }

  // Saves what earlier ops read, unless it can be made again. Returns whether it can.
  bool before_write(py::handle tensor) {
    if (!has_storage(tensor)) return false;
    const py::object storage = storage_of(tensor);
    const BufferPointer buffer = store.find(storage);
    if (!buffer) {
      externals_.before_write(storage);
      return false;
    }
    if (buffer->is_watched) watched_inputs_.emplace_back(tensor, buffer);
    check_bypass(buffer, tensor, storage);
    const int value = buffer->value;
    if (maker(value)->is_replayable) return true;
    if (is_read(value) && store.is_held_in(value, storage)) store.hold_copy(value);
    return false;
  }

  void record_unseen_write(const BufferPointer& buffer) {
    store.sweep();
    const auto op = std::make_shared<Op>();
    op->sequence = next_sequence_number();
    op->inputs = {buffer->value};
    op->key.operands = {{buffer->value, store.values[buffer->value].dtype.ptr()}};
    append(op);
    overwrite(buffer, *op, {});
    put(impure_, buffer->value);
    if (!needed_ || buffer->is_saved || has(*needed_, buffer->value)) store.hold(buffer->value);
  }

  // `tensor` is what the op wrote to, if it went through the dispatcher.
  void overwrite(const BufferPointer& buffer, Op& op, py::handle tensor) {
    const Value old = store.values[buffer->value];
    const int64_t nbytes = bytes_on_device(buffer->storage());
    if (nbytes != old.nbytes) op.is_replayable = op.is_pure = false;
    const bool is_mask = tensor && number(get(tensor, torch->name.nbytes)) == nbytes &&
                         (get(tensor, torch->name.dtype).is(torch->boolean) || makes_mask(op));
    store.overwrite({op.index, nbytes, old.dtype, buffer->value, is_mask, false}, buffer,
                    op.sequence);
    op.outputs.emplace_back(buffer->value, kWritten);
  }

  bool makes_mask(const Op& op) const {
    if (!op.traits->keeps_masks || op.inputs.size() != 1 || op.key.operands.size() != 1) {
      return op.traits->makes_masks;
    }
    return store.values[op.inputs[0]].is_mask && !store.non_masks.contains(op.inputs[0]);
  }

  py::object device_;
  bool is_on_gpu_;
  Externals externals_;
  Settings pointwise_{"POINTWISE"}, any_op_;
  std::unordered_map<PyObject*, Traits> traits_;
  std::vector<bool> read_, impure_;  // Sets of values. An impure one's maker is not pure.
  const std::vector<bool>* needed_ = nullptr;
  std::vector<std::pair<py::object, BufferPointer>> aliased_;
  py::list listed_;

  // Of the op under way, whose caller keeps the operands alive.
  py::list written_;
  py::dict statistics_;
  std::vector<PyObject*> external_operands_;  // Their storages.
  std::vector<std::pair<py::handle, BufferPointer>> watched_inputs_;
  std::vector<py::handle> results_;
};

}  // namespace scrimp::tape
