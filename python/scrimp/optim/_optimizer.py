"""The skeleton that every rule shares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from scrimp._hooks import release_gradients
from scrimp._swap.snapshot import with_plain_tensors
from scrimp.optim import _checkpoint, _eager, _edits, _state
from scrimp.optim._backward import BackwardStepper
from scrimp.optim._batch import gather, gradient_norm
from scrimp.optim._checkpoint import StateDict
from scrimp.optim._rule import Group, Rule, State


class FusedOptimizer(Optimizer):
    """The base of scrimp's optimizers, whose step is one pass over memory.

    Each takes its torch namesake's arguments and these, which a parameter group can also set:

    Args:
        state_bits: 32, 16, 8 or 4 bits for each element of state.
        max_grad_norm: clips by the norm over all groups that set it, inside the step. `p.grad`
            stays as it is, and `grad_norm` holds the norm.
        stochastic_rounding: rounds bf16 and fp16 weights at random, so that small updates add up.
        step_in_backward: steps each parameter during the backward and frees its gradient. Still
            call `step()` after each backward. It rules out clipping, closures, GradScaler,
            DistributedDataParallel and edits of `p.grad`; see `accumulate()` for accumulation.
        offload: keeps the state outside the device, with the same results. With "cpu" it stays in
            host memory, where the CPU takes the step. With a directory it passes through the
            device a window at a time.
    """

    rule: ClassVar[Rule]

    grad_norm: Tensor | None = None
    """The last step's gradient norm before clipping, on the device. Needs `max_grad_norm`."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.rule.check(defaults)
        defaults["offload"] = _state.checked_place(defaults)
        self._backward = BackwardStepper(self)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_backward" not in vars(self):
            self._backward = BackwardStepper(self)
        self._backward.follow_groups()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # With this GradScaler leaves unscaling to us. Lightning then refuses to clip, so it is on
        # only where nobody else should be clipping.
        return any(
            group["max_grad_norm"] is not None or group["step_in_backward"]
            for group in self.param_groups
        )

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, unless one of its options is invalid."""
        if isinstance(param_group, dict):
            self.rule.admit(param_group, self.defaults)
            param_group["offload"] = _state.checked_place(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                self.rule.for_group(param_group).check_param(param, is_stepping=False)
        except ValueError:
            self.param_groups.pop()
            raise
        for param in param_group["params"][:1]:
            _state.store_for(param_group, param.device)  # Warns now if it saves nothing.
        release_gradients(param_group["params"])
        # In the groups, because distributed checkpoint drops any other key of a state dict.
        param_group["format_version"] = _checkpoint.FORMAT_VERSION
        self._backward.follow_groups()

    # The step is one fused op already: tracing it would only add guards and recompilations.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            if any(group["step_in_backward"] for group in self.param_groups):
                raise RuntimeError("step_in_backward=True cannot work with a closure; drop one")
            with torch.enable_grad():
                loss = closure()
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self._backward.finish(has_loss_scale=found_inf is not None)
        with torch.no_grad():
            batches = gather(self.rule, self.param_groups, self.state)
            norm = gradient_norm(b for b in batches if b.group["max_grad_norm"] is not None)
            if norm is not None and loss_scale is not None:
                norm = norm / loss_scale.to(norm.device)
            self.grad_norm = None if norm is None else norm.float()
            for batch in batches:
                batch.run(norm, loss_scale, found_inf)
        self._backward.follow_groups()
        return loss

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """With `step_in_backward`, backwards inside this block only add to `p.grad`."""
        was_paused, self._backward.is_paused = self._backward.is_paused, True
        try:
            yield
        finally:
            self._backward.is_paused = was_paused

    @torch.no_grad()
    def unpack_state(self, param: Tensor) -> State:
        """`state[param]` with fp32 values in the parameter's shape, to read or to edit in any way.

        At 8 and 4 bits the arrays are otherwise packed bytes. The next step packs them again.
        """
        for number, (member, group) in enumerate(self._members()):
            if member is param:
                state: State = self.state[param]
                if state.get("bits", 32) != 32 or (
                    state and self._needs_repair(state, param, group)
                ):
                    self._complete(state, param, group | {"state_bits": 32}, number)
                return state
        raise ValueError(
            f"this tensor of shape {tuple(param.shape)} is in none of the optimizer's groups; pass "
            "one of its parameters"
        )

    def state_dict(self) -> StateDict:
        """As torch's. Offloaded state is copied to the CPU or, from a directory, mapped."""

        def repair(_: Optimizer) -> None:
            members = self._members()
            for number, (param, group) in enumerate(members):
                if (state := self.state.get(param)) and self._needs_repair(state, param, group):
                    self._complete(state, param, group, number)
            # torch cannot number the state of a parameter that has left the groups.
            listed = {id(param) for param, _ in members}
            for key in list(self.state):
                if isinstance(key, Tensor) and id(key) not in listed:
                    left_out[key] = self.state.pop(key)

        def copy_offloaded(_: Optimizer, saved: StateDict) -> StateDict:
            return saved | {"state": with_plain_tensors(saved["state"])}

        left_out: dict[Tensor, State] = {}
        try:
            with (
                self.register_state_dict_pre_hook(repair),
                self.register_state_dict_post_hook(copy_offloaded, prepend=True),
            ):
                return super().state_dict()
        finally:
            self.state.update(left_out)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads our checkpoint or torch's, converting it to this optimizer's `state_bits`.

        A checkpoint that does not fit raises ValueError and changes nothing.
        """

        def restore(saved: StateDict) -> dict[Tensor, Any]:
            return _checkpoint.restore_states(self.param_groups, saved, self.rule, self.state)

        _checkpoint.load(self, state_dict, self.rule, restore)

    def export_state_dict(self) -> StateDict:
        """A checkpoint for the torch.optim class of the same name, with fp32 state."""
        return _checkpoint.export(self.param_groups, self.state_dict(), self.rule)

    def _members(self) -> list[tuple[Tensor, Group]]:
        return [(param, group) for group in self.param_groups for param in group["params"]]

    def _needs_repair(self, state: State, param: Tensor, group: Group) -> bool:
        return _edits.needs_repair(state, param, self.rule.for_group(group))

    @torch.no_grad()
    def _complete(self, state: State, param: Tensor, group: Group, number: int) -> None:
        complete = _eager.complete if _eager.is_eager(param, group) else _edits.complete
        complete(state, param, self.rule.for_group(group), group, number)


def options(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as the optimizer's defaults."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}
