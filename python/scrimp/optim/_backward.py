"""Steps each parameter as soon as the backward has finished its gradient."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from scrimp._hooks import claim_gradient
from scrimp._torch_private import version
from scrimp._torch_private.hooks import reconnect_accumulate_hooks
from scrimp._wrappers import WrapperWatch, live_modules, watch_wrappers
from scrimp.optim._batch import batches_for
from scrimp.optim._listed import lister_for
from scrimp.optim._rule import Group

if TYPE_CHECKING:
    from scrimp.optim._optimizer import FusedOptimizer


class _Position(NamedTuple):
    """Where a parameter stood in the optimizer when the groups were last read."""

    group_number: int
    key: int
    param: Tensor


class BackwardStepper:
    """Owned by one optimizer. When that is dropped, its hooks go with it.

    A parameter whose hook does not run keeps its gradient, and `step()` steps it as usual. That
    happens once to one that was just unfrozen, swapped or put in a group's list.
    """

    def __init__(self, optimizer: "FusedOptimizer") -> None:
        self._optimizer = weakref.proxy(optimizer)
        # All three are by the parameter's id. A claim holds its parameter, so that the id lasts.
        self._positions: dict[int, _Position] = {}
        self._claims: dict[int, tuple[Tensor, Callable[[], object]]] = {}
        self._stepped: dict[int, tuple[int, Tensor]] = {}
        self._options_used: dict[int, tuple[object, ...]] = {}
        self._wrappers: WrapperWatch | None = None
        self.is_paused, self.waiting_bytes = False, 0

    @property
    def frees_gradients(self) -> bool:
        return not self.is_paused

    def follow_groups(self) -> None:
        """Hooks the parameters whose groups now ask for it, and lets go of all others."""
        groups = self._optimizer.param_groups
        if not self._claims and not any(group["step_in_backward"] for group in groups):
            return
        self._wrappers = self._wrappers or watch_wrappers(live_modules())
        self._find_positions()
        for gone in self._claims.keys() - self._positions.keys():
            _, release = self._claims.pop(gone)
            release()
        for name, (_, _, param) in self._positions.items():
            if not param.requires_grad:
                continue
            if name not in self._claims:
                self._claims[name] = param, claim_gradient(param, self, BackwardStepper.step)
            if param.grad is not None:
                reconnect_accumulate_hooks(param)

    def _find_positions(self) -> None:
        groups, first_key = self._optimizer.param_groups, 0
        # A parameter that is listed twice has to step twice, which is left to `step()`.
        listings = Counter(id(param) for group in groups for param in group["params"])
        self._positions = {}
        for number, group in enumerate(groups):
            for key, param in enumerate(group["params"], first_key):
                if group["step_in_backward"] and listings[id(param)] == 1:
                    self._positions[id(param)] = _Position(number, key, param)
            first_key += len(group["params"])

    @torch.no_grad()
    def step(self, param: Tensor) -> None:
        if self.is_paused or param.grad is None:
            return
        if not self._stepped:
            self._find_positions()  # The groups may have been edited since the last step.
        position = self._positions.get(id(param))
        if position is None:
            return
        optimizer, (number, key, _) = self._optimizer, position
        group = optimizer.param_groups[number]
        if id(param) in self._stepped:
            raise RuntimeError(
                f"parameter {key} got a second gradient before step(), and step_in_backward=True "
                "has already applied the first. Call step() after each backward, and run all but "
                "the last of several backwards inside `with optimizer.accumulate():`"
            )
        if number not in self._options_used:
            optimizer.rule.for_group(group).check_combinations(group)
            self._options_used[number] = self._options_of(group)
        if not self._stepped:
            self._refuse_ddp()
        states = optimizer.state
        for batch in batches_for(optimizer.rule, group, [param], key, states, lister_for(states)):
            batch.run()
        param.grad = None
        self._stepped[id(param)] = key, param

    def _options_of(self, group: Group) -> tuple[object, ...]:
        """A tensor counts by identity and version, so that the host need not wait for it."""
        hyper = self._optimizer.rule.for_group(group).call(group).hyper
        return tuple((id(x), version(x)) if isinstance(x, Tensor) else x for x in hyper)

    def finish(self, *, has_loss_scale: bool) -> None:
        """Ends the iteration. Raises if the steps already taken were not what was meant."""
        stepped, self._stepped = self._stepped, {}
        options_used, self._options_used = self._options_used, {}
        if stepped and has_loss_scale:
            raise RuntimeError(
                "step_in_backward=True cannot work with a GradScaler: this backward has applied "
                "scaled gradients. Restore the weights, and drop the option or use bfloat16"
            )
        for key, param in stepped.values():
            if param.grad is not None:
                raise RuntimeError(
                    f"parameter {key} was given a gradient after step_in_backward=True had stepped "
                    "it. Gradients cannot be edited or reduced with that option; drop it"
                )
        for number, used in options_used.items() if stepped else ():
            for group in self._optimizer.param_groups[number : number + 1]:
                if self._options_of(group) != used:
                    raise RuntimeError(
                        f"an option of group {number}, such as lr or max_grad_norm, changed after "
                        "step_in_backward=True had stepped with the old one. Set the rate before "
                        "the backward or after step(); to clip, drop step_in_backward"
                    )

    def _refuse_ddp(self) -> None:
        if self._wrappers and self._wrappers.around(self._claims):
            raise RuntimeError(
                "step_in_backward=True would step before DistributedDataParallel has averaged "
                "the gradients; drop the option, or use FSDP2"
            )
