// One entry of a tape.
#pragma once

#include "bindings/tape/externals.h"

namespace scrimp::tape {

// In place of a position among an op's results, for a value that it writes over an input.
constexpr int kWritten = -1;

// A copy of what the tape asks of Python's `Traits`, in scrimp/memory/_profile/ops.py.
struct Traits {
  explicit Traits(py::handle traits) : object(py::reinterpret_borrow<py::object>(traits)) {}

  bool flag(const char* field) const { return py::bool_(object.attr(field)); }

  py::object object;
  py::object kernel = object.attr("call"), name = object.attr("name");
  bool is_cast = torch->cast.is(py::object(object.attr("func")));
  bool is_replayable = flag("is_replayable"), is_random = flag("is_random");
  bool is_pointwise = flag("is_pointwise"), makes_blanks = flag("makes_blanks");
  bool makes_masks = flag("makes_masks"), keeps_masks = flag("keeps_masks");
  bool has_statistics = flag("statistics"), writes = flag("written");
};

// An argument without its memory.
struct Argument {
  enum Kind {
    kConstant,  // `object` itself.
    kDeferred,  // What `object.for_replay(name)` returns.
    kValue,     // A view of `value`.
    kExternal,  // A view of `external`.
    kList,
  };
  Kind kind = kConstant;
  py::object object = {};
  int value = -1;
  const External* external = nullptr;
  Geometry geometry = {};
  std::vector<Argument> items = {};
};

// Equal for the same op in two steps that take the same path, at any sizes.
struct Key {
  PyObject* traits = Py_None;  // None for a kernel that bypassed the dispatcher.
  // Each operand's value and dtype. Externals all count as -1, since some are copied at some sizes.
  std::vector<std::pair<int, PyObject*>> operands;
  bool is_replayable = false;

  bool operator==(const Key&) const = default;

  // Python sees a flat list, which starts with the traits.
  py::list listed() const {
    py::list all;
    all.append(py::handle(traits));
    for (const auto& [value, dtype] : operands) {
      all.append(value);
      all.append(py::handle(dtype));
    }
    all.append(is_replayable);
    return all;
  }

  static Key from(const py::list& all) {
    Key key{all[0].ptr(), {}, is_true(all[all.size() - 1])};
    for (size_t at = 1; at + 1 < all.size(); at += 2) {
      key.operands.emplace_back(all[at].cast<int>(), all[at + 1].ptr());
    }
    return key;
  }
};

struct Op {
  const Traits* traits = nullptr;  // Null for a kernel that bypassed the dispatcher.
  int index = 0;
  // One more than that of its backward node, if it has one.
  int64_t sequence = 0;
  // Whether it gives the same bits again from the same inputs, and whether those in turn can all be
  // made from what was there before the forward.
  bool is_replayable = false, is_pure = false;
  bool is_grad_enabled = false;
  Key key;
  int64_t elements = 0;  // Of all its operands.
  std::vector<int> inputs;
  // Each value's index, and its position among the results.
  std::vector<std::pair<int, int>> outputs;

  // The rest is only for a replayable op.
  std::vector<Argument> arguments;  // The named ones come last.
  std::vector<py::object> names;
  py::object settings;
  py::object random;  // The generator that it draws from, and a copy of that from before it ran.
};
using OpPointer = std::shared_ptr<Op>;

}  // namespace scrimp::tape
