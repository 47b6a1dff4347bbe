"""When the stages of a sharded step run: all inside `step()`, partly before it, or partly after.

              backward         step()                          next forward and backward   step()
Blocking      ............     vote  send  reduce  apply
Overlap       ...send.send     vote        reduce  apply
DoubleBuffer  ............     vote  send                      reduce                      apply
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scrimp import _torch_private
from scrimp._hooks import claim_gradient
from scrimp._torch_private.hooks import reconnect_accumulate_hooks
from scrimp.distributed._comm.background import Background
from scrimp.distributed._comm.mesh import Mesh
from scrimp.distributed._exchange.base import Exchange
from scrimp.distributed._exchange.table import ParamState


class Blocking:
    """Everything happens inside `step()`. The other timings change some of these methods."""

    is_late = False
    """Whether a step's update is applied by the next."""

    def __init__(self) -> None:
        self._is_paused = False

    def watch(self, entries: Iterable[ParamState]) -> None:
        """Is told of the parameters that take part, whenever those change."""

    def taken(self) -> Collection[int]:
        """The parameters whose gradients the backward has submitted."""
        return ()

    def end_backward(self, loss_scale: Tensor | None, has_scaler: bool) -> float | Tensor:
        """Returns what undoes the loss scale of the gradients that have yet to be sent."""
        return 1.0 if loss_scale is None else 1 / loss_scale.double().sum()

    def start(self, reduce: Callable[[], None]) -> None:
        reduce()

    def wait(self) -> None:
        """Orders later work after the `reduce` that was started. It needs no other rank's call."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Backwards inside this block only add to the gradients."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def follow_wrapper(self, is_paused: bool) -> None:
        """Is told whether an attached DDP wrapper's last forward ran under its `no_sync()`."""


class Overlap(Blocking):
    """Submits each gradient as soon as the backward has finished it.

    It owns the hooks, and a note of each gradient that it has submitted in this step, so that it
    can refuse a second backward or a later edit. `submit` returns whether it took the gradient.
    """

    def __init__(
        self, exchange: Exchange, submit: Callable[..., bool], scaler: Any, frees: bool
    ) -> None:
        super().__init__()
        self._exchange, mesh = exchange, exchange.mesh
        for axis in mesh.axes:
            if not axis.cuts_tensors:
                raise ValueError(
                    f"no DTensor lies along the mesh's dimension '{axis.name}', so it is a "
                    "pipeline, whose schedule edits gradients after overlap=True has sent them; "
                    "use double_buffer=True"
                )
        # Ranks send a bucket at different times, so others' collectives must not share its group.
        mesh.comm.isolate()
        self._submit, self._scaler, self._frees = weakref.WeakMethod(submit), scaler, frees
        self._claims: dict[int, tuple[Tensor, Callable[[], object]]] = {}
        self._taken: dict[int, tuple[Tensor, Tensor | None, int]] = {}
        self._scale, self._wrapper_is_paused = 1.0, False

    def watch(self, entries: Iterable[ParamState]) -> None:
        for entry in entries:
            number, param = entry.number, entry.param
            if number in self._claims and self._claims[number][0] is not param:
                self._claims.pop(number)[1]()
            if number not in self._claims and param.requires_grad:
                take = partial(Overlap._take, number=number)
                self._claims[number] = param, claim_gradient(param, self, take)

    def taken(self) -> Collection[int]:
        return self._taken

    @property
    def frees_gradients(self) -> bool:
        return self.waiting_bytes > 0 and not (self._is_paused or self._wrapper_is_paused)

    @property
    def waiting_bytes(self) -> int:
        """Zero where so many wait for their bucket that none should be counted as freed."""
        waiting, total = self._exchange.table.waiting_and_total_bytes()
        return max(waiting, 1) if self._frees and 4 * waiting <= total else 0

    def follow_wrapper(self, is_paused: bool) -> None:
        self._wrapper_is_paused = is_paused

    @torch.no_grad()
    def _take(self, param: Tensor, number: int) -> None:
        if number in self._taken:
            raise RuntimeError(
                f"parameter {number} got a second gradient before step(), and overlap=True has "
                "already sent the first. Call step() after each backward, and run all but the "
                "last of several backwards inside `with optimizer.no_sync():`"
            )
        gradient, submit = param.grad, self._submit()
        is_paused = self._is_paused or self._wrapper_is_paused
        # A gradient that cannot travel is left for step(), which raises on every rank.
        if is_paused or submit is None or gradient is None or gradient.is_sparse:
            return
        if not self._taken and self._scaler is not None:
            self._scale = 1 / self._scaler.get_scale()
        if submit(number, param, gradient, self._scale):
            if self._frees:
                param.grad = None
            self._taken[number] = param, param.grad, _torch_private.version(gradient)

    def end_backward(self, loss_scale: Tensor | None, has_scaler: bool) -> float | Tensor:
        """Raises if what was sent is not what the step is meant to use."""
        taken, self._taken = self._taken, {}
        for number in self._claims.keys() - taken.keys():
            reconnect_accumulate_hooks(self._claims[number][0])
        if taken and has_scaler and self._scaler is None:
            raise RuntimeError(
                "overlap=True sent gradients before it could know their loss scale; pass the "
                "GradScaler as grad_scaler="
            )
        for number, (param, gradient, version) in taken.items():
            # A scaler's search for infs counts as an edit, though it changes nothing that matters.
            is_edited = gradient is not None and _torch_private.version(gradient) != version
            if param.grad is not gradient or (is_edited and self._scaler is None):
                raise RuntimeError(
                    f"the gradient of parameter {number} was changed after overlap=True had sent "
                    "it. Clip with max_grad_norm=, or drop overlap"
                )
        # After the scaler's unscale_(), the gradients that have not left have no scale any more.
        if not taken or (has_scaler and loss_scale is None):
            return super().end_backward(loss_scale, has_scaler)
        return self._scale


class DoubleBuffer(Blocking):
    """Runs the owner's stage while the next batch is computed, on connections of its own."""

    is_late = True

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._background = Background(mesh.comm)
        for comm in mesh.comms:
            # The thread must start no collective of NCCL's, even for the norm of a divided model.
            comm.isolate("gloo" if self._background.has_thread and comm.waits_on_stream else None)

    def start(self, reduce: Callable[[], None]) -> None:
        self._background.start(reduce)

    def wait(self) -> None:
        self._background.wait()


def check_timing(overlap: bool, double_buffer: bool, frees: bool, grad_scaler: Any) -> None:
    if overlap and double_buffer:
        raise ValueError(
            "got overlap=True and double_buffer=True, but during the backward the last batch is "
            "still travelling; drop overlap, since double buffering hides the whole exchange"
        )
    if frees and not overlap:
        raise ValueError("free_gradients=True frees them during the backward; add overlap=True")
    if frees and grad_scaler is not None:
        raise ValueError("a GradScaler has to see the gradients; drop free_gradients=True")
