// Registers ops with torch when the library is loaded.
#pragma once

#include <torch/csrc/stable/library.h>

#include <initializer_list>
#include <string>

#include "bindings/cuda_scope.h"

namespace scrimp::bindings {

struct Op {
  std::string schema;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

// STABLE_TORCH_LIBRARY wants the namespace as a token, and the emulated library has its own.
class Registration {
 public:
  Registration(std::initializer_list<Op> ops) {
    for (const Op& op : ops) {
      const std::string name = op.schema.substr(0, op.schema.find('('));
      schemas_.def(op.schema.c_str());
      cpu_.impl(name.c_str(), op.boxed);
      cuda_.impl(name.c_str(), op.boxed);
    }
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  Library schemas_{Library::Kind::FRAGMENT, ops_namespace(), nullptr, __FILE__, __LINE__};
  Library cpu_{Library::Kind::IMPL, ops_namespace(), "CPU", __FILE__, __LINE__};
  Library cuda_{Library::Kind::IMPL, ops_namespace(), "CUDA", __FILE__, __LINE__};
};

}  // namespace scrimp::bindings
