// Lists a group's weights and state for the op `step_listed`, straight from the Python objects.
//
// Gathering them in Python and passing them to an op as tensors costs microseconds a parameter.
// Reading them here is so quick that it is done anew for each step, so nothing can go stale.
// Handles kept between steps would hold on to replaced memory, and make `torch.utils.swap_tensors`
// fail.
//
// The lister explains nothing. It declines a group with anything unusual or wrong in it, and
// python/scrimp/optim/_batch.py then deals with that group, or raises.
#include "bindings/lister.h"

#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "bindings/dlpack.h"
#include "bindings/listed_parameter.h"
#include "bindings/operands.h"

namespace py = pybind11;

namespace scrimp::bindings {
namespace {

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Null if the dict has no such key.
py::object find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

bool ask(py::handle tensor, py::handle method) {
  return owned(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr())).ptr() == Py_True;
}

// torch's types and the names to look up, made once.
struct Torch {
  py::object tensor = py::module_::import("torch").attr("Tensor");
  py::object parameter = py::module_::import("torch.nn").attr("Parameter");
  py::object grad = name("grad"), is_contiguous = name("is_contiguous"), is_neg = name("is_neg");
  py::object step = name("step"), bits = name("bits"), order = name("order");
  const dlpack::Exchange* exchange = find_exchange();

  static py::object name(const char* text) { return owned(PyUnicode_InternFromString(text)); }

  const dlpack::Exchange* find_exchange() const {
    const py::capsule capsule = tensor.attr("__dlpack_c_exchange_api__");
    const auto* found = capsule.get_pointer<const dlpack::Exchange>();
    while (found && found->major_version != dlpack::kMajorVersion) found = found->older;
    if (found && found->view) return found;
    throw py::import_error("this torch lacks version 1 of DLPack's C interface; upgrade scrimp");
  }

  bool is_plain(py::handle value) const {
    if (!value) return false;
    const py::handle type = py::type::handle_of(value);
    return type.is(tensor) || type.is(parameter);
  }
};

// The memory of a contiguous tensor.
struct Memory {
  uint8_t* data;
  int64_t size;
  uint64_t shape_hash;  // The shape itself lasts only until Python runs again.
  dlpack::Type type;
  dlpack::Device device;
};

std::optional<Memory> memory_of(const Torch& torch, py::handle tensor) {
  if (!torch.is_plain(tensor)) return {};
  dlpack::View view;
  if (torch.exchange->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();  // It has no plain memory. A sparse tensor, for one, does not.
    return {};
  }
  int64_t size = 1;
  uint64_t shape_hash = 0;
  bool is_contiguous = true;
  for (int dim = view.dims - 1; dim >= 0; --dim) {
    is_contiguous &= view.shape[dim] == 1 || view.strides[dim] == size;
    size *= view.shape[dim];
    shape_hash = (shape_hash + view.shape[dim] + 1) * 0x9e3779b97f4a7c15;
  }
  if (size == 0) return Memory{nullptr, 0, shape_hash, view.type, view.device};
  if (!is_contiguous || !view.data) return {};
  uint8_t* const data = static_cast<uint8_t*>(view.data) + view.byte_offset;
  return Memory{data, size, shape_hash, view.type, view.device};
}

std::optional<Format> float_format(dlpack::Type type) {
  if (type == dlpack::kFloat32) return Format::kFloat32;
  if (type == dlpack::kBFloat16) return Format::kBFloat16;
  if (type == dlpack::kFloat16) return Format::kFloat16;
  return {};
}

// The same demands as those of `Operands::state`.
bool holds_state(const Memory& array, Format format, int64_t size) {
  if (is_float(format)) return float_format(array.type) == format && array.size == size;
  return array.type == dlpack::kUint8 && array.size == array_bytes(format, size) &&
         reinterpret_cast<uintptr_t>(array.data) % 4 == 0;
}

using SlotNames = std::array<py::object, kSlots>;

// One group's table, as it grows.
class Listing {
 public:
  Listing(const Torch& torch, const SlotNames& names, int bits)
      : torch_(torch), names_(names), bits_(bits), format_(state_format(bits)) {}

  // Returns whether the parameter is an ordinary one, whose state is complete.
  bool add(py::handle param, py::handle gradient, py::handle state, uint64_t key) {
    if (!state || !PyDict_CheckExact(state.ptr()) || find(state, torch_.order)) return false;
    const py::object bits = find(state, torch_.bits);
    if (bits ? !bits.equal(bits_) : format_ != Format::kFloat32) return false;

    const auto weights = array_on_device(param);
    const auto format = weights ? float_format(weights->type) : std::nullopt;
    if (!format) return false;
    ListedParameter row{{weights->data, *format}, {}, {}, nullptr, weights->size, key};
    for (int slot = 0; slot < kSlots; ++slot) {
      if (names_[slot].is_none()) continue;
      const py::object tensor = find(state, names_[slot]);
      const auto array = array_on_device(tensor);
      if (!array || !holds_state(*array, format_, row.size)) return false;
      if (is_float(format_) && array->shape_hash != weights->shape_hash) return false;
      row.state[slot] = array->data;
      row.uses[slot] = true;
      state_.append(tensor);
    }
    const py::object step = find(state, torch_.step);
    const auto counter = memory_of(torch_, step);
    if (!counter || !py::type::handle_of(step).is(torch_.tensor) || counter->device != device_ ||
        !holds_state(*counter, Format::kFloat32, 1)) {
      return false;
    }
    // The op takes the gradients as tensors, since a DLPack view would copy a copy-on-write one.
    if (!torch_.is_plain(gradient) || !ask(gradient, torch_.is_contiguous)) return false;

    row.counter = reinterpret_cast<float*>(counter->data);
    state_.append(step);
    weights_.append(param);
    gradients_.append(gradient);
    rows_.push_back(row);
    return true;
  }

  py::tuple result() const {
    const py::bytearray table(reinterpret_cast<const char*>(rows_.data()),
                              rows_.size() * sizeof(ListedParameter));
    return py::make_tuple(table, weights_, gradients_, state_);
  }

 private:
  // The first tensor decides the device.
  std::optional<Memory> array_on_device(py::handle tensor) {
    const auto memory = memory_of(torch_, tensor);
    if (!memory) return {};
    if (!device_) device_ = memory->device;
    if (memory->device != device_) return {};
    if (device_->type != dlpack::kCpu && device_->type != dlpack::kCuda) return {};
    // DLPack hides that `z.conj().imag` is negated. With more elements it is not contiguous.
    if (memory->size == 1 && ask(tensor, torch_.is_neg)) return {};
    return memory;
  }

  const Torch& torch_;
  const SlotNames& names_;
  const py::int_ bits_;
  const Format format_;
  std::optional<dlpack::Device> device_;
  std::vector<ListedParameter> rows_;
  py::list weights_, gradients_, state_;
};

class Lister {
 public:
  Lister(const Torch& torch, py::dict states) : torch_(torch), states_(std::move(states)) {}

  py::object list(const py::iterable& params, uint64_t key, const SlotNames& names, int bits) {
    Listing listing(torch_, names, bits);
    for (const py::handle param : params) {
      const py::object gradient = owned(PyObject_GetAttr(param.ptr(), torch_.grad.ptr()));
      py::object state = next_state_if_of(param);
      if (!gradient.is_none()) {
        if (!state) state = find(states_, param);
        if (!listing.add(param, gradient, state, key)) return py::none();
      }
      ++key;
    }
    return listing.result();
  }

 private:
  // A tensor's hash is a Python function. The states mostly lie in the parameters' order, so
  // walking along them saves calling it.
  py::object next_state_if_of(py::handle param) {
    Py_ssize_t next = position_;
    PyObject *key, *state;
    if (!PyDict_Next(states_.ptr(), &next, &key, &state) || key != param.ptr()) return {};
    position_ = next;
    return py::reinterpret_borrow<py::object>(state);
  }

  const Torch& torch_;
  const py::dict states_;
  Py_ssize_t position_ = 0;
};

}  // namespace

void bind_lister(py::module_ module) {
  // Never destroyed, since Python may have gone by then.
  static const Torch* const torch = new Torch;
  py::class_<Lister>(module, "Lister")
      .def(py::init([](py::dict states) { return Lister(*torch, std::move(states)); }))
      .def("list", &Lister::list);
}

}  // namespace scrimp::bindings
