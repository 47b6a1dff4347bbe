// The swap engine on the emulated runtime. CPU tensors stand for device memory.
#include "bindings/swap_bindings.h"
#include "emulator/emulator.h"

PYBIND11_MODULE(emulated_swap, module) {
  scrimp::bindings::bind_swap(module);
  // Tensors are on the default stream, of which torch's CPU ops know nothing.
  module.def("catch_up", [] { cudaStreamSynchronize(nullptr); });
  module.def("limit_pinned_allocations", &emulator::limit_pinned_allocations);
  module.def("device_waits", &emulator::device_waits);
}
