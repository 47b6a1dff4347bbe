// Follows the gradients through a backward, as autograd's engine will, to see how many bytes of
// them are live at each node.
#pragma once

#include <optional>
#include <vector>

#include "planner/graph.h"

namespace scrimp::planner {

// A gradient that a node returns.
struct Gradient {
  Bytes bytes = 0;
  // Names its storage: that of the incoming gradient with this index or, if negative, a new one.
  int shares = -1;
  bool is_view = false, is_contiguous = true, is_sparse = false;
};

struct Edge {
  int target = 0;  // A node's index, or the complement of a sink's.
  int slot = 0;
  Bytes bytes = 0;
};

// One node of autograd's graph. Nodes are listed in the order in which they run.
struct Node {
  int op = -1;  // The forward op that it differentiates, if that is known.
  int stage = 0;
  bool is_measured = false;
  Bytes extra = 0;        // How far memory rises while it runs, as far as is certain.
  Bytes uncertainty = 0;  // How much further it might rise.
  std::vector<Bytes> incoming;
  std::vector<int> root_slots;  // The incoming gradients that come from outside the step.
  std::vector<std::optional<Gradient>> gradients;
  std::vector<std::optional<Edge>> edges;  // One for each of `gradients`.
};

// Where a gradient leaves the step: a leaf, or a node from before the forward.
struct Sink {
  bool is_contiguous = true;
  bool keeps_gradient = true;  // It has none yet, so the one that arrives stays allocated.
};

struct GradientLevel {
  Bytes before = 0;   // When the node starts.
  Bytes highest = 0;  // While its results are added to those that are waiting.
};

// One level for each node. Throws std::out_of_range if an index names nothing.
std::vector<GradientLevel> gradient_levels(const std::vector<Node>& nodes,
                                           const std::vector<Sink>& sinks);

}  // namespace scrimp::planner
