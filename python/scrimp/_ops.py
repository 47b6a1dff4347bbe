"""The compiled ops, with types. Each takes contiguous tensors on one device and writes in place.

Random rounding is a function of a tensor's key, the step, and an element's index counted from the
tensor's `start`. An optional list is left out by passing it empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# After torch, whose libraries it links.
from scrimp import _C as extension

__all__ = ["extension"]

BLOCK = 256
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

library: Any = torch.ops.scrimp


def _check_devices(*arguments: Any) -> None:
    # One meta tensor sends a whole call here, where it would do nothing and say nothing.
    values = (v for a in arguments for v in (a if isinstance(a, list) else [a]))
    devices = {str(value.device) for value in values if isinstance(value, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"got tensors on {sorted(devices)}; move them to one device")


for _name in (
    "encode",
    "decode",
    "decode_add",
    "step",
    "owner_step",
    "convert_state",
    "sum_squares",
):
    torch.library.register_fake(f"scrimp::{_name}", _check_devices)


def _mark_changed(tensors: Sequence[Tensor]) -> None:
    # Stable-ABI ops leave version counters alone, so a stale backward would go unnoticed.
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def block_count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


@dataclass
class EncodeCall:
    """packet = encode(input * scale + residual * share); the residual keeps what is not sent."""

    inputs: list[Tensor]
    residuals: list[Tensor]
    packets: list[Tensor]
    scale: float = 1.0
    share: float = 1.0
    seed: int = 0
    keys: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.keys = self.keys or list(range(len(self.inputs)))
        self.starts = self.starts or [0] * len(self.inputs)


def encode(call: EncodeCall, codec: str) -> None:
    if call.inputs:
        tensors = call.inputs, call.residuals, call.packets
        library.encode(*tensors, codec, call.scale, call.share, call.seed, call.keys, call.starts)
        _mark_changed(call.residuals)


def decode(packets: list[Tensor], outputs: list[Tensor], codec: str) -> None:
    """output = the decoded packet, or the mean of a matrix with a packet in each row."""
    if outputs:
        library.decode(packets, outputs, codec)
        _mark_changed(outputs)


def decode_add(
    packets: list[Tensor],
    weights: list[Tensor],
    codec: str,
    *,
    keep: float = 1.0,
    stochastic: bool = False,
    step: int = 0,
    keys: list[int] | None = None,
    starts: list[int] | None = None,
) -> None:
    """weight = weight * keep + the decoded packet."""
    if weights:
        zeros = [0] * len(weights)
        library.decode_add(
            packets, weights, codec, keep, stochastic, step, keys or zeros, starts or zeros
        )
        _mark_changed(weights)


@dataclass
class RuleCall:
    """What both steps take. `hyper` is in the order of csrc/optim/jobs.h."""

    rule: str
    hyper: Sequence[float | Tensor]
    state_bits: int = 32
    weights: list[Tensor] = field(default_factory=list)
    state: tuple[list[Tensor], ...] = field(default_factory=lambda: ([], [], []))
    keys: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)

    def arguments(self, hyper: list[float]) -> tuple[Any, ...]:
        return self.rule, hyper, self.weights, *self.state, self.state_bits, self.keys, self.starts


def step(
    call: RuleCall,
    gradients: list[Tensor],
    counters: list[Tensor],
    *,
    stochastic: bool = True,
    grad_norm: Tensor | None = None,
    loss_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Counts a step in each fp32 counter and updates weights and state, unless `found_inf`."""
    if not call.weights:
        return
    device = call.weights[0].device
    hyper, live, slots = [], [], []
    for slot, value in enumerate(call.hyper):
        # The kernel reads a tensor where it lies, so the host need not wait for the device.
        if isinstance(value, Tensor) and (value.device == device or not value.is_cpu):
            is_readable = value.dtype in (torch.float32, torch.float64)
            live.append(value.to(device, value.dtype if is_readable else torch.float32))
            slots.append(slot)
            value = 0.0
        hyper.append(float(value))
    scalars = (None if t is None else t.to(device) for t in (grad_norm, loss_scale, found_inf))
    library.step(*call.arguments(hyper), gradients, counters, stochastic, live, slots, *scalars)
    _mark_changed(call.weights)


def owner_step(
    call: RuleCall,
    gradients: list[Tensor],
    gradient_codec: str,
    steps: list[int],
    residuals: list[Tensor],
    updates: list[Tensor],
    update_codec: str,
    *,
    scale: float = 1.0,
    share: float = 1.0,
) -> None:
    """Averages each matrix of packets, advances the state and encodes the update, in one pass.

    `scale` multiplies the mean. The weights are only read,
    and decoupled weight decay is left to `decode_add`.
    """
    if call.weights:
        arguments = call.arguments([float(value) for value in call.hyper])
        library.owner_step(
            *arguments,
            gradients,
            gradient_codec,
            steps,
            residuals,
            updates,
            update_codec,
            scale,
            share,
        )


def convert_state(
    source: Tensor, source_bits: int, target: Tensor, target_bits: int, size: int, signed: bool
) -> None:
    """Copies `size` elements of optimizer state from one width to another."""
    library.convert_state(source, source_bits, target, target_bits, size, signed, 0)


def sum_squares(inputs: list[Tensor], device: torch.device) -> Tensor:
    """The float64 sum of all the squares. Each square, and each 4,096 of them, is fp32."""
    total = torch.empty((), dtype=torch.float64, device=device)
    library.sum_squares(inputs, total)
    return total
