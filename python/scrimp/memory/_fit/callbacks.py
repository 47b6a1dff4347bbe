"""What the native tape leaves to Python: rare kinds of operand, and the wording of errors.

csrc/bindings/tape/python.h looks up each name in `__all__`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from scrimp import _cuda, _torch_private
from scrimp._swap.tensor import is_offloaded
from scrimp._torch_private import recording as _private
from scrimp.memory._profile.trace import Value
from scrimp.memory._saved.checksum import Checksum
from scrimp.memory._saved.guards import NOTHING, Kept, blank, changed_saved
from scrimp.memory._saved.weights import is_weight

__all__ = [
    "NOTHING",
    "Checksum",
    "Kept",
    "Statistic",
    "Value",
    "blank",
    "changed_input",
    "changed_saved",
    "is_trusted",
    "is_weight",
    "random_state",
    "whole",
]


class Statistic(NamedTuple):
    """Stands for a running statistic, which a replay must not update again."""

    tensor: Tensor

    def for_replay(self, op: str) -> Tensor:
        return self.tensor.clone()


class _Whole(NamedTuple):
    tensor: Tensor
    version: int

    def for_replay(self, op: str) -> Tensor:
        if _torch_private.version(self.tensor) != self.version:
            raise changed_input(op, self.tensor.shape)
        return self.tensor.detach()


def whole(tensor: Tensor) -> _Whole | None:
    """Stands for an operand with no storage to refer to, if holding it costs no memory."""
    is_sparse_leaf = tensor.layout is not torch.strided and tensor.is_leaf
    is_free = is_sparse_leaf or is_offloaded(tensor) or _private.is_efficient_zero(tensor)
    if not is_free or tensor.is_inference():
        return None
    return _Whole(tensor, _torch_private.version(tensor))


def changed_input(op: str, shape: Sequence[int] | None = None) -> RuntimeError:
    which = "that the forward made" if shape is None else f"of shape {tuple(shape)}"
    return RuntimeError(
        f"a tensor {which} has been modified by an inplace operation since the forward read it, "
        f"and memory.fit needs it to run {op} again. Change it after the backward, or change a "
        "clone of it. That goes for changes through .data and NumPy too"
    )


def is_trusted(node: Node) -> bool:
    """These packages' custom functions hand an input back unchanged, to get a backward hook."""
    return type(node).__module__.startswith(("torch.nn.", "scrimp."))


def random_state(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[torch.Generator, torch.Generator]:
    """The generator that an op is about to draw from, and a copy of it."""
    generator = _generator((*args, *kwargs.values()), kwargs.get("device"))
    return generator, generator.clone_state()


def _generator(given: tuple[Any, ...], device: torch.device | None) -> torch.Generator:
    for argument in given:
        if torch.Generator in type(argument).__mro__:  # Its metaclass makes `isinstance` slow.
            return cast(torch.Generator, argument)
    device = device or next((a.device for a in given if isinstance(a, Tensor)), None)
    if device is None or not _cuda.is_gpu(device):
        return torch.default_generator
    return _cuda.default_generator(device)
