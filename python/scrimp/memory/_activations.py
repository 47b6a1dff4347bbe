"""Swaps out what autograd saves, and brings it back just before the backward wants it."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor

from scrimp import _torch_private
from scrimp._swap.port import (
    PINNED,
    SMALLEST_SWAPPED,
    Arrival,
    Place,
    Port,
    Shipment,
    as_place,
    require_usable,
    saves_memory,
)
from scrimp.memory._saved import ActivationHooks, Saved
from scrimp.memory._swapper import DEFAULT_IN_FLIGHT, byte_count

Result = TypeVar("Result")

# One op unpacks its tensors in any order, so prefetching starts a little above the one in hand.
_MOST_SAVED_BY_AN_OP = 8
_FURTHEST_LOOK = 256


class _Activation:
    def __init__(self, flat: Tensor) -> None:
        self.shipment, self._dtype = Shipment(flat), flat.dtype
        self.arrival: Arrival | None = None

    def prefetch(self) -> Arrival:
        self.arrival = arrival = self.arrival or Arrival(self.shipment.whole())
        return arrival

    def get(self) -> Tensor:
        return self.prefetch().take().view(self._dtype)


class _Use:
    """One saving of an activation. Autograd goes through these from the last to the first."""

    def __init__(self, number: int, saved: Saved, activation: _Activation) -> None:
        self.number, self.saved, self.activation = number, saved, activation
        self.last_backward: int | None = None


class _Shelf:
    """The activations in one place, in the order in which they were saved."""

    def __init__(self, place: str, window: int) -> None:
        self.port, self._window = Port(place, window), window
        self._uses: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._present: weakref.WeakSet[_Activation] = weakref.WeakSet()
        self._lock = threading.RLock()

    def note(self, saved: Saved, activation: _Activation) -> _Use:
        use = _Use(next(self._numbers), saved, activation)
        self._uses[use.number] = use
        return use

    def unpack(self, use: _Use) -> Tensor:
        with self._lock:
            use.last_backward = backward = _torch_private.backward_number()
            self.port.settle()
            use.activation.prefetch()
            # Outside a backward somebody is only looking at one tensor.
            wanted = list(self._wanted_next(use)) if backward >= 0 else []
            for activation in set(self._present) - {use.activation, *wanted}:
                activation.arrival = None
            self._present = weakref.WeakSet(wanted)
            for activation in wanted:
                activation.prefetch()
            try:
                return use.saved.unpack()
            finally:
                if use.activation not in wanted:
                    use.activation.arrival = None

    def _wanted_next(self, current: _Use) -> Iterator[_Activation]:
        room, seen = self._window, set[_Activation]()
        for number in range(
            current.number + _MOST_SAVED_BY_AN_OP, current.number - _FURTHEST_LOOK, -1
        ):
            use = self._uses.get(number)
            if use is None or use.last_backward == current.last_backward or use.activation in seen:
                continue
            if use.activation is not current.activation:
                room -= use.activation.shipment.nbytes
                if room < 0 and seen - {current.activation}:
                    return
            seen.add(use.activation)
            yield use.activation


_shelves: weakref.WeakValueDictionary[tuple[str, int, int], _Shelf] = weakref.WeakValueDictionary()
# Pinning is slow, so slabs are kept from step to step. A file goes with its last activation.
_pinned_shelves: set[_Shelf] = set()


class _Offloading(ActivationHooks):
    def __init__(self, place: str, window: int, name: str | None = None) -> None:
        super().__init__(name)
        key = place, window, os.getpid()
        shelf = _shelves.get(key)
        if shelf is None or not os.access(place, os.W_OK):
            require_usable(place)
        self._shelf = _shelves[key] = shelf or _Shelf(place, window)
        if place == PINNED:
            _pinned_shelves.add(self._shelf)

    def accepts(self, tensor: Tensor) -> bool:
        return (
            saves_memory(self._shelf.port.place, tensor.device)
            and tensor.nbytes >= SMALLEST_SWAPPED
        )

    def store(self, flat: Tensor) -> _Activation:
        activation = _Activation(flat)
        self._shelf.port.ship(activation.shipment)
        return activation

    def pack(self, tensor: Tensor) -> Any:
        saved = super().pack(tensor)
        if isinstance(saved.stored, _Activation):
            return self._shelf.note(saved, saved.stored)
        return saved

    def unpack(self, saved: Saved | _Use) -> Tensor:
        return self._shelf.unpack(saved) if isinstance(saved, _Use) else saved.unpack()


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
