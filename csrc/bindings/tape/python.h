// How the tape reads Python's tensors. The stable ABI shows neither storages nor autograd, so it
// asks the Python objects, with names and functions that it has looked up once.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace scrimp::tape {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object get(py::handle object, py::handle name) {
  return owned(PyObject_GetAttr(object.ptr(), name.ptr()));
}

template <typename... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* all[] = {nullptr, arguments.ptr()...};
  return owned(PyObject_Vectorcall(function.ptr(), all + 1,
                                   sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

template <typename... Arguments>
py::object send(py::handle object, py::handle method, const Arguments&... arguments) {
  PyObject* all[] = {object.ptr(), arguments.ptr()...};
  return owned(PyObject_VectorcallMethod(method.ptr(), all, 1 + sizeof...(arguments), nullptr));
}

inline bool is_true(py::handle flag) { return flag.ptr() == Py_True; }

inline int64_t number(py::handle integer) {
  const int64_t value = PyLong_AsLongLong(integer.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline bool is_instance(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

struct Names {
#define SCRIMP_NAME(name) py::object name = owned(PyUnicode_InternFromString(#name))
  SCRIMP_NAME(__enter__);
  SCRIMP_NAME(__exit__);
  SCRIMP_NAME(data);
  SCRIMP_NAME(data_ptr);
  SCRIMP_NAME(detach);
  SCRIMP_NAME(device);
  SCRIMP_NAME(dtype);
  SCRIMP_NAME(grad_fn);
  SCRIMP_NAME(is_complex);
  SCRIMP_NAME(is_conj);
  SCRIMP_NAME(is_cpu);
  SCRIMP_NAME(is_inference);
  SCRIMP_NAME(is_leaf);
  SCRIMP_NAME(is_neg);
  SCRIMP_NAME(is_nested);
  SCRIMP_NAME(is_quantized);
  SCRIMP_NAME(itemsize);
  SCRIMP_NAME(layout);
  SCRIMP_NAME(nbytes);
  SCRIMP_NAME(numel);
  SCRIMP_NAME(resizable);
  SCRIMP_NAME(set_);
  SCRIMP_NAME(shape);
  SCRIMP_NAME(storage_offset);
  SCRIMP_NAME(stride);
  SCRIMP_NAME(untyped_storage);
#undef SCRIMP_NAME
};

// torch's public names, and the private ones that scrimp._torch_private lists.
struct Torch {
  Names name;
  py::module_ torch = py::module_::import("torch");
  py::object tensor = torch.attr("Tensor"), parameter = torch.attr("nn").attr("Parameter");
  py::object strided = torch.attr("strided"), boolean = torch.attr("bool");
  py::object is_grad_enabled = torch.attr("is_grad_enabled");
  py::object is_inference_mode_enabled = torch.attr("is_inference_mode_enabled");

  py::module_ common = py::module_::import("scrimp._torch_private");
  py::object cast = common.attr("CAST"), version = common.attr("version");
  py::module_ recording = py::module_::import("scrimp._torch_private.recording");
#define SCRIMP_PRIVATE(name) py::object name = recording.attr(#name)
  SCRIMP_PRIVATE(CustomNode);
  SCRIMP_PRIVATE(base_or_none);
  SCRIMP_PRIVATE(has_python_dispatch);
  SCRIMP_PRIVATE(is_efficient_zero);
  SCRIMP_PRIVATE(is_forward_ad_enabled);
  SCRIMP_PRIVATE(is_only_holder);
  SCRIMP_PRIVATE(is_transform_wrapper);
  SCRIMP_PRIVATE(is_untouched);
  SCRIMP_PRIVATE(mark_untouched);
  SCRIMP_PRIVATE(next_sequence_number);
  SCRIMP_PRIVATE(sequence_number);
  SCRIMP_PRIVATE(set_grad_enabled);
  SCRIMP_PRIVATE(storage_address);
  SCRIMP_PRIVATE(without_dispatch_modes);
#undef SCRIMP_PRIVATE
  py::module_ settings = py::module_::import("scrimp._torch_private.settings");
};

// What the tape leaves to Python. scrimp/memory/_fit/callbacks.py describes each.
struct Callbacks {
  explicit Callbacks(py::object module) : module(std::move(module)) {}
  py::object module;
#define SCRIMP_CALLBACK(name) py::object name = module.attr(#name)
  SCRIMP_CALLBACK(Checksum);
  SCRIMP_CALLBACK(Kept);
  SCRIMP_CALLBACK(NOTHING);
  SCRIMP_CALLBACK(Statistic);
  SCRIMP_CALLBACK(Value);
  SCRIMP_CALLBACK(blank);
  SCRIMP_CALLBACK(changed_input);
  SCRIMP_CALLBACK(changed_saved);
  SCRIMP_CALLBACK(is_trusted);
  SCRIMP_CALLBACK(is_weight);
  SCRIMP_CALLBACK(random_state);
  SCRIMP_CALLBACK(whole);
#undef SCRIMP_CALLBACK
};

// The module sets both. They are never freed, since the interpreter may be gone by then.
inline const Torch* torch = nullptr;
inline const Callbacks* callbacks = nullptr;

[[noreturn]] inline void raise(py::handle error) {
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

inline bool is_tensor(py::handle object) { return is_instance(object, torch->tensor); }
inline bool is_grad_enabled() { return is_true(call(torch->is_grad_enabled)); }
inline int64_t next_sequence_number() { return number(call(torch->next_sequence_number)); }
inline int64_t version(py::handle tensor) { return number(call(torch->version, tensor)); }

inline py::object storage_of(py::handle tensor) {
  return send(tensor, torch->name.untyped_storage);
}

inline int64_t storage_bytes(py::handle storage) {
  return number(send(storage, torch->name.nbytes));
}

// The tensor that it is a view of, or itself.
inline py::object base(py::handle tensor) {
  py::object found = call(torch->base_or_none, tensor);
  return found.is_none() ? py::reinterpret_borrow<py::object>(tensor) : found;
}

// Whether a storage, a dtype and a geometry say all there is to say about it.
inline bool has_storage(py::handle tensor) {
  const Names& name = torch->name;
  const py::handle type = py::type::handle_of(tensor);
  const bool is_plain = type.is(torch->tensor) || type.is(torch->parameter);
  if (!is_plain && is_true(call(torch->has_python_dispatch, tensor))) return false;
  return get(tensor, name.layout).is(torch->strided) && !is_true(get(tensor, name.is_nested)) &&
         !is_true(get(tensor, name.is_quantized)) && !is_true(send(tensor, name.is_neg)) &&
         !is_true(call(torch->is_efficient_zero, tensor)) &&
         !(is_true(get(get(tensor, name.dtype), name.is_complex)) &&
           is_true(send(tensor, name.is_conj)));
}

// A tensor without its memory. It holds no Python containers, which the garbage collector would
// have to visit again and again while the step lasts.
class Geometry {
 public:
  Geometry() = default;
  explicit Geometry(py::handle tensor)
      : dtype_(get(tensor, torch->name.dtype).ptr()),
        offset_(number(send(tensor, torch->name.storage_offset))) {
    const py::object shape = get(tensor, torch->name.shape);
    const py::object strides = send(tensor, torch->name.stride);
    const size_t count = PyTuple_GET_SIZE(shape.ptr());
    numbers_.resize(2 * count);
    for (size_t dim = 0; dim < count; ++dim) {
      numbers_[dim] = number(PyTuple_GET_ITEM(shape.ptr(), dim));
      numbers_[count + dim] = number(PyTuple_GET_ITEM(strides.ptr(), dim));
    }
  }

  auto operator<=>(const Geometry&) const = default;

  py::handle dtype() const { return dtype_; }
  int64_t itemsize() const { return number(get(dtype_, torch->name.itemsize)); }
  int64_t offset() const { return offset_; }
  py::tuple shape() const { return tuple_from(0); }

  int64_t elements() const {
    int64_t count = 1;
    for (size_t dim = 0; dim < dims(); ++dim) count *= numbers_[dim];
    return count;
  }

  // The elements from its first to its last, with the gaps between them.
  int64_t extent() const {
    int64_t count = 1;
    for (size_t dim = 0; dim < dims(); ++dim) count += (numbers_[dim] - 1) * numbers_[dims() + dim];
    return elements() ? count : 0;
  }

  py::object over(py::handle storage) const {
    const py::object tensor = call(callbacks->blank, dtype(), get(storage, torch->name.device));
    return send(tensor, torch->name.set_, storage, py::int_(offset_), shape(), tuple_from(dims()));
  }

 private:
  size_t dims() const { return numbers_.size() / 2; }

  py::tuple tuple_from(size_t first) const {
    py::tuple result(dims());
    for (size_t dim = 0; dim < dims(); ++dim) {
      PyTuple_SET_ITEM(result.ptr(), dim, py::int_(numbers_[first + dim]).release().ptr());
    }
    return result;
  }

  PyObject* dtype_ = nullptr;  // torch never frees a dtype.
  int64_t offset_ = 0;
  std::vector<int64_t> numbers_;  // The sizes, and then the strides.
};

// Hides the ops of its scope from every dispatch mode.
class Unseen {
 public:
  Unseen() { send(context_, torch->name.__enter__); }
  Unseen(const Unseen&) = delete;
  ~Unseen() { send(context_, torch->name.__exit__, py::none(), py::none(), py::none()); }

 private:
  py::object context_ = call(torch->without_dispatch_modes);
};

}  // namespace scrimp::tape
