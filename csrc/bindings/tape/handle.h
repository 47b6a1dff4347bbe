// What autograd holds in place of a tensor that the forward made.
#pragma once

#include "bindings/tape/values.h"

namespace scrimp::tape {

// Like a saved tensor, it stands for a view of whatever its buffer holds in the end. Just before
// its node runs it is lent that storage, so that the memory is freed when autograd lets go of it.
class Handle {
 public:
  // Dispatch modes have to be off. `step.fetch(handle)` serves it while it has been lent nothing.
  Handle(py::handle tensor, Geometry geometry, BufferPointer buffer, int position, py::handle step)
      : buffer(std::move(buffer)),
        position(position),
        geometry(std::move(geometry)),
        step_(py::reinterpret_borrow<py::object>(step)),
        alias_(send(tensor, torch->name.detach)),
        version_(version(tensor)) {
    // With hooks on, autograd no longer checks that a saved tensor is unchanged. The alias shares
    // its version counter, and gives up its memory here.
    py::setattr(alias_, torch->name.data, callbacks->NOTHING);
  }

  BufferPointer buffer;
  int position;
  Geometry geometry;
  py::object storage = py::none();

  void lend(py::object lent) {
    storage = std::move(lent);
    is_used_ = false;
  }

  void take_back_if_used() {
    if (is_used_) lend(py::none());
  }

  py::object unpack(py::handle self) {
    if (const int64_t now = version(alias_); now != version_) {
      raise(callbacks->changed_saved(geometry.shape(), now, version_));
    }
    py::object tensor = storage.is_none() ? step_.attr("fetch")(self) : geometry.over(storage);
    is_used_ = true;
    return tensor;
  }

 private:
  py::object step_, alias_;
  int64_t version_;
  bool is_used_ = false;
};

}  // namespace scrimp::tape
