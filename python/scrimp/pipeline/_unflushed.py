"""The schedules that never flush: the next batch enters while the last is still on its way back.

Both run 1F1B without end. A stage's backwards lag behind its forwards by one micro-batch for each
later stage, so it takes a batch's optimizer step during a later call of `step`. They differ in
which weights the micro-batches see that are in flight at that moment.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from scrimp._layout import is_plain
from scrimp._numbers import whole_numbers
from scrimp._torch_private import pipelining as _private
from scrimp._torch_private import recording
from scrimp.distributed import ShardedOptimizer
from scrimp.memory._fit._plan import has_plan
from scrimp.memory._saved.guards import Kept, View
from scrimp.pipeline._link import failing_together
from scrimp.pipeline._runner import Batch, LossFunction, Runner
from scrimp.pipeline._stage import Stage
from scrimp.pipeline._timetable import Timetable

FORMAT_VERSION = 1
_DRAWN_BATCHES = 2
# The share of PipeMare's average that is left after as many updates as the stage's delay.
_MEMORY = 0.135


class Unflushed(ABC):
    """Owns the counts of forwards, backwards and updates, and a tensor for each trained weight."""

    _kept: dict[str, Tensor]

    def __init__(
        self,
        stage: Stage,
        n_microbatches: int,
        optimizer: Optimizer,
        loss_fn: LossFunction,
        lr_scheduler: LRScheduler | None,
    ) -> None:
        whole_numbers(1, n_microbatches=n_microbatches)
        self._runner = Runner(stage, loss_fn, 1 / n_microbatches)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}; pass this stage's")
        if isinstance(optimizer, ShardedOptimizer) and optimizer._exchange.mesh.axes:
            raise ValueError(
                "the stages step at different times, so they cannot share a mesh; pass the group "
                "of this stage's replicas as process_group="
            )
        if stage._ties.trained():
            raise ValueError(
                "summing a tied weight's gradients would flush the pipeline in every step; untie "
                "or freeze the weight, or use Schedule1F1B or Chimera"
            )
        self._params = {n: p for n, p in stage.submod.named_parameters() if p.requires_grad}
        for name, param in self._params.items():
            if not is_plain(param):
                raise TypeError(
                    f"{name} is a {type(param).__name__}, but this schedule needs plain weights"
                )
        self.stages, self._count = [stage], n_microbatches
        self._optimizer, self._lr_scheduler = optimizer, lr_scheduler
        self._lag = stage.num_stages - 1 - stage.stage_index
        self.timetable = Timetable.one_f_one_b(
            stage.num_stages, max(_DRAWN_BATCHES * n_microbatches, stage.num_stages)
        )
        self._forwards = self._backwards = 0
        self._is_connected = False

    @property
    def updates(self) -> int:
        """How many optimizer steps this stage has taken."""
        return self._backwards // self._count

    def step(
        self, *args: Any, target: Any = None, losses: list[Tensor] | None = None, **kwargs: Any
    ) -> None:
        """Feeds one batch in, and steps and zeroes the optimizer whenever a batch is back.

        The first stage needs the inputs and the last the `target`. There `losses` is filled with
        each micro-batch's loss.
        """
        (stage,), found = self.stages, list[Tensor]()
        if not self._is_connected:
            _private.prepare(stage, self._count)
            self._optimizer.zero_grad()
            self._is_connected = True
        with failing_together(stage.group):
            self._runner.check(batch := Batch(args, kwargs, target, self._count))
            for part in range(self._count):
                with self._weights_for(self._forwards, is_forward=True):
                    self._runner.forward(self._forwards, batch, part, found)
                self._forwards += 1
                if self._forwards - self._backwards > self._lag:
                    self._backward()
        if losses is not None:
            losses[:] = found

    def drain(self) -> None:
        """Finishes all that is in flight. Call it on every rank to save, evaluate or end."""
        with failing_together(self.stages[0].group):
            while self._backwards < self._forwards:
                self._backward()

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the module and the optimizer, after `drain`."""
        self._require_drained("saving")
        return {**self._settings(), "updates": self.updates, "tensors": dict(self._kept)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what the same stage saved, or else raises and changes nothing."""
        self._require_drained("loading")
        for name, own in self._settings().items():
            if state_dict.get(name) != own:
                raise ValueError(
                    f"the saved {name} is {state_dict.get(name)!r}, but here it is {own!r}; load "
                    "what this stage saved, with the same schedule and release"
                )
        saved, kept = (
            {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            for tensors in (state_dict["tensors"], self._kept)
        )
        if saved != kept:
            raise ValueError(
                f"the checkpoint is of another module: {sorted(saved.items() ^ kept.items())[:4]} "
                "are in only one of the two"
            )
        self._forwards = self._backwards = int(state_dict["updates"]) * self._count
        for name, tensor in self._kept.items():
            tensor.copy_(state_dict["tensors"][name])

    @abstractmethod
    def _weights_for(
        self, microbatch: int, is_forward: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds its forward, or its backward."""

    @abstractmethod
    def _updating(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the optimizer's step."""

    def _backward(self) -> None:
        with self._weights_for(self._backwards, is_forward=False):
            self._runner.backward(self._backwards)
        if (self._backwards + 1) % self._count == 0:
            with recording.without_autocast(), torch.no_grad(), self._updating():
                self._optimizer.step()
            self._optimizer.zero_grad()
            if self._lr_scheduler is not None:
                self._lr_scheduler.step()
            # Autocast would go on using its copies of the old weights.
            torch.clear_autocast_cache()
        self._backwards += 1

    def _settings(self) -> dict[str, Any]:
        (stage,) = self.stages
        place = f"{stage.stage_index} of {stage.num_stages}"
        return {"format_version": FORMAT_VERSION, "schedule": type(self).__name__, "stage": place}

    def _require_drained(self, action: str) -> None:
        if waiting := self._forwards - self._backwards:
            raise RuntimeError(
                f"{waiting} micro-batches are in flight; call drain() on every rank before {action}"
            )


class PipeDream2BW(Unflushed):
    """Narayanan et al.'s schedule, which never flushes, and keeps two versions of the weights.

    A batch's forward and backward both use the weights from before the previous batch's update, so
    every gradient is exactly one step late. `drain` does not change the result. Between calls the
    module holds the newer version.

    Args:
        stage: this rank's stage.
        n_microbatches: in each batch. It must be at least the number of stages.
        optimizer: of this stage's parameters. The schedule steps and zeroes it, so you must not.
        loss_fn: takes a micro-batch's output and target. The gradient is that of the mean loss.
        lr_scheduler: stepped after each step of the optimizer.
    """

    def __init__(
        self,
        stage: Stage,
        n_microbatches: int,
        optimizer: Optimizer,
        loss_fn: LossFunction,
        *,
        lr_scheduler: LRScheduler | None = None,
    ) -> None:
        super().__init__(stage, n_microbatches, optimizer, loss_fn, lr_scheduler)
        if n_microbatches < stage.num_stages:
            raise ValueError(
                f"got {n_microbatches} micro-batches for {stage.num_stages} stages, but two "
                "versions of the weights need at least one for each; pass more, or use PipeMare"
            )
        self._kept = {name: param.detach().clone() for name, param in self._params.items()}

    @contextlib.contextmanager
    def _weights_for(self, microbatch: int, is_forward: bool) -> Iterator[None]:
        """The parameters themselves take the older values, so a loss or a rerun sees those too."""
        is_older = self.updates > max(0, microbatch // self._count - 1)
        with contextlib.ExitStack() as stack:
            if is_older:
                self._swap()
                stack.callback(self._swap)
            yield

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """The batch that used the older version is done, so the next version takes its memory."""
        for name, param in self._params.items():
            self._kept[name].copy_(param)
        self._swap()
        # The graphs in flight refer to the other memory, which the optimizer leaves alone.
        with _private.keeping_versions(self._params.values()):
            yield

    def _swap(self) -> None:
        for name, param in self._params.items():
            param.data, self._kept[name] = self._kept[name], param.data
        torch.clear_autocast_cache()


class PipeMare(Unflushed):
    """A schedule after Yang et al.'s idea, which never flushes and keeps one set of weights.

    A forward uses the latest weights. If they change before its backward, that guesses the old ones
    from a running average of the updates. A stage's delay is the number of later stages divided by
    `n_microbatches`. `drain` shortens the delay of the next few micro-batches. A checkpoint inside
    the stage recomputes with the latest weights, without the guess.

    The arguments are `PipeDream2BW`'s, but that any number of micro-batches will do, and:

    Args:
        annealing_steps: a stage whose delay is over one step starts with its learning rate divided
            by that delay, and reaches the full rate after this many updates.
    """

    def __init__(
        self,
        stage: Stage,
        n_microbatches: int,
        optimizer: Optimizer,
        loss_fn: LossFunction,
        *,
        lr_scheduler: LRScheduler | None = None,
        annealing_steps: int = 1000,
    ) -> None:
        super().__init__(stage, n_microbatches, optimizer, loss_fn, lr_scheduler)
        whole_numbers(1, annealing_steps=annealing_steps)
        self._annealing_steps, self._delay = annealing_steps, self._lag / n_microbatches
        self._kept = {
            name: torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
            for name, param in self._params.items()
            if self._lag
        }

    def _weights_for(
        self, microbatch: int, is_forward: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self._noting_weights() if is_forward else contextlib.nullcontext()

    @contextlib.contextmanager
    def _noting_weights(self) -> Iterator[None]:
        """Autograd saves a note of each view of a weight, in place of the view."""
        if has_plan(self.stages[0].submod) or recording.innermost_saved_hooks():
            raise RuntimeError(
                "PipeMare has to take the saved tensors itself, so it rules out memory.fit, "
                "offload_activations and compress_activations; use PipeDream2BW"
            )
        names = {_address(self._params[name]): name for name in self._kept}
        if len(names) < len(self._kept):
            raise RuntimeError(
                "PipeMare needs weights that share no memory, unlike an RNN's on a GPU; use "
                "PipeDream2BW"
            )
        then = self.updates

        def pack(tensor: Tensor) -> Kept | tuple[str, View]:
            name = names.get(_address(tensor)) if is_plain(tensor) else None
            return Kept(tensor) if name is None else (name, View.of(tensor))

        def unpack(saved: Kept | tuple[str, View]) -> Tensor:
            if isinstance(saved, Kept):
                return saved.unpack()
            name, view = saved
            weight = self._params[name].detach()
            if updates := self.updates - then:
                guess = torch.empty_like(weight).copy_(weight).sub_(self._kept[name], alpha=updates)
                view, weight = (
                    view._replace(offset=view.offset - int(weight.storage_offset())),
                    guess,
                )
            return view.over(weight.untyped_storage())

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        decay = _MEMORY ** (1 / self._delay) if self._delay else 0.0
        for name, change in self._kept.items():
            change.mul_(decay).sub_(self._params[name], alpha=1 - decay)
        divisor = max(1, self._delay) ** max(0, 1 - self.updates / self._annealing_steps)
        groups = self._optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] / divisor
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        for name, change in self._kept.items():
            change.add_(self._params[name], alpha=1 - decay)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
