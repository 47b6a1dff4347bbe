"""What every trainer needs done to its optimizer."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp._wrappers import wrappers_in
from scrimp.distributed import LocalSteps, ShardedOptimizer
from scrimp.distributed._local.inner import params_of as params_of
from scrimp.optim import FusedOptimizer


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    inner: Optimizer = optimizer
    return inner


def stepper(optimizer: Optimizer) -> Optimizer:
    """The one that reads the gradients."""
    inner: Optimizer = optimizer.inner if isinstance(optimizer, LocalSteps) else optimizer
    return inner


def has_rank_files(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, ShardedOptimizer | LocalSteps)


def is_ours(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, ShardedOptimizer | LocalSteps | FusedOptimizer)


def require_sharded(optimizer: Optimizer, world_size: int) -> None:
    """For a run without `local_steps=`."""
    if world_size > 1 and isinstance(optimizer, LocalSteps):
        raise TypeError(
            "the trainer would still send gradients in every step; give it the plain optimizer, "
            "and the arguments of LocalSteps as local_steps="
        )
    if world_size > 1 and not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            f"the optimizer is a {type(optimizer).__name__}, with which {world_size} ranks would "
            "send their gradients whole; use scrimp.distributed.ShardedOptimizer"
        )


def attach(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Silences each wrapper among `models` whose parameters a ShardedOptimizer trains."""
    wrappers = wrappers_in(*models)
    for optimizer in optimizers:
        if isinstance(optimizer, ShardedOptimizer):
            trained = set(map(id, params_of(optimizer)))
            for wrapper in wrappers:
                if any(id(param) in trained for param in wrapper.parameters()):
                    optimizer.attach(wrapper)


def flush(optimizers: Iterable[Optimizer], *, goes_on: bool = False) -> None:
    """Applies the updates that double buffering has on their way, and ends a round of local steps.

    That last is a collective, unless no step has been taken since the flush before. With
    `goes_on`, a site under a manager does not wait for the other sites to flush, so the run's last
    flush has to leave that out.
    """
    for optimizer in optimizers:
        is_in_round = isinstance(optimizer, LocalSteps) and optimizer._has_stepped
        if isinstance(optimizer, ShardedOptimizer) or is_in_round:
            with torch.inference_mode(False):
                ours: Any = optimizer
                ours._pause() if is_in_round and goes_on else ours.flush()


def flush_after_error(optimizers: Iterable[Optimizer]) -> None:
    """Only warns if that fails, as it may when a rank has died, so that the first error shows."""
    try:
        flush(map(stepper, optimizers))
    except Exception as error:
        warnings.warn(f"the weights lack the last update, which failed: {error}", stacklevel=2)


def steps_in_backward(optimizer: Optimizer) -> bool:
    return isinstance(stepper(optimizer), FusedOptimizer) and any(
        group["step_in_backward"] for group in optimizer.param_groups
    )


def refuse_loss_scaling(optimizer: Optimizer, scaler: Any) -> None:
    """The optimizer itself would notice only after it had applied scaled gradients."""
    if scaler is not None and scaler.is_enabled() and steps_in_backward(optimizer):
        raise ValueError(
            "step_in_backward=True would apply gradients that fp16's loss scale has multiplied; "
            "drop the option, or use bf16"
        )


@contextmanager
def accumulating(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Backwards inside this block only add to `p.grad`, for optimizers that act in the backward."""
    with ExitStack() as stack:
        for optimizer in map(stepper, optimizers):
            if isinstance(optimizer, FusedOptimizer):
                stack.enter_context(optimizer.accumulate())
            elif isinstance(optimizer, ShardedOptimizer):
                stack.enter_context(optimizer.no_sync())
        yield
