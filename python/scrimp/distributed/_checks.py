"""Checks of arguments and parameters that more than one entry point makes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from scrimp._layout import memory_order, require_supported
from scrimp.optim import _shards


def residual_dtype(dtype: torch.dtype, error_feedback: bool) -> torch.dtype | None:
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"residual_dtype is {dtype}; choose torch.float32 or torch.bfloat16")
    return dtype if error_feedback else None


def parameter(
    number: int, param: Tensor, device: torch.device, backends: Mapping[str, str], is_trained: bool
) -> None:
    if is_trained:
        require_supported(param, f"parameter {number}", allow_complex=True)
    if param.device != device:
        raise ValueError(
            f"parameter {number} is on {param.device}, but the exchange was built on {device}; "
            "move the whole model to one device before building it"
        )
    if device.type not in backends:
        raise ValueError(
            f"parameter {number} is on {device}, but the process group has backends "
            f"{backends}; move the model, or use gloo"
        )


def wrapper(ddp_model: object) -> None:
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(
            f"got a {type(ddp_model).__name__}; pass the DistributedDataParallel wrapper"
        )


@torch.no_grad()
def describe_parameters(params: Sequence[Tensor]) -> list[str]:
    """What the replicas compare, in words that can stand in an error."""
    facts = [f"{len(params)} parameters"]
    for number, param in enumerate(params):
        own = _shards.local(param)
        order = memory_order(own)
        facts.append(
            f"a {'' if param.requires_grad else 'frozen '}parameter {number} of shape "
            f"{tuple(param.shape)}, {param.dtype} and "
            f"{f'dimension order {order}' if order else 'the usual layout'}"
        )
        if _shards.is_dtensor(param):
            facts.append(f"a shard of shape {tuple(own.shape)}, placed as {param.placements}")
    return facts
