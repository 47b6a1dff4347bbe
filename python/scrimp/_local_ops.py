"""The compiled ops that end a round of local steps. They follow the conventions of `_ops`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from scrimp import _ops


def encode_delta(call: _ops.EncodeCall, anchors: list[Tensor], codec: str) -> None:
    """`_ops.encode` of the weights in `call.inputs`, less their anchors rounded to their dtype."""
    if call.inputs:
        tensors = call.inputs, anchors, call.residuals, call.packets
        settings = call.scale, call.share, call.seed, call.keys, call.starts
        _ops._call("encode_delta", *tensors, codec, *settings, *call.rows[:2])


@dataclass(frozen=True)
class OuterRule:
    """Nesterov's momentum, as torch's SGD has it. `state_bits` is the momentum's width."""

    lr: float
    momentum: float
    state_bits: int = 32


def outer_step(
    rule: OuterRule,
    packets: list[Tensor],
    codec: str,
    anchors: list[Tensor],
    momenta: list[Tensor],
    weights: list[Tensor],
    sent: Sequence[Tensor] = (),
    *,
    step: int = 0,
    keys: list[int] | None = None,
    starts: list[int] | None = None,
    rows: _ops.Rows = _ops.NO_ROWS,
) -> None:
    """Steps each anchor along its decoded packet, and sets the weights to it.

    Given the weights as they were `sent`, it adds what they have moved since.
    """
    if weights:
        arrays = anchors, momenta, rule.state_bits, weights, list(sent)
        places = keys or [0] * len(weights), starts or [0] * len(weights), *rows[:2]
        _ops._call("outer_step", packets, codec, *arrays, rule.lr, rule.momentum, step, *places)
        _ops._mark_changed(weights)
