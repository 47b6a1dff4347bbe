// The storages that a forward reads and did not make: weights, buffers and inputs.
//
// A replay has to find each as the forward did. A small one is copied as it is read, and so is one
// that the forward itself changes. The rest are checked, by version counters and checksums.
#pragma once

#include <deque>
#include <map>

#include "bindings/tape/checksum.h"
#include "bindings/tape/values.h"

namespace scrimp::tape {

// One storage, or a copy of one, and what shows whether it has changed.
class External {
 public:
  // A copy, which nothing else can reach.
  explicit External(py::object storage) : storage_(std::move(storage)) {}

  External(py::handle storage, py::handle tensor)
      : storage_(py::reinterpret_borrow<py::object>(storage)),
        nbytes_(storage_bytes(storage)),
        is_weight_(is_true(call(callbacks->is_weight, tensor))) {
    if (is_true(send(tensor, torch->name.is_inference))) return;
    // A tensor with a history could come to lead back here, through the graph.
    const py::object owner = base(tensor);
    is_owner_weak_ = !is_true(get(owner, torch->name.is_leaf));
    owner_ = is_owner_weak_ ? owned(PyWeakref_NewRef(owner.ptr(), nullptr)) : owner;
    version_ = version(owner);
  }

  bool is_weight() const { return is_weight_; }

  // Whether its memory has been given up, as FSDP does with a weight between its uses.
  bool is_freed() const { return storage_bytes(storage_) < nbytes_; }

  // Only what is read is summed, since a batch may be a slice of a whole data set.
  void note_read(py::handle tensor, const Geometry& geometry, bool is_on_host) {
    if (sums_.contains(geometry)) return;
    const int64_t size = geometry.itemsize(), nbytes = geometry.elements() * size;
    Sum sum{.start = geometry.offset() * size, .nbytes = geometry.extent() * size};
    sum.is_sampled = is_weight_ || is_too_wide(sum.nbytes, nbytes);
    if (is_on_host) {
      sum.value = sum.of(tensor);
    } else {
      const py::object span =
          py::handle(reinterpret_cast<PyObject*>(&PyRange_Type))(sum.start, sum.start + sum.nbytes);
      sum.on_device = callbacks->Checksum(storage_, span, py::arg("is_sampled") = sum.is_sampled);
    }
    sums_.emplace(geometry, std::move(sum));
  }

  void keep_copy(Values& store) {
    if (sums_.empty()) return;
    storage_ = store.copy_state(storage_);
    owner_ = py::none();
  }

  // For a replay of that op. It raises if the content is no longer what the op read.
  py::object tensor(const Geometry& geometry, py::handle op) const {
    const auto error = [op = py::reinterpret_borrow<py::object>(op), geometry] {
      return callbacks->changed_input(op, py::tuple(geometry.shape()));
    };
    const py::object owner = is_owner_weak_ && !owner_.is_none() ? call(owner_) : owner_;
    if ((!owner.is_none() && version(owner) != version_) || is_freed()) raise(error());
    py::object result = geometry.over(storage_);
    if (const auto found = sums_.find(geometry); found != sums_.end()) {
      const Sum& sum = found->second;
      if (sum.on_device) {
        sum.on_device.attr("require_same")(storage_, py::cpp_function(error));
      } else if (sum.of(result) != sum.value) {
        raise(error());
      }
    }
    return result;
  }

 private:
  struct Sum {
    int64_t start, nbytes;
    bool is_sampled = false;
    uint64_t value = 0;
    py::object on_device = {};

    uint64_t of(py::handle tensor) const {
      const auto* data = reinterpret_cast<uint8_t*>(number(call(torch->storage_address, tensor)));
      return nbytes ? checksum(data + start, nbytes, is_sampled) : 0;
    }
  };

  py::object storage_;
  int64_t nbytes_ = 0, version_ = 0;
  py::object owner_ = py::none();  // The tensor that has the version counter.
  bool is_weight_ = false, is_owner_weak_ = false;
  std::map<Geometry, Sum> sums_;
};

// Owns the externals of one tape. `before_write` comes before the `read` of the same op.
class Externals {
 public:
  Externals(Values& store, bool is_on_gpu) : store_(store), is_on_gpu_(is_on_gpu) {}

  // Null if a replay cannot have this content again.
  const External* read(py::handle storage, py::handle tensor, const Geometry& geometry) {
    auto found = current_.find(storage.ptr());
    if (found == current_.end()) {
      if (written_ && written_.contains(storage)) {
        // The next forward will change it again, and may come before this one's backward.
        return storage_bytes(storage) <= kLargestCopiedState ? copy_of(storage) : nullptr;
      }
      found = current_.emplace(storage.ptr(), &all_.emplace_back(storage, tensor)).first;
    }
    External& external = *found->second;
    if (!external.is_weight() && storage_bytes(storage) <= kLargestAlwaysCopied) {
      return copy_of(storage);
    }
    const bool is_cpu = is_true(get(tensor, torch->name.is_cpu));
    // A storage that has been cut short cannot be read. The op is about to fail on it.
    const int64_t end = (geometry.offset() + geometry.extent()) * geometry.itemsize();
    if (geometry.elements() && end > storage_bytes(storage)) return nullptr;
    external.note_read(tensor, geometry, is_cpu && !is_on_gpu_);
    return &external;
  }

  void before_write(py::handle storage) {
    if (!written_) written_ = py::module_::import("weakref").attr("WeakSet")();
    written_.attr("add")(storage);
    if (auto node = current_.extract(storage.ptr())) {
      node.mapped()->keep_copy(store_);
    }
  }

 private:
  static constexpr int64_t kLargestAlwaysCopied = 1 << 12;
  // An op that reads larger state after the forward has changed it is not replayed.
  static constexpr int64_t kLargestCopiedState = 1 << 20;

  const External* copy_of(py::handle storage) {
    return &all_.emplace_back(store_.copy_state(storage));
  }

  Values& store_;
  bool is_on_gpu_;
  std::deque<External> all_;
  std::unordered_map<PyObject*, External*> current_;  // By their storages.
  py::object written_;
};

}  // namespace scrimp::tape
