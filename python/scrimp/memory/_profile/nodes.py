"""Reads the backward that is to come off autograd's graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import Node

from scrimp._torch_private import recording as _private
from scrimp.memory._profile.costs import Costs
from scrimp.memory._profile.trace import Edge, Gradient, NodeCost, OpCost, Sink, TracedNode


class Save(NamedTuple):
    sequence: int
    """Of the latest node at the time, which is the one that saves it."""
    nbytes: int
    value: int
    """-1 if the forward did not make it, or if nothing holds it any more."""


Origin = Sequence[tuple[int, OpCost]]
"""The index and cost of each forward op of one node. Only a custom function has several."""


def reachable(roots: Iterable[Node | None], first_sequence: int) -> dict[int, Node]:
    """The nodes that the forward made, by sequence number."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is None or node.name() == "torch::autograd::AccumulateGrad":
            continue
        if first_sequence <= (sequence := _private.sequence_number(node)) and sequence not in found:
            found[sequence] = node
            waiting += (target for target, _ in node.next_functions)
    return found


def survey(
    nodes: Mapping[int, Node],
    outputs: Sequence[Tensor],
    saves: Sequence[Save],
    origins: Mapping[int, Origin],
    costs: Costs,
) -> tuple[list[TracedNode], list[Sink], list[int], list[list[int]], int]:
    """The last five fields of a `Trace`."""
    owners = [_owner(save.sequence, nodes) for save in saves]
    saves_of: dict[int, list[Save]] = defaultdict(list)
    for save, owner in zip(saves, owners, strict=True):
        saves_of[owner].append(save)
    # The engine runs the latest node first.
    indices = {n: index for index, n in enumerate(sorted({*nodes, *owners}, reverse=True))}
    sinks: dict[Node, int] = {}

    def edge_to(target: Node, slot: int) -> Edge:
        is_ours = nodes.get(number := _private.sequence_number(target)) is target
        index = indices[number] if is_ours else ~sinks.setdefault(target, len(sinks))
        nbytes = _gradient_bytes(_private.gradient_metadata(target)[slot], costs.device)
        return Edge(index, slot, nbytes)

    edges = {
        number: [None if to is None else edge_to(to, slot) for to, slot in node.next_functions]
        for number, node in nodes.items()
    }
    # The outputs that nothing inside the step reads get their gradients from outside it.
    fed = {edge[:2] for each in edges.values() for edge in each if edge}
    roots: dict[int, list[int]] = defaultdict(list)
    output_bytes = 0
    for output in outputs:
        number = -1 if output.grad_fn is None else _private.sequence_number(output.grad_fn)
        if number in nodes and (root := (indices[number], output.output_nr)) not in fed:
            fed.add(root)
            roots[number].append(output.output_nr)
            output_bytes += output.numel() * output.itemsize

    traced: list[TracedNode] = []
    uses: list[list[int]] = [[]]
    for number in indices:
        used = {save.value for save in saves_of[number] if save.value >= 0}
        stage = len(uses) - (not used)
        uses += [list(used), []] if used else []
        if (node := nodes.get(number)) is None:
            traced.append(TracedNode(number, stage))
            continue
        origin = origins.get(number, ())
        op = origin[0][0] if origin else -1
        bare = TracedNode(number, stage, node.name(), op, None, edges[number], roots[number])
        traced.append(bare._replace(cost=_cost(bare, node, saves_of[number], origin, costs)))
    # One stage follows the last node's, whether that is odd or even.
    uses += [] if traced and traced[-1].stage % 2 else [[]]
    stages = [traced[indices[owner]].stage for owner in owners]
    return traced, [_sink(node) for node in sinks], stages, uses, output_bytes


def _sink(node: Any) -> Sink:
    leaf = getattr(node, "variable", None) if not isinstance(node, _private.CustomNode) else None
    if leaf is None:
        return Sink()
    return Sink(ref(leaf), leaf.layout is not torch.strided or leaf.is_contiguous())


def _owner(sequence: int, nodes: Mapping[int, Node]) -> int:
    # An in-place op on a view saves before and after its node is wrapped in another.
    if sequence not in nodes or nodes[sequence].name() == "AsStridedBackward0":
        for near in (sequence + 1, sequence - 1):
            if near in nodes and nodes[near].name() == "torch::autograd::CopySlices":
                return near
    return sequence


def _gradient_bytes(metadata: Any, device: torch.device) -> int:
    if metadata.is_nested_tensor or metadata.device != device:
        return 0
    return int(torch.Size(metadata.shape).numel() * metadata.dtype.itemsize)


def _cost(
    traced: TracedNode, node: Node, saves: Sequence[Save], origin: Origin, costs: Costs
) -> NodeCost:
    incoming = [_gradient_bytes(each, costs.device) for each in _private.gradient_metadata(node)]
    hidden = origin[0][1].unfolded_bytes if origin else 0
    if isinstance(node, _private.CustomNode):
        # It may run its forward again, as a reentrant checkpoint does.
        hidden = sum(cost.output_bytes for _, cost in origin)
    outgoing = tuple(edge and edge.nbytes for edge in traced.edges)
    saved = tuple(save.nbytes for save in saves)
    sizes = hidden, tuple(incoming), outgoing, saved, tuple(traced.root_slots)
    signature = traced.name, origin[0][1].signature if origin else None, sizes
    if (scratch := getattr(node, "scrimp_scratch", None)) is not None:
        return costs.lookup(signature, lambda: _declared(traced, node, incoming, scratch))
    return costs.lookup(signature, lambda: _guess(traced, incoming, saved, hidden))


def _declared(traced: TracedNode, node: Node, incoming: list[int], scratch: int) -> NodeCost:
    """Our own functions tell their temporaries, and the slot of a gradient that they pass on."""
    slot = getattr(node, "scrimp_passes_on", None)
    gradients = [
        edge and Gradient(edge.nbytes, ~index if slot is None else slot)
        for index, edge in enumerate(traced.edges)
    ]
    new = sum(gradient.nbytes for gradient in gradients if gradient and gradient.shares < 0)
    return NodeCost(gradients, new + scratch, 0, incoming)


def _guess(node: TracedNode, incoming: list[int], saved: Sequence[int], hidden: int) -> NodeCost:
    outgoing = [edge.nbytes for edge in node.edges if edge]
    may_pass_on = not saved and (len(outgoing) == 1 or node.name.startswith("AddBackward"))
    gradients = [
        edge
        and Gradient(edge.nbytes, 0 if may_pass_on and [edge.nbytes] == incoming else ~index, True)
        for index, edge in enumerate(node.edges)
    ]
    new = sum(gradient.nbytes for gradient in gradients if gradient and gradient.shares < 0)
    # A kernel may copy each operand and result into a layout of its own.
    uncertainty = sum(outgoing) + (sum(incoming) + sum(saved) + hidden if saved else 0)
    return NodeCost(gradients, new, uncertainty, incoming)
