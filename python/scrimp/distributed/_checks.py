"""What one rank can refuse by itself."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from scrimp._layout import require_supported
from scrimp.distributed._ledger import Member
from scrimp.distributed._link import Link
from scrimp.distributed._recipe import as_recipe
from scrimp.distributed._team import Team
from scrimp.optim._rule import Group


def whole_numbers(least: int, **values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} up")


def residual_dtype(dtype: torch.dtype, error_feedback: bool) -> torch.dtype | None:
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"residual_dtype is {dtype}; choose torch.float32 or torch.bfloat16")
    return dtype if error_feedback else None


def overlap_options(
    overlap: bool, double_buffer: bool, free_gradients: bool, grad_scaler: Any
) -> None:
    if overlap and double_buffer:
        raise ValueError(
            "got overlap=True and double_buffer=True, but during the backward the last batch is "
            "still travelling; drop overlap, since double buffering hides the whole exchange"
        )
    if free_gradients and not overlap:
        raise ValueError("free_gradients=True frees them during the backward; add overlap=True")
    if free_gradients and grad_scaler is not None:
        raise ValueError("a GradScaler has to see the gradients; drop free_gradients=True")


def one_backward_a_step(team: Team) -> None:
    for axis in team.axes:
        if not axis.cuts_tensors:
            raise ValueError(
                f"no DTensor lies along the mesh's dimension '{axis.name}', so it is a pipeline, "
                "whose schedule edits gradients after overlap=True has sent them; use "
                "double_buffer=True"
            )


def sharded_group(group: Group) -> None:
    as_recipe(group["codec"])
    for key in ("step_in_backward", "capturable", "differentiable"):
        if group.get(key):
            remedy = "use overlap=True" if key == "step_in_backward" else "leave it out"
            raise ValueError(f"ShardedOptimizer does not take {key}={group[key]}; {remedy}")


def no_extras_beyond(accepted: Container[str], options: Group) -> None:
    for name in ("offload", "state_bits"):
        if name in options and name not in accepted:
            raise TypeError(
                f"this optimizer_class does not take {name}={options[name]!r}; use a class of "
                "scrimp.optim"
            )


def parameter(
    number: int, param: Tensor, device: torch.device, link: Link, *, is_trained: bool
) -> None:
    if is_trained:
        require_supported(param, f"parameter {number}", allow_complex=True)
    if param.device != device:
        raise ValueError(
            f"parameter {number} is on {param.device}, but the exchange was built on {device}; "
            "move the whole model to one device before building it"
        )
    if device.type not in link.backends:
        raise ValueError(
            f"parameter {number} is on {device}, but the process group has backends "
            f"{link.backends}; move the model, or use gloo"
        )


def gradient(
    number: int, param: Tensor, member: Member | None, device: torch.device, link: Link
) -> None:
    parameter(number, param, device, link, is_trained=True)
    if param.grad is not None and param.grad.layout != torch.strided:
        raise TypeError(
            f"parameter {number} has a sparse gradient; build its module with sparse=False"
        )
    if member is not None and (
        member.param is not param or member.layout != (param.shape, param.dtype)
    ):
        raise ValueError(
            f"parameter {number} was replaced, resized or cast after the optimizer was built; "
            "build the optimizer last"
        )


def wrapper(ddp_model: object) -> None:
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(
            f"got a {type(ddp_model).__name__}; pass the DistributedDataParallel wrapper"
        )


def attachable(ddp_model: DistributedDataParallel, params: Iterable[Tensor]) -> None:
    wrapper(ddp_model)
    if ddp_model.static_graph:
        raise ValueError("a wrapper with static_graph=True always reduces; build it without that")
    ours = set(map(id, params))
    for name, param in ddp_model.module.named_parameters():
        if param.requires_grad and id(param) not in ours:
            raise ValueError(
                f"{name} is not this optimizer's, so nothing would average its gradient; add it "
                "to the optimizer, or freeze it"
            )


def reducing_wrapper(
    wrappers: Iterable[DistributedDataParallel], attached: Container[Any]
) -> Exception | None:
    if all(found in attached for found in wrappers):
        return None
    return RuntimeError(
        "a DistributedDataParallel wrapper also reduces these gradients, so they travel twice; "
        "drop the wrapper, or call optimizer.attach(wrapper)"
    )
