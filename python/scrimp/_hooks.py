"""Who else acts on a parameter's gradient: an earlier optimizer of ours, or a DDP wrapper."""

import gc
import weakref
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

Owner = TypeVar("Owner")

# By id, since torch.utils.swap_tensors refuses a tensor that has a weak reference. If an id is
# used again, its old handle belongs to a dead tensor, and removing that does nothing.
_handles: dict[int, RemovableHandle] = {}


def release_gradients(params: Iterable[Tensor]) -> None:
    """For a new optimizer. The old one may live on in a scheduler, and must not act first."""
    for param in params:
        if id(param) in _handles:
            _handles.pop(id(param)).remove()


def claim_gradient(
    param: Tensor, owner: Owner, act: Callable[[Owner, Tensor], None]
) -> Callable[[], object]:
    """Calls `act` whenever the backward has finished the gradient, for as long as `owner` lives.

    Returns a function that ends the claim sooner.
    """
    reference = weakref.ref(owner)

    def hook(param: Tensor) -> None:
        alive = reference()
        if alive is not None:
            act(alive, param)

    release_gradients([param])
    handle = _handles[id(param)] = param.register_post_accumulate_grad_hook(hook)
    return weakref.finalize(owner, _remove, id(param), handle)


def _remove(param_id: int, handle: RemovableHandle) -> None:
    handle.remove()
    if _handles.get(param_id) is handle:
        del _handles[param_id]


def wrappers_of(param_ids: Container[int]) -> list[DistributedDataParallel]:
    """The live wrappers around any of these parameters. Slow: a parameter does not know its own."""

    def search() -> list[DistributedDataParallel]:
        wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
        built = (wrapper for wrapper in wrappers if hasattr(wrapper, "reducer"))
        return [w for w in built if any(id(param) in param_ids for param in w.parameters())]

    if not dist.is_initialized() or not search():
        return []
    gc.collect()  # It may only have been waiting for this.
    return search()
