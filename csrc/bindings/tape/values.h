// The values that one forward has made, and the storages in which the program has them.
#pragma once

#include <memory>
#include <unordered_map>

#include "bindings/tape/python.h"

namespace scrimp::tape {

// scrimp/memory/_profile/trace.py has the same record, and describes its fields.
struct Value {
  int op;
  int64_t nbytes;
  py::handle dtype;
  int overwrites;
  bool is_mask, is_weight;
};

// A storage that the forward made. Its address may be reused, so it is known by identity.
//
// A kernel may write to it without going through the dispatcher, and a replay would leave that out.
// Such kernels fill blank tensors, or run inside a custom autograd function, so a buffer that is
// made in either place is watched until an op reads it. One that another library has been given is
// exposed: it may change at any time from then on.
struct Buffer {
  py::object storage_reference, tensor_reference;
  PyObject* identity;
  int value;
  int64_t sequence;
  bool is_alive = true, is_saved = false, is_watched = false, is_exposed = false;
  // Whether a custom function is returning it as it got it, and may have changed it unseen.
  bool is_returned = false;

  // Each is None once it has been freed.
  py::object storage() const { return call(storage_reference); }
  py::object tensor() const { return call(tensor_reference); }

  void watch(py::handle tensor) {
    is_watched = true;
    try {
      call(torch->mark_untouched, tensor);
    } catch (py::error_already_set& error) {
      // Pinned memory cannot be marked, and so counts as touched.
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
  }

  // Some kernels cannot take a copy-on-write storage. Asking for its address ends that.
  void unwatch() {
    if (!is_watched) return;
    if (const py::object alive = storage(); !alive.is_none()) send(alive, torch->name.data_ptr);
    is_watched = false;
  }

  // Whether it may have been written since the tape last saw it.
  bool was_bypassed(py::handle tensor, py::handle storage) {
    // A storage stops being resizable when NumPy gets hold of it.
    is_exposed |= !is_true(send(storage, torch->name.resizable));
    if (is_watched || is_exposed) {
      const bool is_touched = is_exposed || !is_true(call(torch->is_untouched, tensor));
      unwatch();
      return is_touched;
    }
    const bool was_returned = std::exchange(is_returned, false);
    // Asking a view for its node can make a new one, which autograd would not have done here.
    if (!(was_returned || is_grad_enabled() || base(tensor).is(tensor))) return false;
    const py::object node = get(tensor, torch->name.grad_fn);
    if (!is_instance(node, torch->CustomNode)) return was_returned;
    const bool has_passed = was_returned || number(call(torch->sequence_number, node)) >= sequence;
    return has_passed && !is_true(call(callbacks->is_trusted, node));
  }
};
using BufferPointer = std::shared_ptr<Buffer>;

// The base of Python's `ValueStore`, which adds the forms in which values are stored.
//
// A value is made by `add` or `overwrite`, and lives in a buffer for as long as the program has it.
// `hold` keeps it beyond that. During the forward, `live_bytes + stored_bytes` is all that the step
// had allocated at the latest `sweep`.
class Values {
 public:
  static constexpr int kNotYet = -2;

  std::vector<Value> values;
  // Each value's latest buffer, which may have died or been written since.
  std::vector<BufferPointer> homes;
  // For each value, the last op during which the program had it, or kNotYet.
  std::vector<int> released;
  py::dict held;
  // The values that looked like masks, and could not be packed.
  py::set non_masks;
  int64_t live_bytes = 0, stored_bytes = 0, copied_state = 0;
  int op_count = 0;

  int size() const { return static_cast<int>(values.size()); }

  // Forgets the buffers that have died. Call it before reading the bytes.
  void sweep() {
    while (const Py_ssize_t count = PyList_GET_SIZE(dead_.ptr())) {
      const auto found = by_reference_.find(PyList_GET_ITEM(dead_.ptr(), count - 1));
      if (found != by_reference_.end()) forget(*found->second);
      PyList_SetSlice(dead_.ptr(), count - 1, count, nullptr);
    }
  }

  BufferPointer find(py::handle storage) {
    sweep();
    const auto found = buffers_.find(storage.ptr());
    return found == buffers_.end() ? nullptr : found->second;
  }

  BufferPointer buffer_of(py::handle tensor) {
    return has_storage(tensor) ? find(storage_of(tensor)) : nullptr;
  }

  // Those that are alive and have the value `first` or a later one, in the order of their values.
  std::vector<BufferPointer> buffers(int first = 0) {
    sweep();
    std::vector<BufferPointer> alive;
    for (int index = first; index < size(); ++index) {
      if (homes[index]->is_alive && homes[index]->value == index) alive.push_back(homes[index]);
    }
    return alive;
  }

  // The buffers that some tensor of the program's still uses, with their storages.
  std::vector<std::pair<BufferPointer, py::object>> survivors(int first = 0) {
    std::vector<std::pair<BufferPointer, py::object>> used;
    for (const BufferPointer& buffer : buffers(first)) {
      py::object storage = buffer->storage();
      if (!storage.is_none() && !is_true(call(torch->is_only_holder, storage))) {
        used.emplace_back(buffer, std::move(storage));
      }
    }
    return used;
  }

  Buffer& add(const Value& value, py::handle tensor, py::handle storage, int64_t sequence) {
    BufferPointer buffer = track(size(), tensor, storage, sequence);
    append(value, buffer);
    live_bytes += value.nbytes;
    return *buffer;
  }

  // The new value takes over the buffer, and the old one is gone unless it was copied.
  void overwrite(const Value& value, const BufferPointer& buffer, int64_t sequence) {
    const int old = buffer->value;
    released[old] = value.op - 1;
    if (is_held_in(old, buffer->storage())) held.attr("pop")(old);
    live_bytes += value.nbytes - values[old].nbytes;
    buffer->value = size();
    buffer->sequence = sequence;
    append(value, buffer);
  }

  // The program gets a value again, in this tensor, from a backward inside the forward.
  void revive(int index, py::handle tensor, int64_t sequence) {
    const py::object storage = storage_of(tensor);
    const bool is_known = find(storage) != nullptr;
    released.at(index) = kNotYet;
    if (is_known) return;
    homes[index] = track(index, tensor, storage, sequence);
    homes[index]->is_saved = true;
    live_bytes += values[index].nbytes;
  }

  // Stops counting a buffer, which has died or is about to.
  void forget(Buffer& buffer) {
    if (!std::exchange(buffer.is_alive, false)) return;
    live_bytes -= values[buffer.value].nbytes;
    note_released(buffer.value, op_count - 1);
    by_reference_.erase(buffer.storage_reference.ptr());
    buffers_.erase(buffers_.find(buffer.identity));
  }

  void note_released(int index, int op) {
    if (released.at(index) == kNotYet) released[index] = op;
  }

  bool is_held_in(int index, py::handle storage) const {
    return PyDict_GetItem(held.ptr(), py::int_(index).ptr()) == storage.ptr();
  }

  // Keeps the value alive, in that storage or else in its buffer.
  void hold(int index, py::object storage = py::none()) {
    if (storage.is_none()) storage = homes.at(index)->storage();
    if (storage.is_none()) throw std::logic_error("memory.fit has lost a value that it must hold");
    held[py::int_(index)] = storage;
  }

  // For a held value whose buffer is about to change.
  void hold_copy(int index) {
    held[py::int_(index)] = held[py::int_(index)].attr("clone")();
    live_bytes += values[index].nbytes;
  }

  // Copies and counts a storage from outside the forward, which may be about to change it.
  py::object copy_state(py::handle storage) {
    const int64_t nbytes = storage_bytes(storage);
    copied_state += nbytes;
    live_bytes += nbytes;
    return storage.attr("clone")();
  }

  // The values as Python's records. A step that follows a schedule seldom asks for them.
  py::list records() {
    for (size_t index = records_.size(); index < values.size(); ++index) {
      const Value& v = values[index];
      records_.append(
          callbacks->Value(v.op, v.nbytes, v.dtype, v.overwrites, v.is_mask, v.is_weight));
    }
    return records_;
  }

 private:
  void append(const Value& value, const BufferPointer& buffer) {
    values.push_back(value);
    homes.push_back(buffer);
    released.push_back(kNotYet);
  }

  BufferPointer track(int index, py::handle tensor, py::handle storage, int64_t sequence) {
    const auto buffer = std::make_shared<Buffer>(
        Buffer{owned(PyWeakref_NewRef(storage.ptr(), note_death_.ptr())),
               owned(PyWeakref_NewRef(tensor.ptr(), nullptr)), storage.ptr(), index, sequence});
    by_reference_[buffer->storage_reference.ptr()] = buffers_[storage.ptr()] = buffer;
    return buffer;
  }

  // The live buffers, by their storages and by the weak references to those.
  std::unordered_map<PyObject*, BufferPointer> buffers_, by_reference_;
  // A storage may die at any time and on any thread, so its reference waits here for a sweep.
  py::list dead_, records_;
  py::object note_death_ = dead_.attr("append");
};

}  // namespace scrimp::tape
