"""Who else acts on a parameter's gradient: an earlier optimizer of ours, or a DDP wrapper."""

import functools
import gc
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

Owner = TypeVar("Owner")

_handles: Any = WeakIdKeyDictionary()
_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_wrapped_ids: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()


def release_gradients(params: Iterable[Tensor]) -> None:
    """For a new optimizer. The old one may live on in a scheduler, and must not act first."""
    for param in params:
        if param in _handles:
            _handles.pop(param).remove()


def claim_gradient(param: Tensor, owner: Owner, act: Callable[[Owner, Tensor], None]) -> None:
    """Calls `act` whenever the backward has finished the gradient, for as long as `owner` lives."""
    reference = weakref.ref(owner)

    def hook(param: Tensor) -> None:
        alive = reference()
        if alive is not None:
            act(alive, param)

    release_gradients([param])
    _handles[param] = param.register_post_accumulate_grad_hook(hook)
    weakref.finalize(owner, _handles[param].remove)


def find_wrappers() -> None:
    """Lets `wrappers_of` see the wrappers that exist now, and those that are built later.

    A parameter does not know its wrapper, so this searches all objects, in a tenth of a second.
    """
    _watch_new_wrappers()
    if dist.is_initialized():
        for candidate in gc.get_objects():
            if issubclass(type(candidate), DistributedDataParallel):
                _wrappers.add(candidate)


def wrappers_of(
    param_ids: Iterable[int], ignored: Container[Any] = ()
) -> list[DistributedDataParallel]:
    """The live wrappers around any of these parameters. `find_wrappers` has to come first."""

    def search() -> list[DistributedDataParallel]:
        return [w for w in _wrappers if w not in ignored and not _ids_in(w).isdisjoint(ids)]

    if all(wrapper in ignored for wrapper in _wrappers):
        return []
    ids = set(param_ids)
    if search():
        gc.collect()  # It may only have been waiting for this.
    return search()


def _ids_in(wrapper: DistributedDataParallel) -> frozenset[int]:
    if not hasattr(wrapper, "reducer"):  # Its constructor failed, or is still running.
        return frozenset()
    if wrapper not in _wrapped_ids:
        _wrapped_ids[wrapper] = frozenset(map(id, wrapper.parameters()))
    return _wrapped_ids[wrapper]


@functools.cache
def _watch_new_wrappers() -> None:
    def note(parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            _wrappers.add(parent)

    torch.nn.modules.module.register_module_module_registration_hook(note)
