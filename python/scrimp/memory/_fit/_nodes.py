"""Reads the backward that is to come off the autograd graph."""

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._costs import Costs, Gradient, NodeCost, OpCost


class Save(NamedTuple):
    sequence: int
    """Of the latest node at the time, which is the one that saves it."""
    nbytes: int
    value: int
    """-1 if the forward did not make it, or if nothing holds it any more."""


@dataclass
class Origin:
    """A node's op in the forward. A custom function has several, and this is the first."""

    op: int
    cost: OpCost
    made_bytes: int = 0


class Edge(NamedTuple):
    target: int
    """A node's index, or the complement of a sink's."""
    slot: int
    nbytes: int


@dataclass
class Sink:
    """Where a gradient leaves the step: a leaf, or a node from before the forward."""

    leaf: weakref.ref[Tensor] | None = None
    is_contiguous: bool = True

    def keeps_new_gradient(self) -> bool:
        leaf = None if self.leaf is None else self.leaf()
        return leaf is None or (leaf.grad is None and not is_offloaded(leaf))


@dataclass
class NodeFacts:
    sequence: int
    name: str = "a saved tensor"
    op: int = -1
    cost: NodeCost | None = None
    edges: list[Edge | None] = field(default_factory=list)
    root_slots: list[int] = field(default_factory=list)
    output_bytes: int = 0
    saves: list[Save] = field(default_factory=list)
    stage: int = 0


def reachable(roots: Iterable[Node], first_sequence: int) -> dict[int, Node]:
    """The nodes that the forward made, by sequence number."""
    found: dict[int, Node] = {}
    waiting: list[Any] = list(roots)
    while waiting:
        node = waiting.pop()
        if node is None or _is_sink(node, first_sequence):
            continue
        if (sequence := _private.sequence_number(node)) not in found:
            found[sequence] = node
            waiting += (target for target, _ in node.next_functions)
    return found


def survey(
    nodes: Mapping[int, Node],
    outputs: Sequence[Tensor],
    saves: Sequence[Save],
    origins: Mapping[int, Origin],
    costs: Costs,
) -> tuple[list[NodeFacts], list[Sink], list[int]]:
    """The nodes in the order that they will run, the sinks, and the stage of each save."""
    facts = {sequence: NodeFacts(sequence, node.name()) for sequence, node in nodes.items()}
    owners = [_owner(save.sequence, facts) for save in saves]
    for save, owner in zip(saves, owners, strict=True):
        owner.saves.append(save)
    ordered = [facts[sequence] for sequence in sorted(facts, reverse=True)]
    indices = {node.sequence: index for index, node in enumerate(ordered)}

    sinks: dict[Node, int] = {}

    def edge_to(target: Node, slot: int) -> Edge:
        is_ours = nodes.get(number := _private.sequence_number(target)) is target
        index = indices[number] if is_ours else ~sinks.setdefault(target, len(sinks))
        nbytes = _gradient_bytes(_private.gradient_metadata(target)[slot], costs.device)
        return Edge(index, slot, nbytes)

    for sequence, node in nodes.items():
        facts[sequence].edges = [
            None if target is None else edge_to(target, slot)
            for target, slot in node.next_functions
        ]
    # The outputs that nothing inside the step reads get their gradients from outside it.
    fed = {edge[:2] for each in ordered for edge in each.edges if edge}
    for output in outputs:
        number = -1 if output.grad_fn is None else _private.sequence_number(output.grad_fn)
        if number in nodes and (place := (indices[number], output.output_nr)) not in fed:
            fed.add(place)
            facts[number].root_slots.append(output.output_nr)
            facts[number].output_bytes += output.numel() * output.itemsize

    stage = 0
    for each in ordered:
        # A node with something to make has a stage, and those between two such share one.
        has_uses = any(save.value >= 0 for save in each.saves)
        each.stage = stage + has_uses
        stage += 2 * has_uses
        if each.sequence in nodes:
            origin = origins.get(each.sequence)
            each.op = origin.op if origin else -1
            each.cost = _cost(each, nodes[each.sequence], origin, costs)
    return ordered, [_sink(node) for node in sinks], [owner.stage for owner in owners]


def _is_sink(node: Node, first_sequence: int) -> bool:
    is_leaf = node.name() == "torch::autograd::AccumulateGrad"
    return is_leaf or _private.sequence_number(node) < first_sequence


def _sink(node: Any) -> Sink:
    leaf = getattr(node, "variable", None) if not isinstance(node, _private.CustomNode) else None
    if leaf is None:
        return Sink()
    return Sink(weakref.ref(leaf), leaf.layout is not torch.strided or leaf.is_contiguous())


def _owner(sequence: int, facts: dict[int, NodeFacts]) -> NodeFacts:
    # An in-place op on a view saves before and after its node is wrapped in another.
    if sequence not in facts or facts[sequence].name == "AsStridedBackward0":
        for near in (sequence + 1, sequence - 1):
            if near in facts and facts[near].name == "torch::autograd::CopySlices":
                return facts[near]
    return facts.setdefault(sequence, NodeFacts(sequence))


def _gradient_bytes(metadata: Any, device: torch.device) -> int:
    if metadata.is_nested_tensor or metadata.device != device:
        return 0
    return int(torch.Size(metadata.shape).numel() * metadata.dtype.itemsize)


def _cost(facts: NodeFacts, node: Node, origin: Origin | None, costs: Costs) -> NodeCost:
    incoming = [_gradient_bytes(each, costs.device) for each in _private.gradient_metadata(node)]
    hidden = origin.cost.unfolded_bytes if origin else 0
    if origin and isinstance(node, _private.CustomNode):
        hidden = origin.made_bytes  # It may run its forward again, as a reentrant checkpoint does.
    signature: Hashable = (
        facts.name,
        origin and origin.cost.signature,
        hidden,
        tuple(incoming),
        tuple(edge and edge.nbytes for edge in facts.edges),
        tuple(save.nbytes for save in facts.saves),
        tuple(facts.root_slots),
    )
    return costs.lookup(signature, partial(_guess, facts, incoming, hidden))


def _guess(facts: NodeFacts, incoming: list[int], hidden: int) -> NodeCost:
    outgoing = [edge.nbytes for edge in facts.edges if edge]
    may_pass_on = not facts.saves and (len(outgoing) == 1 or facts.name.startswith("AddBackward"))
    gradients = [
        edge
        and Gradient(edge.nbytes, 0 if may_pass_on and [edge.nbytes] == incoming else ~index, True)
        for index, edge in enumerate(facts.edges)
    ]
    new = sum(gradient.nbytes for gradient in gradients if gradient and gradient.shares < 0)
    # A kernel may copy each operand and result into a layout of its own.
    doubt = sum(outgoing)
    if facts.saves:
        doubt += sum(incoming) + sum(save.nbytes for save in facts.saves) + hidden
    return NodeCost(gradients, new, doubt, incoming)
