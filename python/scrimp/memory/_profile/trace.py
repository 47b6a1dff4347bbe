"""What is remembered of a step: numbers and names, and no tensors.

The forward is a list of ops, which read and make values. The backward is a list of autograd's
nodes, grouped into stages: a node that reads saved values has an odd stage to itself, and the nodes
between two such share an even one. Records refer to each other by index.

csrc/bindings/planner_trace.h reads these records by the names of their fields.
"""

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass
class OpCost:
    """Shared by all calls of an op with the same shapes and options. Only `Costs` changes it."""

    signature: Hashable
    output_bytes: int
    scratch: int
    """What it allocates beside its outputs. Until `is_measured`, more than it is likely to."""
    unfolded_bytes: int
    """Of the copy of its input that a convolution may make, in the backward too."""
    is_measured: bool = False
    seconds: float = math.inf
    timings: int = 0
    is_warm: bool = False
    """Whether it has run before."""


class Gradient(NamedTuple):
    """One that a node returns."""

    nbytes: int
    shares: int
    """Its storage: that of the incoming gradient with this index, or, if negative, a new one."""
    is_view: bool = False
    is_contiguous: bool = True
    is_sparse: bool = False


@dataclass
class NodeCost:
    """Shared by all backward nodes of one name with the same shapes. Only `Costs` changes it."""

    gradients: list[Gradient | None]
    extra: int
    """How far memory rises while it runs, as far as is certain."""
    uncertainty: int
    """How much further it might rise."""
    incoming: list[int]
    """The bytes of each gradient that it takes."""
    is_measured: bool = False
    seconds: float = 0.0
    is_warm: bool = False


class Value(NamedTuple):
    """The contents of one storage between two writes."""

    op: int
    nbytes: int
    dtype: torch.dtype
    overwrites: int
    """The value whose storage it has taken over, or -1."""
    is_mask: bool
    """Whether the op that made it is known to give only zero and one other number."""
    is_weight: bool = False
    """Whether it is the cast of a weight, which is made again and never stored."""


class Rounding(NamedTuple):
    """The `Tolerance` of a value's most delicate user, and its size when compressed to that."""

    tolerance: int
    nbytes: int


class TracedOp(NamedTuple):
    key: list[Any]
    """Equal in two steps that take the same path, at any sizes. It starts with the `Traits`."""
    elements: int
    """Of all its operands."""
    inputs: list[int]
    is_replayable: bool
    cost: OpCost | None
    """None for a kernel that bypassed the dispatcher."""
    module: str
    region: int
    """Nonzero where the model saves through hooks of its own, as a checkpoint does."""

    @property
    def seconds(self) -> float:
        return self.cost.seconds if self.cost and self.cost.timings else 0.0

    @property
    def label(self) -> str:
        name = self.key[0].name if self.key[0] else "a custom kernel"
        return f"{name} in {self.module or 'the model'}"


class Edge(NamedTuple):
    target: int
    """A node's index, or the complement of a sink's."""
    slot: int
    nbytes: int


class TracedNode(NamedTuple):
    sequence: int
    """Autograd's number for it, in the step that was traced."""
    stage: int
    name: str = "a saved tensor"
    op: int = -1
    cost: NodeCost | None = None
    """None if it saved a tensor but the outputs do not lead to it."""
    edges: Sequence[Edge | None] = ()
    root_slots: Sequence[int] = ()
    """The incoming gradients that come from outside the step."""


class Sink(NamedTuple):
    """Where a gradient leaves the step: a leaf, or a node from before the forward."""

    leaf: weakref.ref[torch.Tensor] | None = None
    is_contiguous: bool = True


SaveKey = tuple[int, int, int]
"""Of a saved tensor: the number of ops before it, its value then or -1, and its element count."""


class Trace(NamedTuple):
    """One forward and its backward. It never changes, so any number of steps and plans share it.

    The costs that it points to belong to `Costs`, and get more exact as they are measured.
    """

    ops: Sequence[TracedOp]
    values: Sequence[Value]
    released: Sequence[int]
    """For each value, the last op during which the program itself held it."""
    roundings: Mapping[int, Rounding]
    saves: Sequence[SaveKey]
    copied_state: int
    """The bytes of buffers that the forward changes, which replays need copies of."""
    is_measured: bool
    """False if some costs are of other sizes, or guessed, as while the user's profiler runs."""
    is_repeatable: bool
    """False if it began in the middle of a forward, or if a backward ran inside that."""
    nodes: Sequence[TracedNode]
    """In the order in which they run."""
    sinks: Sequence[Sink]
    save_stages: Sequence[int]
    uses: Sequence[list[int]]
    """For each stage, the values that it reads."""
    output_bytes: int

    @property
    def has_checkpoints(self) -> bool:
        """Whether the model has some of its own, of either of torch's kinds."""
        is_reentrant = any("Checkpoint" in node.name for node in self.nodes)
        return is_reentrant or any(op.region for op in self.ops)

    def used_bytes(self, stage: int) -> int:
        return sum(self.values[index].nbytes for index in self.uses[stage])
