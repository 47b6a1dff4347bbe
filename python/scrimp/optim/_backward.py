"""Steps each parameter as soon as the backward has finished its gradient."""

import weakref
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scrimp._hooks import claim_gradient, find_wrappers, wrappers_of
from scrimp.optim._batch import Batch

if TYPE_CHECKING:
    from scrimp.optim._optimizer import FusedOptimizer


class BackwardStepper:
    """Owned by one optimizer. When that is dropped, its hooks go with it."""

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._watched: set[int] = set()
        self._stepped: dict[int, Tensor] = {}
        self._has_looked_for_ddp = False
        self.is_paused = False

    def watch_new_parameters(self) -> None:
        """Hooks the parameters whose groups now ask for it, those just unfrozen included."""
        first_key = 0
        for number, group in enumerate(self._optimizer.param_groups):
            if group["step_in_backward"]:
                for key, param in enumerate(group["params"], first_key):
                    if param.requires_grad and id(param) not in self._watched:
                        if not self._watched:
                            find_wrappers()
                        self._watched.add(id(param))
                        claim_gradient(
                            param, self, partial(BackwardStepper.step, group_number=number, key=key)
                        )
            first_key += len(group["params"])

    @torch.no_grad()
    def step(self, param: Tensor, group_number: int, key: int) -> None:
        optimizer = self._optimizer
        # By number, since load_state_dict replaces the groups.
        group = optimizer.param_groups[group_number]
        if self.is_paused or not group["step_in_backward"] or param.grad is None:
            return
        if key in self._stepped:
            raise RuntimeError(
                f"parameter {key} got a second gradient before step(), and step_in_backward=True "
                "has already applied the first. Call step() after each backward, and run all but "
                "the last of several backwards inside `with optimizer.accumulate():`"
            )
        if group["max_grad_norm"] is not None:
            optimizer.rule.check(group)
        if not self._has_looked_for_ddp:
            self._refuse_ddp()
            self._has_looked_for_ddp = True
        batch = Batch(optimizer.rule, group, param.get_device())
        batch.add([(key, param)], optimizer.state)
        batch.run()
        param.grad = None
        self._stepped[key] = param

    def finish(self, *, has_loss_scale: bool) -> None:
        """Ends the iteration. Raises if the steps already taken were not what was meant."""
        stepped, self._stepped = self._stepped, {}
        if stepped and has_loss_scale:
            raise RuntimeError(
                "step_in_backward=True cannot work with a GradScaler: this backward has applied "
                "scaled gradients. Restore the weights, and drop the option or use bfloat16"
            )
        for key, param in stepped.items():
            if param.grad is not None:
                raise RuntimeError(
                    f"parameter {key} was given a gradient after step_in_backward=True had stepped "
                    "it. Gradients cannot be edited or reduced with that option; drop it"
                )

    def _refuse_ddp(self) -> None:
        if wrappers_of(self._watched):
            raise RuntimeError(
                "step_in_backward=True would step before DistributedDataParallel has averaged "
                "the gradients; drop the option, or use FSDP2"
            )
