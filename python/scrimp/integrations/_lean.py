"""Keeps DDP's copies, and what glibc would keep, out of a sharded run's peak."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scrimp._layout import Staging
from scrimp._pages import hold_down
from scrimp._wrappers import wrappers_in

_LEAST_WORTH_A_HOOK = 1 << 20


class _WithoutInitialSync:
    """Accelerate's options for DDP, which have no field for this one."""

    def __init__(self, options: Any) -> None:
        self._options, self.register_comm_hook = options, options.register_comm_hook

    def to_kwargs(self) -> dict[str, Any]:
        return {**self._options.to_kwargs(), "init_sync": False}


def prepare_for_attaching(accelerator: Any, model: nn.Module) -> Any:
    """`accelerator.prepare(model)`, for a wrapper that will never reduce.

    DDP would allocate a copy of every gradient, so all but the smallest parameter are frozen while
    it is built. It would also copy 500 MiB of weights to broadcast them, so that is done in place.
    """
    tensors = [*model.parameters(), *model.buffers()]
    trained = sorted((p for p in model.parameters() if p.requires_grad), key=Tensor.numel)
    # Accelerate calls the CPU "cpu:0", and torch would copy each weight to move it there.
    is_placed = accelerator.device.type == "cpu" and all(tensor.is_cpu for tensor in tensors)
    with ExitStack() as stack:
        for param in trained[1:]:
            stack.callback(param.requires_grad_, True)
            param.requires_grad_(False)
        stack.callback(setattr, accelerator, "ddp_handler", options := accelerator.ddp_handler)
        accelerator.ddp_handler = options and _WithoutInitialSync(options)
        prepared = accelerator.prepare(model, device_placement=[False if is_placed else None])
    for wrapper in wrappers_in(prepared) if options else ():
        _broadcast(wrapper)
    return prepared


@torch.no_grad()
def _broadcast(wrapper: Any) -> None:
    module, group = wrapper.module, wrapper.process_group
    buffers = module.named_buffers() if wrapper.broadcast_buffers else ()
    for name, tensor in itertools.chain(module.named_parameters(), buffers):
        if name not in wrapper.parameters_to_ignore and tensor.numel():
            staging = Staging()
            in_bytes = staging.addressable(tensor).view(-1).view(torch.uint8)
            dist.broadcast(in_bytes, group=group, group_src=0)
            staging.write_back()


@contextmanager
def holding_the_heap_down(model: nn.Module | None) -> Iterator[None]:
    """On a CPU, gradients seldom fit the gaps that activations leave, and glibc keeps both."""
    with ExitStack() as stack:
        for param in () if model is None else model.parameters():
            if param.requires_grad and param.is_cpu and param.nbytes >= _LEAST_WORTH_A_HOOK:
                stack.enter_context(param.register_hook(lambda _: hold_down()))
        yield
