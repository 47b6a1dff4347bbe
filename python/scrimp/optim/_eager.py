"""Steps what the kernel cannot: float64 and complex128, and a step that autograd must follow.

These go through torch's own functional optimizers, a parameter at a time, so they give torch's
bits at torch's speed. Their state has the parameter's dtype.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from scrimp.optim import _edits, _shards, _state
from scrimp.optim._rule import Group, Rule, State

_WIDE_TYPES = (torch.float64, torch.complex128)


def is_eager(param: Tensor, group: Group) -> bool:
    return param.dtype in _WIDE_TYPES or bool(group["differentiable"])


def copied(state: State, param: Tensor, rule: Rule, group: Group) -> State:
    """A copy of state of any width, in the parameter's dtype."""
    with torch.set_grad_enabled(bool(group["differentiable"])):
        slots = _state.present_slots(state, rule)
        arrays = {slot.name: _state.like_param(slot, state, param, copy=True) for slot in slots}
    return {"step": _new_counter(param, _state.count_of(state, rule)), **arrays}


def complete(state: State, param: Tensor, rule: Rule, group: Group, number: int) -> None:
    """Creates what is missing. Tensors that already fit stay, with any graph behind them."""
    _edits.check(state, param, rule, number)
    with torch.set_grad_enabled(bool(group["differentiable"])):
        slots = _state.present_slots(state, rule)
        ready = {slot.name: _state.like_param(slot, state, param, copy=False) for slot in slots}
    step = state.get("step")
    if isinstance(step, Tensor) and step.requires_grad:
        raise RuntimeError("`requires_grad` is not supported for `step` in differentiable mode")
    if not (isinstance(step, Tensor) and step.is_floating_point() and step.device == param.device):
        state["step"] = _new_counter(param, _state.count_of(state, rule))
    _state.replace(state, ready)
    for slot in rule.active_slots(group):
        if slot.name not in ready:
            first = float(group[slot.initial_key]) if slot.initial_key else 0.0
            value = complex(first, first) if param.is_complex() else first
            state[slot.name] = torch.full_like(param, value)
            if slot.restarts_count:
                state["step"].zero_()


def _new_counter(param: Tensor, step: float | Tensor) -> Tensor:
    # As in torch, where a differentiable step takes powers in the counter's dtype.
    counter = _state.new_counter(param, step)
    return counter.double() if torch.get_default_dtype() == torch.float64 else counter


def sum_squares(gradients: list[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        total += values.abs().square().sum()
    return total


class EagerBatch:
    """Those parameters of one group and device that take this path, and have a gradient."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.group = rule, group
        self.gradients: list[Tensor] = []
        self.process_groups: dict[int, tuple[Hashable, ...]] = {}
        self._entries: list[tuple[Tensor, Tensor, State]] = []

    def add(self, number: int, param: Tensor, gradient: Tensor, state: State) -> None:
        self.rule.check_combinations(self.group)
        for option, plain in (("state_bits", 32), ("offload", None)):
            if self.group[option] != plain:
                raise ValueError(
                    f"parameter {number} is {param.dtype}, whose state stays in that dtype and on "
                    f"its device, but its group has {option}={self.group[option]!r}. Convert it to "
                    f"single precision, or give it a group with {option}={plain}"
                )
        complete(state, param, self.rule, self.group, number)
        self.process_groups[len(self.gradients)] = _shards.process_groups(param)
        self.gradients.append(_shards.local_gradient(param, gradient))
        self._entries.append((param, gradient, state))

    def run(
        self,
        grad_norm: Tensor | None = None,
        loss_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        if found_inf is not None and found_inf.item():
            return
        factors = [] if loss_scale is None else [loss_scale.double().reciprocal()]
        if grad_norm is not None and self.group["max_grad_norm"] is not None:
            factors.append((self.group["max_grad_norm"] / (grad_norm + 1e-6)).clamp(max=1.0))
        has_momentum = any(slot.signed for slot in self.rule.active_slots(self.group))
        with torch.set_grad_enabled(bool(self.group["differentiable"])):
            for param, gradient, state in self._entries:
                if gradient.is_sparse and has_momentum:
                    gradient = gradient.to_dense()
                for factor in factors:
                    gradient = gradient * factor.to(param.device)
                self.rule.step_eagerly(self.group, param, gradient, state)
