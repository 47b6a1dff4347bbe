"""Grows the batch as far as the model bears, as Seide et al. do. Larger batches exchange less."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from scrimp._numbers import whole_numbers
from scrimp._torch_private import parallel as _private
from scrimp._wrappers import live_modules, watch_wrappers, wrappers_in
from scrimp.distributed._comm.communicator import Communicator, NullCommunicator, agree
from scrimp.distributed._comm.mesh import communicator_for
from scrimp.distributed._exchange.table import local_part
from scrimp.distributed._sharded.optimizer import ShardedOptimizer
from scrimp.distributed._tuning.scaling import LinearScaling
from scrimp.distributed._tuning.snapshot import (
    Snapshot,
    require_restorable,
    without_ddp,
)
from scrimp.optim._checkpoint import StateDict

_FAILURES = ("out of memory", "not finite")


@dataclass(frozen=True)
class Trial:
    """How one batch size did in `AutoBatchSize.search`. It is the same on every rank.

    Attributes:
        size: the rows of each rank's batch.
        loss: the mean over the ranks, or inf after a failure.
        steps: the steps that it took.
        failure: `"out of memory"` or `"not finite"` if it failed on any rank, or else None.
    """

    size: int
    loss: float
    steps: int
    failure: str | None = None


class AutoBatchSize:
    """A batch size that `search` raises now and then, with a learning rate that follows it.

    Sizes are rows on each rank. It works in one process, under DDP and FSDP2, and with
    `ShardedOptimizer`. `step_in_backward` and DDP's `static_graph` are refused. Schedule the
    learning rate by the rows seen, since the number of steps is no longer known.

    FSDP, tensor parallelism and pipelines communicate inside the backward. If only some of their
    ranks run out of memory in a trial, the others wait for the process group's timeout, so set
    `largest` there.

    Args:
        model: the model, in its DDP wrapper if it has one.
        optimizer: its learning rate is the one that was tuned for `size`.
        size: the size to start from.
        largest: no size beyond this is tried.
        growth: each size tried is this many times the one before.
        most_growth: one search multiplies the size by at most this.
        multiple_of: sizes tried are multiples of this.
        margin: how much a size may raise the loss, as a share of it.
        warmup_steps: the steps over which the learning rate climbs after a rise, in trials too.
        power: the rate grows with the size to this power, as under `LinearScaling`.
        also_restore: whatever else a trial changes: a `GradScaler`, a `torch.Generator`, or any
            object with `state_dict` and `load_state_dict`.
        process_group: the ranks that must agree; by default, all.

    Attributes:
        trials: a `Trial` for each size of the last search, from the size that it started at.
        scaling: the `LinearScaling` that adjusts the learning rate.
    """

    # A pickle from the first release lacks this. It could be made only in a lone process.
    _comm: Communicator = NullCommunicator(torch.device("cpu"))

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        size: int,
        *,
        largest: int | None = None,
        growth: float = math.sqrt(2),
        most_growth: float = 2.0,
        multiple_of: int = 1,
        margin: float = 0.01,
        warmup_steps: int = 10,
        power: float = 1.0,
        also_restore: Iterable[Any] = (),
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._model, self._optimizer, self._others = model, optimizer, list(also_restore)
        first = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        device = torch.device("cpu") if first is None else first.device
        self._comm = communicator_for(process_group, device, or_alone=True)
        self._largest, self._growth, self._most_growth = largest, growth, most_growth
        self._multiple, self._margin = multiple_of, margin
        self.trials: list[Trial] = []
        options = f"{size=}, {largest=}, {growth=}, {most_growth=}, {multiple_of=}, {margin=}"
        with ExitStack() as on_failure:
            with self._comm.agreeing(f"{options}, {warmup_steps=} and {power=}"):
                whole_numbers(1, size=size, multiple_of=multiple_of)
                whole_numbers(size, largest=size if largest is None else largest)
                self._check_options()
                self.scaling = LinearScaling(
                    optimizer, size, warmup_steps=warmup_steps, power=power
                )
                on_failure.callback(self.scaling.remove)
            on_failure.pop_all()

    @property
    def size(self) -> int:
        """The rows of each rank's batch."""
        return self.scaling.size

    @property
    def rows_needed(self) -> int:
        """The rows that `search` needs, for twice the warm-up's steps at its largest size."""
        return max([self.size, *self._candidates()]) * max(2 * self.scaling.warmup_steps, 2)

    def search(
        self,
        backward: Callable[[Any], Any],
        data: Any,
        *,
        update: Callable[[], object] | None = None,
        evaluate: Callable[[], Any] | None = None,
    ) -> int:
        """Trains on `data` at this and larger sizes, and keeps the largest that does no harm.

        Every rank must call it, between steps. Each trial starts from the same state, of which a
        copy is kept on the host. Afterwards the weights, buffers, gradients, modes, optimizer,
        residuals, any update in flight, and the generators of torch, Python and NumPy are exactly
        as they were.

        A size that gives an inf or NaN, or runs out of memory, on any rank is too large, and larger
        ones are not tried. Any other error is raised on every rank, with the state restored.

        Args:
            backward: runs the forward and backward of a batch, and returns its mean loss. Ranks
                that have no loss, as in a pipeline, return None.
            data: this rank's rows, at least `rows_needed` of them. Batches are its slices. More
                rows make the choice surer.
            update: is called in place of `optimizer.step()`, such as to clip or to use a scaler.
            evaluate: returns the loss to compare after each trial. By default that is the mean of
                the batches' losses, each taken before the model learned from it.

        Returns:
            The new size.
        """
        sizes, self.trials = self._candidates(), []
        agree([self._comm], [f"a batch size of {self.size}"])
        if not sizes:
            return self.size
        with self._comm.agreeing() as facts:
            if len(data) < self.rows_needed:
                raise ValueError(
                    f"data has {len(data)} rows, but trying sizes up to {sizes[-1]} "
                    f"needs {self.rows_needed}; pass more, or lower largest or warmup_steps"
                )
            facts += [f"{len(data)} rows", f"evaluate={evaluate is not None}"]
            self._require_visible_wrappers()
            snapshot = Snapshot(self._model, [self.scaling, self._optimizer, *self._others])
        has_scaler = any(isinstance(held, torch.amp.GradScaler) for held in self._others)
        step = update or self._optimizer.step
        runner = _TrialRunner(
            self._model, self._optimizer, self._comm, backward, step, evaluate, has_scaler
        )
        for size in [self.size, *sizes]:
            self.trials.append(self._try(runner, snapshot, data, size))
            if self.trials[-1].failure:
                break
        self.scaling.resize(self._chosen())
        return self.size

    def state_dict(self) -> StateDict:
        """The size and the progress of the warm-up, which are the same on every rank."""
        return self.scaling.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Restores the size and the warm-up from what `state_dict()` returned."""
        self.scaling.load_state_dict(state_dict)

    def _try(self, runner: "_TrialRunner", snapshot: Snapshot, data: Any, size: int) -> Trial:
        try:
            self.scaling.resize(size)
            with torch.enable_grad():
                return runner.run(data, size)
        finally:
            self.scaling._unscale()
            snapshot.restore()

    def _chosen(self) -> int:
        first = self.trials[0]
        if first.failure:
            message = f"the batch size stays {first.size}: even that trial was {first.failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return first.size
        limit = first.loss + self._margin * abs(first.loss)
        return max(trial.size for trial in self.trials if trial.loss <= limit)

    def _candidates(self) -> list[int]:
        limit = int(min(self.size * self._most_growth, self._largest or math.inf))
        limit -= limit % self._multiple
        sizes, size = [], float(self.size)
        while size < limit:
            size *= self._growth
            sizes.append(min(round(size / self._multiple) * self._multiple, limit))
        return sorted({size for size in sizes if size > self.size})

    def _check_options(self) -> None:
        if not isinstance(self._model, nn.Module) or not isinstance(self._optimizer, Optimizer):
            raise TypeError(
                f"got a {type(self._model).__name__} and a {type(self._optimizer).__name__}; pass "
                "the model and then its optimizer"
            )
        for name, value in {"growth": self._growth, "most_growth": self._most_growth}.items():
            if not (isinstance(value, int | float) and 1.01 <= value < math.inf):
                raise ValueError(f"{name} is {value!r}, but must be a number from 1.01 up")
        if not (isinstance(self._margin, int | float) and 0 <= self._margin < math.inf):
            raise ValueError(f"margin is {self._margin!r}, but must be a share from 0 up")
        for held in self._others:
            require_restorable(held)
        known = [self._model, *(held for held in self._others if isinstance(held, nn.Module))]
        restored = {id(param) for module in known for param in module.parameters()}
        for group in self._optimizer.param_groups:
            if group.get("step_in_backward"):
                raise ValueError("a trial must see the loss before it steps; drop step_in_backward")
            if any(id(param) not in restored for param in group["params"]):
                raise ValueError(
                    "the optimizer has parameters that are not the model's, so they would not be "
                    "restored; pass their module in also_restore"
                )

    def _require_visible_wrappers(self) -> None:
        if isinstance(self._optimizer, ShardedOptimizer):
            return
        watch = watch_wrappers(live_modules())
        if watch.around(map(id, self._model.parameters()), ignored=wrappers_in(self._model)):
            raise ValueError("the model has a DistributedDataParallel wrapper; pass the wrapper")


class _TooLargeError(Exception):
    """Raised on all ranks at once."""


@dataclass
class _TrialRunner:
    """Trains on a stretch of data at one batch size. What stops one rank stops all of them."""

    model: nn.Module
    optimizer: Optimizer
    comm: Communicator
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
        flags, *_ = agree([self.comm], [], error, flags)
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
        sums = torch.tensor([total, rows], dtype=torch.float64, device=self.comm.control_device)
        total, rows = self.comm.all_reduce(sums).tolist()
        if not rows:
            raise ValueError("no rank gave a loss; return it from backward(batch), or evaluate()")
        return float(total / rows)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    is_told = any(text in str(error) for text in ("can't allocate memory", "out of memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and is_told
    )
