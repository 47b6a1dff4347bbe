"""Makes the trace of a step that has never run, from steps with the same ops at other sizes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from scrimp.memory._planning.compact import Computed
from scrimp.memory._planning.mixture import Mixture
from scrimp.memory._profile.trace import (
    Edge,
    Gradient,
    NodeCost,
    OpCost,
    Rounding,
    Trace,
    TracedNode,
    TracedOp,
    Value,
)

Record = TypeVar("Record")


def outline(trace: Trace) -> int:
    """A hash of all in it that is not a size or a cost. Traces can be mixed if theirs are equal."""
    ops = tuple((*op.key, op.region) for op in trace.ops)
    values = tuple((value.op, value.dtype, value.overwrites) for value in trace.values)
    nodes = tuple(
        (node.name, node.stage, node.op, *node.root_slots, *(e and e[:2] for e in node.edges))
        for node in trace.nodes
    )
    saves = tuple(save[:2] for save in trace.saves)
    uses = tuple(map(frozenset, trace.uses))
    return hash((ops, values, nodes, saves, uses, frozenset(trace.roundings)))


def predict(traces: Sequence[Trace], mixture: Mixture) -> Trace:
    """`traces` are those of the mixture's sources. The result shares the first one's outline."""
    return _Predictor(mixture).trace(traces)


class _Predictor:
    """Each method takes one record from each source. Repeated layers are worked out once."""

    def __init__(self, mixture: Mixture) -> None:
        self._size: Callable[[tuple[int, ...]], int] = functools.cache(mixture.size)
        self._temporary = mixture.temporary
        self._costs: dict[tuple[int, ...], Any] = {}

    def trace(self, traces: Sequence[Trace]) -> Trace:
        def across(field: str) -> "zip[tuple[Any, ...]]":
            return zip(*(getattr(trace, field) for trace in traces), strict=True)

        roundings = {i: [trace.roundings[i] for trace in traces] for i in traces[0].roundings}
        return traces[0]._replace(
            ops=tuple(map(self._op, across("ops"))),
            values=tuple(map(self._value, across("values"))),
            released=tuple(map(max, across("released"))),
            roundings={
                index: Rounding(min(r.tolerance for r in each), self._field(each, "nbytes"))
                for index, each in roundings.items()
            },
            saves=tuple(
                (each[0][0], each[0][1], self._size(tuple(save[2] for save in each)))
                for each in across("saves")
            ),
            copied_state=self._temporary([trace.copied_state for trace in traces]),
            # Only a search reads the nodes, which are most of a trace.
            nodes=Computed(
                len(traces[0].nodes), lambda i: self._node([t.nodes[i] for t in traces])
            ),
            output_bytes=self._field(traces, "output_bytes"),
        )

    def _field(self, records: Sequence[Any], name: str) -> int:
        return self._size(tuple([getattr(record, name) for record in records]))

    def _once(self, make: Callable[..., Record], costs: Sequence[Any], *more: Any) -> Record | None:
        if not all(costs):
            return None
        if (key := tuple(map(id, costs))) not in self._costs:
            self._costs[key] = make(costs, *more)
        made: Record = self._costs[key]
        return made

    def _value(self, values: Sequence[Value]) -> Value:
        return values[0]._replace(nbytes=self._field(values, "nbytes"))

    def _op(self, ops: Sequence[TracedOp]) -> TracedOp:
        elements = self._field(ops, "elements")
        growth = elements / ops[0].elements if ops[0].elements else 1.0
        cost = self._once(self._op_cost, [op.cost for op in ops], growth)
        return ops[0]._replace(elements=elements, cost=cost)

    def _op_cost(self, costs: Sequence[OpCost], growth: float) -> OpCost:
        """Times are too noisy to mix, so they grow with the operands or the results."""
        outputs = self._field(costs, "output_bytes")
        return dataclasses.replace(
            costs[0],
            output_bytes=outputs,
            scratch=self._temporary([cost.scratch for cost in costs]),
            is_measured=all(cost.is_measured for cost in costs),
            seconds=costs[0].seconds * _growth(costs[0].output_bytes, outputs, growth),
        )

    def _node(self, nodes: Sequence[TracedNode]) -> TracedNode:
        edges = [self._edge(each) for each in zip(*(node.edges for node in nodes), strict=True)]
        cost = self._once(self._node_cost, [node.cost for node in nodes])
        return nodes[0]._replace(edges=edges, cost=cost)

    def _edge(self, edges: Sequence[Edge | None]) -> Edge | None:
        return edges[0] and Edge(*edges[0][:2], self._field(edges, "nbytes"))

    def _node_cost(self, costs: Sequence[NodeCost]) -> NodeCost:
        incoming = list(map(self._size, zip(*(cost.incoming for cost in costs), strict=True)))
        gradients = zip(*(cost.gradients for cost in costs), strict=True)
        return NodeCost(
            list(map(self._gradient, gradients)),
            self._temporary([cost.extra for cost in costs]),
            self._temporary([cost.uncertainty for cost in costs]),
            incoming,
            all(cost.is_measured for cost in costs),
            costs[0].seconds * _growth(sum(costs[0].incoming), sum(incoming), 1.0),
        )

    def _gradient(self, gradients: Sequence[Gradient | None]) -> Gradient | None:
        """One that is a view at some sizes and a copy at others is taken to be a copy."""
        given = [gradient for gradient in gradients if gradient is not None]
        nbytes = self._size(tuple(gradient.nbytes if gradient else 0 for gradient in gradients))
        return min(given, key=lambda each: each.shares)._replace(nbytes=nbytes) if given else None


def _growth(old: int, new: int, otherwise: float) -> float:
    return new / old if old and new != old else otherwise
