"""What every trainer needs done to its optimizer."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from scrimp.distributed import ShardedOptimizer
from scrimp.optim import FusedOptimizer
from scrimp.optim._rule import Group


def require_sharded(optimizer: Optimizer, world_size: int) -> None:
    if world_size > 1 and not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            f"the optimizer is a {type(optimizer).__name__}, with which {world_size} ranks would "
            "send their gradients whole; use scrimp.distributed.ShardedOptimizer"
        )


def attach(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Silences each wrapper among `models` whose parameters a ShardedOptimizer trains."""
    wrappers = [
        m for model in models for m in model.modules() if isinstance(m, DistributedDataParallel)
    ]
    for optimizer in optimizers:
        if isinstance(optimizer, ShardedOptimizer):
            trained = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for wrapper in wrappers:
                if any(id(param) in trained for param in wrapper.parameters()):
                    optimizer.attach(wrapper)


def clips_in_its_step(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, ShardedOptimizer | FusedOptimizer)


def clip_next_step(
    optimizer: Optimizer, limit: float, params: Iterable[Tensor] | None = None
) -> Tensor:
    """Returns the norm before clipping, which is NaN until that step has been taken."""
    groups = optimizer.param_groups
    if params is not None:
        chosen = set(map(id, params))
        groups = [g for g in groups if any(id(param) in chosen for param in g["params"])]
        if any(p.requires_grad and id(p) not in chosen for g in groups for p in g["params"]):
            raise ValueError(
                "these parameters are part of a group of the optimizer's, and clipping goes by "
                "whole groups; give them a group of their own"
            )
    if optimizer not in _clippings:
        _clippings[optimizer] = _Clipping()
        optimizer.register_step_post_hook(_clippings[optimizer].finish)
    return _clippings[optimizer].begin(groups, limit)


class _Clipping:
    """Sets `max_grad_norm` for one step."""

    def __init__(self) -> None:
        self._former: list[tuple[Group, float | None]] = []
        self._norm = torch.tensor(math.nan)

    def begin(self, groups: list[Group], limit: float) -> Tensor:
        for group in groups:
            self._former.append((group, group["max_grad_norm"]))
            group["max_grad_norm"] = float(limit)
        return self._norm

    def finish(self, optimizer: Any, *_: object) -> None:
        while self._former:
            group, limit = self._former.pop()
            group["max_grad_norm"] = limit
        if optimizer.grad_norm is not None:
            self._norm.data = optimizer.grad_norm
        self._norm = torch.tensor(math.nan)


_clippings: weakref.WeakKeyDictionary[Optimizer, _Clipping] = weakref.WeakKeyDictionary()
