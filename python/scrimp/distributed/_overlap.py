"""Hands gradients to the exchange while the backward still runs."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from scrimp import _torch_private
from scrimp._hooks import claim_gradient
from scrimp.distributed._intake import Intake
from scrimp.optim import _shards


class Overlap:
    def __init__(self, intake: Intake, grad_scaler: Any, frees: bool) -> None:
        self._intake, self._scaler, self._frees = intake, grad_scaler, frees
        self._watched: set[int] = set()
        self._taken: dict[int, tuple[Tensor | None, int]] = {}
        self._scale = 1.0
        self.is_paused = self.wrapper_is_paused = False

    def watch_members(self) -> None:
        for number, member in self._intake.exchange.ledger.members.items():
            if number not in self._watched and member.param.requires_grad:
                self._watched.add(number)
                claim_gradient(member.param, self, partial(Overlap._take, number=number))

    @torch.no_grad()
    def _take(self, param: Tensor, number: int) -> None:
        if number in self._taken:
            raise RuntimeError(
                f"parameter {number} got a second gradient before step(), and overlap=True has "
                "already sent the first. Call step() after each backward, and run all but the "
                "last of several backwards inside `with optimizer.no_sync():`"
            )
        gradient = param.grad
        # A gradient that cannot travel is left for step(), which raises on every rank.
        if self.is_paused or self.wrapper_is_paused or gradient is None or gradient.is_sparse:
            return
        # Loading a checkpoint from when it was frozen makes it a late joiner again.
        if number not in self._intake.exchange.ledger.members:
            return
        self._intake.agree_on_layout()
        if not self._taken and self._scaler is not None:
            self._scale = 1 / self._scaler.get_scale()
        exchange = self._intake.exchange
        self._intake.take({number: _shards.local_gradient(param, gradient)}, self._scale)
        exchange.send_offered()
        if self._frees:
            param.grad = None
        self._taken[number] = param.grad, _torch_private.version(gradient)

    def finish(self, *, is_scaled: bool) -> None:
        """Ends the backward. Raises if what was sent is not what the step is meant to use."""
        taken, self._taken = self._taken, {}
        if taken and is_scaled and self._scaler is None:
            raise RuntimeError(
                "overlap=True sent gradients before it could know their loss scale; pass the "
                "GradScaler as grad_scaler="
            )
        members = self._intake.exchange.ledger.members
        for number, (gradient, version) in taken.items():
            # A scaler's search for infs counts as an edit, though it changes nothing that matters.
            is_edited = gradient is not None and _torch_private.version(gradient) != version
            if members[number].param.grad is not gradient or (is_edited and self._scaler is None):
                raise RuntimeError(
                    f"the gradient of parameter {number} was changed after overlap=True had sent "
                    "it. Clip with max_grad_norm=, or drop overlap"
                )


def silence(ddp_model: DistributedDataParallel, overlap: Overlap | None) -> None:
    """Runs each of the wrapper's forwards as under no_sync(), but keeps its buffers in step."""
    wanted_sync = True
    reference = None if overlap is None else weakref.ref(overlap)

    def before(wrapper: DistributedDataParallel, *_: object) -> None:
        nonlocal wanted_sync
        wanted_sync, wrapper.require_backward_grad_sync = wrapper.require_backward_grad_sync, False
        listener = reference and reference()
        if listener and torch.is_grad_enabled():
            listener.wrapper_is_paused = not wanted_sync

    def after(wrapper: DistributedDataParallel, *_: object) -> None:
        wrapper.require_backward_grad_sync = wanted_sync
        wrapper.require_forward_param_sync = wanted_sync and torch.is_grad_enabled()

    def refuse(state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        raise RuntimeError(
            "an attached wrapper began to reduce; call it as model(x), not forward(x)"
        )

    ddp_model.register_comm_hook(None, refuse)
    ddp_model.register_forward_pre_hook(before)
    ddp_model.register_forward_hook(after, always_call=True)
