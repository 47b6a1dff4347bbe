// What it costs on this machine to replay an op, or to store a value in a smaller form.
#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "planner/graph.h"

namespace scrimp::planner {

// The host's time to rebuild an op's arguments and call it.
constexpr double kReplaySeconds = 3e-5;

// The forms that a value can take, each with the bytes that it leaves on the device.
using Sizes = std::map<Form, Bytes>;

struct Rates {
  // For each form that is allowed, the host's seconds to store one byte and to load it.
  std::map<Form, std::pair<double, double>> seconds_per_byte;
  // The time that a byte spends on its way out, beside the compute.
  double transfer_seconds_per_byte = 0;

  // How much of a budget to set aside for copies in flight.
  Bytes window(Bytes budget) const {
    return seconds_per_byte.contains(kSwapped) ? std::clamp<Bytes>(budget / 8, 0, 64 << 20) : 0;
  }

  Stash price(Form form, Bytes bytes, Bytes stored_bytes, Bytes window) const {
    constexpr double kCallSeconds = 4e-5;
    const double size = static_cast<double>(bytes);
    // A copy that does not fit the window has to be waited for.
    const bool is_awaited = form == kSwapped && bytes > window;
    const double fixed = kCallSeconds + (is_awaited ? size * transfer_seconds_per_byte : 0);
    const auto [store, load] = seconds_per_byte.at(form);
    return {stored_bytes, fixed + store * size, fixed + load * size};
  }
};

}  // namespace scrimp::planner
