"""Grows the batch as far as the model bears, as Seide et al. do. Larger batches exchange less."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from scrimp._hooks import wrappers_of
from scrimp.distributed import _checks
from scrimp.distributed._agreement import agree
from scrimp.distributed._link import Link
from scrimp.distributed._scaling import LinearScaling
from scrimp.distributed._sharded import ShardedOptimizer
from scrimp.distributed._snapshot import Snapshot, require_restorable, wrappers_in
from scrimp.distributed._trial import Trainer, Trial
from scrimp.optim._checkpoint import StateDict


class AutoBatchSize:
    """A batch size that `search` raises now and then, with a learning rate that follows it.

    Sizes are rows on each rank. It works in one process, under DDP and with `ShardedOptimizer`.

    Args:
        model: with its DDP wrapper, if it has one.
        optimizer: whose learning rate was tuned for `size`.
        size: the size to start from.
        largest: no size beyond this is tried.
        growth: each size tried is this many times the one before.
        most_growth: one search multiplies the size by at most this.
        multiple_of: sizes tried are multiples of this.
        margin: how much a size may raise the loss, as a share of it.
        warmup_steps: `LinearScaling`'s.
        power: `LinearScaling`'s: 1 for the linear rule, 0.5 for the square root, 0 for none.
        also_restore: whatever else a trial changes, such as a GradScaler or a torch.Generator.
        process_group: the ranks that must agree; by default, all.
    """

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
        self._link = Link(process_group) if process_group or dist.is_initialized() else None
        self._largest, self._growth, self._most_growth = largest, growth, most_growth
        self._multiple, self._margin, error = multiple_of, margin, None
        self.trials: list[Trial] = []
        """Those of the last search. The first is at the size that it started from."""
        try:
            _checks.whole_numbers(1, size=size, multiple_of=multiple_of)
            _checks.whole_numbers(size, largest=size if largest is None else largest)
            self._check_options()
            self.scaling = LinearScaling(optimizer, size, warmup_steps=warmup_steps, power=power)
        except Exception as caught:
            error = caught
        options = f"{size=}, {largest=}, {growth=}, {most_growth=}, {multiple_of=}, {margin=}"
        try:
            self._agree([f"{options}, {warmup_steps=} and {power=}"], error)
        except Exception:
            if error is None:
                self.scaling.remove()
            raise

    @property
    def size(self) -> int:
        """The rows of each rank's batch."""
        return self.scaling.size

    @property
    def rows_needed(self) -> int:
        """The least data for `search`: its largest size takes twice the warm-up's steps."""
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

        Every rank must call it, between steps. It returns the new size, and leaves the weights,
        buffers, gradients, optimizer, residuals and random generators exactly as they were. A size
        that gives NaN or runs out of memory on any rank is too large.

        Args:
            backward: runs the forward and backward of a batch, and returns its mean loss. Ranks
                that have no loss, as in a pipeline, return None.
            data: this rank's rows, at least `rows_needed` of them. Batches are its slices.
            update: what follows the backward, if that is more than `optimizer.step()`.
            evaluate: returns the loss to compare after each trial. By default that is the mean of
                the batches' losses, each taken before the model learned from it.
        """
        error, facts, sizes, self.trials = None, [], self._candidates(), []
        self._agree([f"a batch size of {self.size}"], None)
        if not sizes:
            return self.size
        try:
            if len(data) < self.rows_needed:
                raise ValueError(
                    f"data has {len(data)} rows, but trying sizes up to {sizes[-1]} "
                    f"needs {self.rows_needed}; pass more, or lower largest or warmup_steps"
                )
            facts = [f"{len(data)} rows", f"evaluate={evaluate is not None}"]
            self._require_visible_wrappers()
            snapshot = Snapshot(self._model, [self.scaling, self._optimizer, *self._others])
        except Exception as caught:
            error = caught
        self._agree(facts, error)
        has_scaler = any(isinstance(held, torch.amp.GradScaler) for held in self._others)
        step = update or self._optimizer.step
        trainer = Trainer(
            self._model, self._optimizer, self._link, backward, step, evaluate, has_scaler
        )
        for size in [self.size, *sizes]:
            self.trials.append(self._try(trainer, snapshot, data, size))
            if self.trials[-1].failure:
                break
        self.scaling.resize(self._chosen())
        return self.size

    def state_dict(self) -> StateDict:
        """The size and the warm-up, the same on every rank."""
        return self.scaling.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Goes on from `state_dict()`."""
        self.scaling.load_state_dict(state_dict)

    def _try(self, trainer: Trainer, snapshot: Snapshot, data: Any, size: int) -> Trial:
        try:
            self.scaling.resize(size)
            with torch.enable_grad():
                return trainer.run(data, size)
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
        if self._link is None or isinstance(self._optimizer, ShardedOptimizer):
            return
        found = wrappers_of(set(map(id, self._model.parameters())))
        if not set(found) <= set(wrappers_in(self._model)):
            raise ValueError("the model has a DistributedDataParallel wrapper; pass the wrapper")

    def _agree(self, facts: list[str], error: Exception | None) -> None:
        if self._link is not None:
            agree(self._link, torch.device("cpu"), facts, error)
        elif error is not None:
            raise error
