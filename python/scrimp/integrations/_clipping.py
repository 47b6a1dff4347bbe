"""Turns a trainer's clipping into the optimizer's.

Under a ShardedOptimizer `p.grad` is one rank's own gradient, and the ranks' mean exists only inside
`step()`. So that is where it has to be clipped. A plain optimizer of ours also clips there where it
can, which saves a pass over the gradients.
"""

import math
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from scrimp._torch_private import version
from scrimp.distributed import ShardedOptimizer
from scrimp.integrations import _glue
from scrimp.optim._rule import Group


def clip_next_step(
    optimizers: Iterable[Optimizer],
    params: Iterable[Tensor],
    limit: float,
    norm_type: float = 2,
    *,
    is_final: bool = True,
) -> Tensor | None:
    """Returns the norm before clipping, which is NaN until that step has been taken.

    Returns None if the gradients are whole, and the trainer is to clip them in its own way. That
    is always so unless `is_final`, which says that no backward will add to them before the step.
    """
    chosen = {id(param): param for param in params}
    owners = _owners(optimizers, chosen)
    if not any(map(_glue.is_ours if is_final else _holds_own_gradients, owners)):
        return None
    groups = [g for g in owners[0].param_groups if any(id(p) in chosen for p in g["params"])]
    if obstacle := _obstacle(owners, groups, chosen, norm_type):
        if any(map(_holds_own_gradients, owners)):
            raise ValueError(obstacle)
        return None
    if owners[0] not in _clippings:
        _clippings[owners[0]] = _Clipping()
        owners[0].register_step_post_hook(_clippings[owners[0]].finish)
    return _clippings[owners[0]].begin(groups, limit)


def require_whole_gradients(optimizers: Iterable[Optimizer], params: Iterable[Tensor]) -> None:
    """Raises unless clipping these parameters' gradients by value would do what it says."""
    if any(map(_holds_own_gradients, _owners(optimizers, {id(p): p for p in params}))):
        raise ValueError(
            "clipping by value would clip each rank's own gradient, not their mean; clip by norm"
        )


def cancel(optimizer: Optimizer) -> None:
    """Forgets a clipping whose step was never taken."""
    if (stepper := _glue.stepper(optimizer)) in _clippings:
        _clippings[stepper].restore_groups()


def refuse_step_in_backward(optimizer: Optimizer, remedy: str) -> None:
    if _glue.steps_in_backward(optimizer):
        raise ValueError(
            "clipping needs every gradient before the first step, and step_in_backward=True steps "
            f"during the backward. Drop that option, or {remedy}"
        )


def _owners(optimizers: Iterable[Optimizer], chosen: dict[int, Tensor]) -> list[Optimizer]:
    steppers = map(_glue.stepper, optimizers)
    owners = [o for o in steppers if any(id(param) in chosen for param in _glue.params_of(o))]
    for owner in owners:
        groups = (g for g in owner.param_groups if g.get("step_in_backward"))
        if any(id(param) in chosen for group in groups for param in group["params"]):
            refuse_step_in_backward(owner, "do not clip")
    return owners


def _holds_own_gradients(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, ShardedOptimizer) and dist.get_world_size() > 1


def _obstacle(
    owners: list[Optimizer], groups: list[Group], chosen: dict[int, Tensor], norm_type: float
) -> str | None:
    """Why `max_grad_norm` on these groups would not be the clipping that was asked for."""
    if norm_type != 2 or len(owners) > 1:
        return (
            f"got norm_type={norm_type} over the parameters of {len(owners)} optimizers; scrimp "
            "clips by the 2-norm, for one optimizer at a time"
        )
    covered = {id(param): param for group in groups for param in group["params"]}
    if any(param.requires_grad for key, param in covered.items() if key not in chosen):
        return (
            "these parameters are part of a group of the optimizer's, and clipping goes by whole "
            "groups; give them a group of their own"
        )
    if any(param.grad is not None for key, param in chosen.items() if key not in covered):
        return "some of these parameters have gradients but no optimizer; leave them out"
    if any(group.get("differentiable") for group in groups):
        return "differentiable=True rules out clipping inside the step; drop it"
    clipping = {id(g) for g in owners[0].param_groups if g["max_grad_norm"] and g["params"]}
    if clipping and clipping != set(map(id, groups)):
        return (
            "this step already clips other groups, and it has one norm for all that it clips; "
            "clip them together, or give each set an optimizer of its own"
        )
    return None


class _Clipping:
    """Sets `max_grad_norm` for one step. A lower limit that a group already has stays."""

    def __init__(self) -> None:
        self.former: list[tuple[Group, float | None]] = []
        self._norm = torch.tensor(math.nan)

    def begin(self, groups: list[Group], limit: float) -> Tensor:
        for group in groups:
            self.former.append((group, group["max_grad_norm"]))
            group["max_grad_norm"] = min(float(limit), group["max_grad_norm"] or math.inf)
        return self._norm

    def restore_groups(self) -> None:
        while self.former:
            group, limit = self.former.pop()
            group["max_grad_norm"] = limit

    def finish(self, optimizer: Any, *_: object) -> None:
        self.restore_groups()
        if optimizer.grad_norm is not None:
            self._norm.data = optimizer.grad_norm
        self._norm = torch.tensor(math.nan)


_clippings: weakref.WeakKeyDictionary[Optimizer, _Clipping] = weakref.WeakKeyDictionary()


class GradientWatch:
    """Warns of a script that counts on DistributedDataParallel having averaged `p.grad`.

    It cannot raise, since scaling or masking a gradient gives the same result before the mean as
    after it, and from here those look like clipping.
    """

    def __init__(self) -> None:
        self._seen: dict[int, list[tuple[int, int] | None]] = {}

    def after_backward(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in filter(_holds_own_gradients, optimizers):
            seen = _gradient_versions(optimizer)
            is_clipped = optimizer in _clippings and _clippings[optimizer].former
            if is_clipped and seen != self._seen.get(id(optimizer), seen):
                warnings.warn(
                    "a backward followed the clipping, which scrimp does once, in step(), to the "
                    "sum of all backwards. Clip only after the last one",
                    stacklevel=3,
                )
            self._seen[id(optimizer)] = seen

    def forget(self, optimizer: Optimizer) -> None:
        """To be called after a step, since zeroing the gradients is an edit too."""
        self._seen.pop(id(optimizer), None)

    def check_each_step(self, optimizer: Optimizer) -> None:
        optimizer.register_step_pre_hook(lambda stepping, *_: self.check(stepping))
        optimizer.register_step_post_hook(lambda stepped, *_: self.forget(stepped))

    def check(self, optimizer: Optimizer) -> None:
        """To be called once all edits are done, and before the step."""
        seen = self._seen.get(id(optimizer))
        pairs = zip(seen, _gradient_versions(optimizer), strict=False) if seen else ()
        if any(then and now and then != now for then, now in pairs):
            warnings.warn(
                "gradients were edited after the backward, when each rank holds its own and not "
                "yet their mean. Scaling and masking work, but torch.nn.utils.clip_grad_norm_ "
                "does not: use accelerator.clip_grad_norm_ or self.clip_gradients",
                stacklevel=3,
            )


def _gradient_versions(optimizer: Optimizer) -> list[tuple[int, int] | None]:
    gradients = (param.grad for param in _glue.params_of(optimizer))
    return [None if g is None else (id(g), version(g)) for g in gradients]
