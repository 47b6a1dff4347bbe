"""What LocalSteps asks of the optimizer that it wraps, which may be anyone's."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from scrimp._layout import require_supported
from scrimp._torch_private import tree_map_only
from scrimp._wrappers import live_modules, wrappers_in
from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._exchange.table import local_part
from scrimp.optim._rule import Group
from scrimp.optim._shards import is_dtensor

_LEAST_SECOND_BETA = 0.99


class Shown:
    """An attribute of the inner optimizer's that shows on the wrapper. Loading may replace it."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, _: type | None = None) -> Any:
        return self if wrapper is None else getattr(wrapper.inner, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        setattr(wrapper.inner, self._name, value)


def require_optimizer(optimizer: object, wrapper_class: type) -> None:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, wrapper_class):
        raise TypeError(
            f"got a {type(optimizer).__name__}; pass the optimizer that takes each step, as in "
            "LocalSteps(scrimp.optim.AdamW(model.parameters()))"
        )
    if not any(group["params"] for group in optimizer.param_groups):
        raise ValueError("the optimizer has no parameters; give it the model's")


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_parameters(params: Sequence[Tensor], device: torch.device) -> None:
    if len(set(params)) != len(params):
        raise ValueError("the optimizer lists a parameter twice; list tied parameters once")
    for number, param in enumerate(params):
        if param.requires_grad:
            require_supported(local_part(param), f"parameter {number}", allow_complex=True)
        if param.device != device:
            raise ValueError(
                f"parameter {number} is on {param.device}, but the first is on {device}; move the "
                "whole model to one device"
            )


def describe(params: Sequence[Tensor]) -> list[str]:
    """What all the ranks have in common, whichever shards they hold."""
    return [f"{len(params)} parameters"] + [
        f"a {'frozen ' * (not p.requires_grad)}parameter {n} of shape {tuple(p.shape)}, {p.dtype}"
        for n, p in enumerate(params)
    ]


def warn_of_low_second_beta(groups: Sequence[Group]) -> None:
    """A second moment from one rank's last few batches is too noisy."""
    found = [float(g["betas"][1]) for g in groups if g.get("betas") and "eps" in g]
    if found and min(found) < _LEAST_SECOND_BETA:
        warnings.warn(
            f"the inner optimizer's second beta is {min(found)}, which costs local steps several "
            "percent of the loss. Set betas=(0.9, 0.999); for Muon, in muon_groups' adamw_options",
            stacklevel=3,
        )


def warn_of_wrappers(peers: Communicator, params: Sequence[Tensor]) -> None:
    ids = set(map(id, params))
    for wrapper in set(wrappers_in(*live_modules())) if peers.size > 1 else ():
        ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
        if len(set(ranks) & set(peers.ranks)) > 1 and not ids.isdisjoint(
            map(id, wrapper.parameters())
        ):
            warnings.warn(
                f"DistributedDataParallel averages these gradients over the ranks {ranks} in every "
                "step, so local steps save nothing. Drop the wrapper, or give it the site_group",
                stacklevel=3,
            )


def warn_of_bare_step(*_: object) -> None:
    warnings.warn(
        "this optimizer is inside a LocalSteps, but was stepped by itself, so the ranks exchange "
        "nothing. Write `optimizer = LocalSteps(optimizer)`, and step that",
        stacklevel=3,
    )


def steps_in_backward(groups: Sequence[Group]) -> bool:
    return any(group.get("step_in_backward") for group in groups)


def step(
    optimizer: Any, closure: Callable[[], Any] | None, scale: Tensor | None, found_inf: Any
) -> Any:
    """Steps as a GradScaler would. `scale` and `found_inf` come from the scaler, if any."""
    arguments = () if closure is None else (closure,)
    if found_inf is None:
        return optimizer.step(*arguments)
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer.grad_scale, optimizer.found_inf = scale, found_inf
        try:
            return optimizer.step(*arguments)
        finally:
            del optimizer.grad_scale, optimizer.found_inf
    if found_inf:
        return None
    if scale is not None:
        factor = scale.double().reciprocal().float().reshape(())
        for param in params_of(optimizer):
            if param.grad is not None:
                local_part(param.grad).mul_(factor)
    return optimizer.step(*arguments)


def flush(optimizer: Any) -> None:
    """A ShardedOptimizer may have an update on its way, and be reading the weights for it."""
    if hasattr(optimizer, "flush"):
        optimizer.flush()


def forget_state(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.state.clear()
        return
    # Adagrad makes its state only in its constructor, so that is reset in place.
    for state in optimizer.state.values():
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


def state_for_a_peer(optimizer: Optimizer, goes_on: bool) -> dict[str, Any]:
    """A second moment takes many rounds to settle, so a new site is sent a live one's.

    If training `goes_on` while the state is sent, it is a copy. Steps that are taken in the
    backward cannot be paused for that copy, so then only the learning rates are sent.
    """
    rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
    if goes_on and steps_in_backward(optimizer.param_groups):
        return {"rates": rates}
    saved = optimizer.state_dict()
    if goes_on:
        saved = tree_map_only(Tensor, _on_the_host, saved)
    return {"rates": rates, "kind": type(optimizer).__name__, "state_dict": saved}


def _on_the_host(array: Tensor) -> Tensor:
    # A DTensor has to stay on its mesh's device.
    return array.detach().to(array.device if is_dtensor(array) else "cpu", copy=True)


def load_from_a_peer(optimizer: Optimizer, sent: dict[str, Any]) -> None:
    """Another kind of optimizer keeps its own state."""
    if sent.get("kind") == type(optimizer).__name__:
        optimizer.load_state_dict(sent["state_dict"])
    elif "kind" not in sent:
        for group, rate in zip(optimizer.param_groups, sent["rates"], strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
