"""Trains on a stretch of data at one batch size. What stops one rank stops all of them."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from scrimp._torch_private import parallel as _private
from scrimp.distributed._agreement import agree
from scrimp.distributed._ledger import local_part
from scrimp.distributed._link import Link
from scrimp.distributed._sharded import ShardedOptimizer
from scrimp.distributed._snapshot import without_ddp, wrappers_in

_FAILURES = ("out of memory", "not finite")


@dataclass(frozen=True)
class Trial:
    """How one batch size did. It is the same on every rank."""

    size: int
    loss: float
    """The mean over the ranks, or inf after a failure."""
    steps: int
    """The exchanges that it took."""
    failure: str | None = None
    """What any rank was, if it failed: "out of memory" or "not finite"."""


class _TooLargeError(Exception):
    """Raised on all ranks at once."""


@dataclass
class Trainer:
    model: nn.Module
    optimizer: Optimizer
    link: Link | None
    backward: Callable[[Any], Any]
    update: Callable[[], object]
    evaluate: Callable[[], Any] | None
    expects_skips: bool
    """A GradScaler overflows now and then, whatever the batch size."""

    def run(self, data: Any, size: int) -> Trial:
        # Every size is scored on the same rows. Only `evaluate` would see what a short batch does.
        starts = range(0, len(data) - (size - 1 if self.evaluate else min(1, size - 1)), size)
        total, rows, steps, skips = 0.0, 0.0, 0, self._skips()
        try:
            for start in starts:
                loss = self._together(partial(self._learn, data, slice(start, start + size)))
                self._together(self._step)
                steps += 1
                if loss is not None:
                    count = min(size, len(data) - start)
                    total, rows = total + loss * count, rows + count
            self._together(lambda: self._finish(skips))
            if self.evaluate is not None:
                loss = self._together(torch.no_grad()(self.evaluate))
                total, rows = (0.0, 0) if loss is None else (loss, 1)
        except _TooLargeError as failure:
            return Trial(size, math.inf, steps, str(failure))
        return Trial(size, self._mean(total, rows), steps)

    def _together(self, work: Callable[[], Any]) -> float | None:
        """The loss that `work` returns, once every rank has come through."""
        loss, error, failure = None, None, None
        try:
            loss = work()
            loss = None if loss is None else float(loss.detach() if torch.is_tensor(loss) else loss)
            failure = None if loss is None or math.isfinite(loss) else "not finite"
        except FloatingPointError:
            failure = "not finite"
        except Exception as caught:
            failure, error = (
                ("out of memory", None) if _is_out_of_memory(caught) else (None, caught)
            )
        flags = bytes(failure == name for name in _FAILURES)
        if self.link is not None:
            flags = agree(self.link, self._device, [], error, flags)
        elif error is not None:
            raise error
        if any(flags):
            raise _TooLargeError(_FAILURES[flags.index(1)])
        return loss

    def _learn(self, data: Any, rows: slice) -> Any:
        self.model.zero_grad()
        self.optimizer.zero_grad()
        # A rank that runs out of memory must not leave the others waiting in a collective.
        optimizer = self.optimizer
        quiet = optimizer.no_sync() if isinstance(optimizer, ShardedOptimizer) else nullcontext()
        with quiet, without_ddp(self.model):
            loss = self.backward(data[rows])
        if all(param.grad is None for param in self.model.parameters()):
            raise ValueError("backward(batch) left no gradients; it must call loss.backward()")
        return loss

    def _step(self) -> None:
        for wrapper in wrappers_in(self.model):
            if not isinstance(self.optimizer, ShardedOptimizer):
                # A backward that adds nothing, so that the wrapper reduces what it held back.
                used = [param for param in wrapper.parameters() if param.grad is not None]
                nothing = torch.stack([param.sum().float() for param in used]).sum()
                _private.expect_backward(wrapper, nothing)
                nothing.backward(torch.zeros_like(nothing))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "every rank skipped a step")
            self.update()

    def _finish(self, skips: float) -> float:
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer.flush()
        is_finite = all(local_part(p).isfinite().all() for p in self.model.parameters())
        return 0.0 if is_finite and (self.expects_skips or self._skips() == skips) else math.nan

    def _skips(self) -> float:
        optimizer = self.optimizer
        return optimizer.stats()["skipped_steps"] if isinstance(optimizer, ShardedOptimizer) else 0

    def _mean(self, total: float, rows: float) -> float:
        if self.link is not None:
            total, rows = self.link.add_numbers([total, rows], self._device)
        if not rows:
            raise ValueError("no rank gave a loss; return it from backward(batch), or evaluate()")
        return total / rows

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    is_told = any(text in str(error) for text in ("can't allocate memory", "out of memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and is_told
    )
