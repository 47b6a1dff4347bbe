"""Measures backward nodes: as they run, or beforehand on zeros if the budget is tight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scrimp import _torch_private
from scrimp._layout import element_span
from scrimp._torch_private import recording as _private
from scrimp.memory._fit._costs import Costs, Gradient
from scrimp.memory._fit._meter import Meter
from scrimp.memory._fit._nodes import NodeFacts
from scrimp.memory._fit._records import has_storage

Gradients = Sequence[Tensor | None]


def attach(node: Any, facts: NodeFacts, costs: Costs, prepare: Callable[[int], None]) -> None:
    """`prepare` makes a stage's tensors beforehand, so that its replays are not measured too."""
    meters: list[Meter] = []

    def before(_: Gradients) -> None:
        prepare(facts.stage)
        meters[:] = [Meter(costs.device)]

    def after(given: Gradients, taken: Gradients) -> None:
        _note(facts, costs, *meters.pop().stop(), given, taken)

    node.register_prehook(before)
    node.register_hook(after)


def rehearse(node: Any, facts: NodeFacts, costs: Costs) -> None:
    """Runs one of torch's own nodes by itself, which has no effect but to tell its cost."""
    try:
        taken = [
            torch.zeros(each.shape, dtype=each.dtype, device=each.device)
            for each in _private.gradient_metadata(node)
        ]
        meter = Meter(costs.device)
        try:
            given = node(*taken)
        finally:
            seconds, rise = meter.stop()
    except RuntimeError:
        return  # It does not take zeros, or the device is full. The guess stands.
    _note(facts, costs, seconds, rise, given if isinstance(given, tuple) else (given,), taken)
    if facts.cost is not None and facts.cost.is_measured:
        # The real gradients may have other strides, and be copied first.
        facts.cost.doubt = sum(facts.cost.incoming)


def _note(
    facts: NodeFacts,
    costs: Costs,
    seconds: float,
    rise: int | None,
    given: Gradients,
    taken: Gradients,
) -> None:
    cost = facts.cost
    assert cost is not None
    cost.seconds = seconds
    if rise is None:
        return
    if cost.doubt and not cost.is_measured:
        needed = max(0, rise - cost.extra) / cost.doubt
        costs.doubt_needed[facts.name] = max(needed, costs.doubt_needed.get(facts.name, 0))
    storages = {_identity(g): slot for slot, g in enumerate(taken) if g is not None}
    gradients: list[Gradient | None] = []
    for index, (gradient, edge) in enumerate(zip(given, facts.edges, strict=True)):
        if gradient is None or edge is None:
            gradients.append(None)
        elif gradient.is_sparse:
            gradients.append(Gradient(_private.sparse_bytes(gradient), ~index, is_sparse=True))
        elif not has_storage(gradient) or gradient.nbytes != edge.nbytes:
            # In a rehearsal, the engine has not yet summed or cast it.
            gradients.append(Gradient(edge.nbytes, ~index))
            rise += edge.nbytes
        else:
            shares = storages.setdefault(_identity(gradient), ~index)
            is_view = _torch_private.base(gradient) is not gradient
            gradients.append(
                Gradient(_held_bytes(gradient), shares, is_view, gradient.is_contiguous())
            )
    if not cost.is_measured or rise >= cost.extra:
        cost.gradients, cost.extra = gradients, rise
    cost.incoming = [
        _held_bytes(gradient) if gradient is not None and has_storage(gradient) and guess else guess
        for gradient, guess in zip(taken, cost.incoming, strict=True)
    ]
    cost.doubt, cost.is_measured = 0, True


def _identity(gradient: Tensor) -> int:
    return _private.storage_identity(gradient) if has_storage(gradient) else id(gradient)


def _held_bytes(gradient: Tensor) -> int:
    base = _torch_private.base(gradient)
    return len(element_span(base)) * base.itemsize if has_storage(base) else gradient.nbytes
