"""Notices parameters of the model that no exchange covers, and that differ between the replicas."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from scrimp.distributed._comm.communicator import Communicator
from scrimp.optim import _shards

_SAMPLE = 1 << 16
_MOST_STEPS_BETWEEN_CHECKS = 1024


class DriftWatch:
    """Compares those parameters in steps 1, 2, 4, 8 and so on, and warns once if they differ.

    It only warns, since a program may keep some parameters different on purpose. The model is
    every module that holds one of the optimizer's parameters. All replicas must make each call.
    """

    def __init__(
        self, comm: Communicator, modules: Sequence[nn.Module], params: Sequence[Tensor]
    ) -> None:
        self._comm, self._is_needed, self._steps = comm, False, 0
        self._covered = set(map(id, params))
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        for module in modules if comm.size > 1 else ():
            # These are all the modules of the process, and some cannot list their parameters.
            with suppress(Exception):
                if not self._covered.isdisjoint(map(id, module.parameters())):
                    self._models.add(module)

    def cover(self, params: Sequence[Tensor]) -> None:
        """Is told of all the optimizer's parameters, whenever they change."""
        self._covered = set(map(id, params))
        _watches.add(self)
        self._is_needed = any(self._comm.gather(bool(self._models and self._others())))

    def check(self) -> None:
        self._steps += 1
        is_due = self._steps.bit_count() == 1 or self._steps % _MOST_STEPS_BETWEEN_CHECKS == 0
        if not (self._is_needed and is_due):
            return
        trained = {name: param for name, param in self._others().items() if param.requires_grad}
        first, *rest = self._comm.gather({name: _checksum(p) for name, p in trained.items()})
        differing = [
            name for name in first if any(r.get(name, first[name]) != first[name] for r in rest)
        ]
        if differing:
            self._is_needed = False
            warnings.warn(
                f"the replicas have drifted apart in {len(differing)} of the model's parameters, "
                f"such as {differing[0]}: no ShardedOptimizer holds those, so nothing averages "
                "their gradients. Add them to it or freeze them; for an optimizer that cannot be "
                "sharded, use DistributedDataParallel with scrimp.distributed.compress",
                RuntimeWarning,
                stacklevel=3,
            )

    def _others(self) -> dict[str, Tensor]:
        """The uncovered parameters, each by its name in the outermost module that holds it."""
        covered = set().union(*(watch._covered for watch in _watches))
        inner = {child for model in self._models for child in model.children()}
        return {
            f"{type(model).__name__}.{name}": param
            for model in self._models
            if model not in inner
            for name, param in model.named_parameters()
            if id(param) not in covered and _has_own_values(param)
        }


_watches: weakref.WeakSet[DriftWatch] = weakref.WeakSet()


def _has_own_values(param: Tensor) -> bool:
    """A DTensor is kept in step by whatever spread it."""
    is_empty = param.is_meta or nn.parameter.is_lazy(param)
    return not (is_empty or _shards.is_dtensor(param)) and param.layout == torch.strided


def _checksum(param: Tensor) -> int:
    """Of the bytes of a sample. A sum of floats would differ between processors."""
    flat = param.detach().flatten()
    return int(flat[:: len(flat) // _SAMPLE + 1].contiguous().view(torch.uint8).sum())
