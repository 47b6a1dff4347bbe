"""Hooks that swap out what autograd saves: one copy of a storage, and no weights."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from scrimp import _torch_private
from scrimp._layout import element_span, flattened, gapless_span, is_dense, spread
from scrimp._swap.port import SMALLEST_SWAPPED, Place, Shipment, as_place, saves_memory
from scrimp.memory._saved.guards import Copy, Kept, Restored, is_storable
from scrimp.memory._saved.hooks import SavedTensorHooks, exclusive_hooks
from scrimp.memory._saved.prefetch_queue import queue_for
from scrimp.memory._saved.weights import WeightWatch
from scrimp.memory._swapper import DEFAULT_IN_FLIGHT, byte_count

Result = TypeVar("Result")


class _SwappedCopy(Copy):
    def __init__(self, tensor: Tensor, span: range, shipment: Shipment) -> None:
        super().__init__(tensor, span)
        self.shipment = shipment


class _Offloading(SavedTensorHooks):
    def __init__(self, place: str, window: int, name: str | None = None) -> None:
        """Hooks with a name refuse to hide others of ours."""
        super().__init__()
        self._queue, self._name, self._weights = queue_for(place, window), name, WeightWatch()
        self._copies: Any = WeakIdKeyDictionary()

    def companions(self) -> Iterable[AbstractContextManager[Any]]:
        exclusive = exclusive_hooks(self._name) if self._name else nullcontext()
        return exclusive, self._weights.watching()

    def pack(self, tensor: Tensor) -> Kept:
        if not is_storable(tensor) or self._weights.holds(tensor):
            return Kept(tensor)
        if (recast := self._weights.recaster(tensor)) is not None:
            return Restored(tensor, recast)
        queue = self._queue
        if not saves_memory(queue.port.place, tensor.device) or tensor.nbytes < SMALLEST_SWAPPED:
            return Kept(tensor)
        if (span := _span_to_store(tensor)) is None:
            fetch = queue.enqueue(queue.send(flattened(tensor, None)))
            dtype, geometry = tensor.dtype, (tensor.shape, tensor.stride())
            return Restored(tensor, lambda: spread(fetch().view(dtype), *geometry))
        copies = self._copies.setdefault(tensor.untyped_storage(), weakref.WeakSet())
        copy: _SwappedCopy | None = next((copy for copy in copies if copy.covers(tensor)), None)
        if copy is None:
            copies.add(copy := _SwappedCopy(tensor, span, queue.send(flattened(tensor, span))))
        return copy.stand_in(tensor, queue.enqueue(copy.shipment))


def _span_to_store(tensor: Tensor) -> range | None:
    """The stretch of its storage to store. None if its elements have to be gathered."""
    base, span = _torch_private.base(tensor), element_span(tensor)
    if base.dtype == tensor.dtype and is_dense(base):
        whole = element_span(base)
        # Its siblings are likely to be saved too, as queries, keys and values are. A batch that
        # is a slice of a whole data set is not worth that.
        is_inside = whole.start <= span.start and span.stop <= whole.stop
        if is_inside and 4 * len(span) >= len(whole) and 8 * tensor.numel() >= len(span):
            return whole
    # What lies in the gaps may change under another version counter, as an LSTM's gates do.
    return gapless_span(tensor)


def offload_activations(
    to: Place, *, max_in_flight: int = DEFAULT_IN_FLIGHT
) -> AbstractContextManager[None]:
    """Inside this block, what autograd saves is swapped out. Gradients keep their bits.

    The backward may run inside the block or after it. Weights, and tensors under 16 KiB, stay.

    Args:
        to: "cpu" for pinned host memory, or a directory.
        max_in_flight: about the most bytes that are on their way, out or back.
    """
    return _Offloading(
        as_place(to), byte_count(max_in_flight, "max_in_flight"), "offload_activations"
    )


def _has_no_tensor(value: object) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in _torch_private.tree_leaves(value))


def checkpoint(fn: Callable[..., Result], *args: Any, to: Place, **kwargs: Any) -> Result:
    """Returns `fn(*args, **kwargs)`, keeping only its inputs, swapped out to "cpu" or a directory.

    The backward fetches them and runs `fn` again, with the same random numbers and autocast state.
    A list or dict that holds tensors reaches `fn` as a copy.
    """
    # torch would keep the tensors among keyword arguments and inside containers on the device.
    leaves, structure = _torch_private.tree_flatten((args, kwargs), _has_no_tensor)

    def run(*values: Any) -> Result:
        positional, named = _torch_private.tree_unflatten(list(values), structure)
        return fn(*positional, **named)

    with _Offloading(as_place(to), DEFAULT_IN_FLIGHT):
        result: Result = torch.utils.checkpoint.checkpoint(run, *leaves, use_reentrant=False)
    return result
