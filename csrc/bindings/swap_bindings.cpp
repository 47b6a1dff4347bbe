#include "bindings/swap_bindings.h"

#include <unistd.h>

#include <cstdint>
#include <utility>

#include "swap/engine.h"

namespace py = pybind11;

namespace scrimp::bindings {
namespace {

// A forked child has the parent's file but not its threads, and maybe a lock that one of them held.
// So it may neither use nor destroy what it has inherited.
template <class Pointer>
class OfThisProcess {
 public:
  explicit OfThisProcess(Pointer pointer)
      : pointer_(std::make_unique<Pointer>(std::move(pointer))) {}
  OfThisProcess(OfThisProcess&&) = default;

  ~OfThisProcess() {
    if (getpid() != process_) static_cast<void>(pointer_.release());
  }

  const Pointer& operator->() const {
    if (getpid() == process_) return *pointer_;
    throw std::runtime_error("process " + std::to_string(getpid()) + " cannot use what process " +
                             std::to_string(process_) +
                             " has swapped out; make a new Swapper after a fork");
  }

 private:
  std::unique_ptr<Pointer> pointer_;
  pid_t process_ = getpid();
};

using Engine = OfThisProcess<std::shared_ptr<swap::Engine>>;
using Parcel = OfThisProcess<std::shared_ptr<swap::Parcel>>;

struct Transfer {
  // First, so that it goes last: whatever interrupts Python, the memory outlives the copy.
  py::object tensor;
  OfThisProcess<std::unique_ptr<swap::Transfer>> copy;
};

struct HostBytes {
  py::object parcel;
  char* data;
  size_t size;
};

swap::Memory memory_of(const py::object& tensor, uintptr_t stream) {
  if (!tensor.attr("is_contiguous")().cast<bool>()) {
    throw py::value_error("the engine takes contiguous tensors");
  }
  return {reinterpret_cast<char*>(tensor.attr("data_ptr")().cast<uintptr_t>()),
          tensor.attr("nbytes").cast<size_t>(), reinterpret_cast<cuda::Stream>(stream)};
}

template <class Work>
auto without_gil(Work work) {
  const py::gil_scoped_release released;
  return work();
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const swap::FileError& error) {
    // The text holds a path, which need not be UTF-8. OSError picks its subclass by the code.
    const auto text = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code, text).ptr());
  } catch (const swap::OutOfPinnedMemory& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace

void bind_swap(py::module_ module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  py::register_local_exception_translator(translate);
  module.attr("PAGE") = swap::kPage;

  py::class_<Transfer>(module, "Transfer", py::module_local())
      .def("is_done", [](Transfer& self) { return self.copy->is_done(); })
      .def(
          "wait", [](Transfer& self) { self.copy->wait(); }, Released())
      .def(
          "order_before",
          [](Transfer& self, uintptr_t stream) {
            self.copy->order_before(reinterpret_cast<cuda::Stream>(stream));
          },
          Released());

  py::class_<HostBytes>(module, "HostBytes", py::module_local(), py::buffer_protocol())
      .def_buffer([](HostBytes& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.data), self.size);
      });

  py::class_<Parcel>(module, "Parcel", py::module_local())
      .def("fetch",
           [](Parcel& self, size_t offset, py::object tensor, uintptr_t stream) {
             return Transfer{tensor, OfThisProcess(self->fetch(offset, memory_of(tensor, stream)))};
           })
      .def("on_host", [](py::object self) {
        Parcel& parcel = self.cast<Parcel&>();
        return HostBytes{self, without_gil([&] { return parcel->on_host(); }), parcel->bytes};
      });

  py::class_<Engine>(module, "Engine", py::module_local())
      .def("send",
           [](Engine& self, py::object tensor, uintptr_t stream) {
             const swap::Memory from = memory_of(tensor, stream);
             swap::Sent sent = without_gil([&] { return self->send(from); });
             return py::make_tuple(Parcel(std::move(sent.parcel)),
                                   Transfer{tensor, OfThisProcess(std::move(sent.departure))});
           })
      .def("usage", [](Engine& self) {
        const swap::Usage usage = self->usage();
        return py::make_tuple(usage.held, usage.reserved);
      });

  module.def("to_files", [](const py::bytes& directory, int device, bool may_be_direct) {
    return Engine(swap::to_files(directory, device, may_be_direct));
  });
  module.def("to_pinned_memory", [](int device, bool in_one_piece) {
    return Engine(swap::to_pinned_memory(device, in_one_piece));
  });
}

}  // namespace scrimp::bindings
