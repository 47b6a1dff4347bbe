"""Everything that training changes, kept on the host so that it can be put back exactly."""

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scrimp import _cuda
from scrimp._wrappers import wrappers_in
from scrimp.distributed import _registry
from scrimp.distributed._exchange.table import local_part
from scrimp.optim import _shards


class Snapshot:
    """Of a model with its gradients, exchanges and modes, of `others`, and of the generators."""

    def __init__(self, model: nn.Module, others: Iterable[Any]) -> None:
        self._model = model
        _reshard(model)
        self._modes = [(module, module.training) for module in model.modules()]
        self._syncs = [(w, w.require_forward_param_sync) for w in wrappers_in(model)]
        # A module may replace a buffer, and not only write to it.
        self._buffers = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._gradients = [(param, param.grad) for param in model.parameters()]
        tensors = [*model.parameters(), *model.buffers()]
        # DDP's gradients may be views of the buckets that later backwards fill.
        tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        self._values = [(t, local_part(t).detach().to("cpu", copy=True)) for t in tensors]
        holders = {id(held): held for held in (*others, *_registry.exchanges_in(model))}
        self._restorers = [*map(_restorer, holders.values()), *_generator_restorers()]

    def restore(self) -> None:
        _reshard(self._model)
        for module, is_training in self._modes:
            module.training = is_training
        for wrapper, syncs in self._syncs:
            wrapper.require_forward_param_sync = syncs
        for module, name, buffer in self._buffers:
            setattr(module, name, buffer)
        for restore in self._restorers:
            restore()
        # After the optimizer, which may have had a thread reading the weights.
        with torch.no_grad():
            for tensor, value in self._values:
                _put_back(local_part(tensor), value)
        for param, gradient in self._gradients:
            param.grad = gradient


@contextmanager
def without_ddp(model: nn.Module) -> Iterator[None]:
    """The model's wrappers send neither gradients nor buffers. A snapshot undoes the latter."""
    with ExitStack() as stack:
        for wrapper in wrappers_in(model):
            if wrapper.static_graph:
                raise ValueError(
                    "a wrapper with static_graph=True cannot hold its first gradients back; build "
                    "it without that"
                )
            wrapper.require_forward_param_sync = False
            stack.enter_context(wrapper.no_sync())
        yield


def require_restorable(held: Any) -> None:
    names = ("state_dict", "load_state_dict")
    if not (isinstance(held, torch.Generator) or all(hasattr(held, name) for name in names)):
        raise TypeError(
            f"cannot restore a {type(held).__name__}; pass torch.Generators, and objects with "
            "state_dict() and load_state_dict()"
        )


def _put_back(tensor: Tensor, value: Tensor) -> None:
    if tensor.layout == torch.strided and tensor.shape != value.shape:
        tensor.resize_(value.shape)
    # An expanded buffer cannot be written, and so has not been.
    if tensor.layout != torch.strided or all(
        stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        tensor.copy_(value)


def _restorer(held: Any) -> Callable[[], object]:
    if isinstance(held, torch.Generator):
        return partial(held.set_state, held.get_state())
    # Only an optimizer is sure to move its state back to the device.
    saved = _copied(held.state_dict(), to_host=isinstance(held, torch.optim.Optimizer))
    # A copy each time, since loading may keep the very tensors that it is given.
    return lambda: held.load_state_dict(_copied(saved, to_host=False))


def _copied(value: Any, *, to_host: bool) -> Any:
    if isinstance(value, Tensor):
        is_moved = to_host and value.dim() > 0 and not _shards.is_dtensor(value)
        return value.detach().to("cpu" if is_moved else value.device, copy=True)
    if type(value) is dict:
        return {key: _copied(item, to_host=to_host) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item, to_host=False) for item in value]
    return copy.deepcopy(value)


def _generator_restorers() -> list[Callable[[], object]]:
    restorers: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
    ]
    if _cuda.api.is_initialized():
        restorers.append(partial(_cuda.api.set_rng_state_all, _cuda.api.get_rng_state_all()))
    if (numpy := sys.modules.get("numpy")) is not None:
        restorers.append(partial(numpy.random.set_state, numpy.random.get_state()))
    return restorers


def _reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP's modules show gathered copies of their weights."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()
